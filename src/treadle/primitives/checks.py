"""Checking computed integers, such as indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, bool_, int64
from treadle.ir.errors import DTypeError
from treadle.ir.loops import Affine, Expression, NestBuilder
from treadle.ir.node import NDArray, Node, Primitive
from treadle.ir.sizes import Shape, Size
from treadle.primitives.arithmetic import maximum, minimum
from treadle.primitives.elementwise import select
from treadle.primitives.logic import eq

_ERRORS: dict[str, type[Exception]] = {
    "index": IndexError,
    "overflow": OverflowError,
    "value": ValueError,
    "linalg": np.linalg.LinAlgError,
}


class InRange(Primitive):
    """Integers that must lie in `[low, high]`. One that does not is reported, and clamped to be safe."""

    name = "in_range"
    attr_names = ("low", "high", "error", "message")
    can_fail = True
    has_effect = True

    def __call__(self, x: Node, low: Size, high: Size, error: str, message: str) -> Node:
        """`error` is a key of `_ERRORS`, and `message` has `{}` where the culprit goes."""
        return self.bind((x,), low, high, error, message)

    def infer(self, inputs: Sequence[Node], low: Size, high: Size, error: str, message: str) -> tuple[Shape, DType]:
        (x,) = inputs
        if x.dtype is not int64 or error not in _ERRORS:
            raise DTypeError(f"in_range needs int64 and a known error, but got {x.dtype} and {error!r}.")
        return x.shape, int64

    def reference(self, node: Node, x: NDArray) -> Any:
        return np.clip(x, *node.attrs[:2])

    def culprit(self, node: Node, x: NDArray) -> int | None:
        return next(map(int, x[(x < node.attrs[0]) | (x > node.attrs[1])]), None)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> Node:
        return self.bind([select(active, inputs[0], node.attrs[0])], *node.attrs)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(inputs, *node.attrs)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        value = nest.read(node.inputs[0], at)
        low, high = (nest.position(Affine(offset=bound)) for bound in node.attrs[:2])
        clamped = nest.apply(minimum, int64, [nest.apply(maximum, int64, [value, low]), high])
        nest.require(nest.apply(eq, bool_, [clamped, value]), value)
        return clamped

    def failure(self, node: Node, value: int) -> Exception:
        _, _, error, message = node.attrs
        return _ERRORS[error](message.replace("{}", str(value)) + node.place())


in_range = InRange()
