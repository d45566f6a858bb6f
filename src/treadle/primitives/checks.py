"""Checking computed integers, such as indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, bool_, int64
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import Affine, Expression, NestBuilder
from treadle.ir.shapes.sizes import Shape, Size, at_most
from treadle.primitives.arithmetic import maximum, minimum
from treadle.primitives.elementwise import select
from treadle.primitives.logic import eq

_ERRORS: dict[str, type[Exception]] = {
    "index": IndexError,
    "overflow": OverflowError,
    "value": ValueError,
    "linalg": np.linalg.LinAlgError,
}


class Clamp(Primitive):
    """Integers clamped to `[low, high]`. The compiler knows that range, and so can address memory with them."""

    name = "clamp"
    attr_names: tuple[str, ...] = ("low", "high")

    def infer(self, inputs: Sequence[Node], low: Size, high: Size, /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        (x,) = inputs
        if x.dtype is not int64:
            raise DTypeError(f"{self.name} needs int64, but got {x.dtype}.")
        return x.shape, int64

    def reference(self, node: Node, x: NDArray) -> Any:
        return np.clip(x, *node.attrs[:2])

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(inputs, *node.attrs)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        low, high = (nest.position(Affine(offset=bound)) for bound in node.attrs[:2])
        return nest.apply(minimum, int64, [nest.apply(maximum, int64, [nest.read(node.inputs[0], at), low]), high])


class InRange(Clamp):
    """Integers that must lie in the range. One that does not is reported, and clamped to be safe."""

    name = "in_range"
    attr_names = ("low", "high", "error", "message")
    can_fail = True
    has_effect = True

    def __call__(self, x: Node, low: Size, high: Size, error: str, message: str) -> Node:
        """`error` is a key of `_ERRORS`, and `message` has `{}` where the culprit goes."""
        return self.bind((x,), low, high, error, message)

    def infer(self, inputs: Sequence[Node], low: Size, high: Size, error: str, message: str) -> tuple[Shape, DType]:
        if error not in _ERRORS:
            raise ValueError(f"in_range raises one of {', '.join(_ERRORS)}, not {error!r}.")
        return super().infer(inputs, low, high)

    def culprit(self, node: Node, x: NDArray) -> int | None:
        return next(map(int, x[(x < node.attrs[0]) | (x > node.attrs[1])]), None)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> Node:
        low, high = node.attrs[:2]
        harmless = 0 if at_most(low, 0) and at_most(0, high) else low  # zero needs no wrapping around
        return self.bind([select(active, inputs[0], harmless)], *node.attrs)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        value, clamped = nest.read(node.inputs[0], at), super().element(nest, node, at)
        nest.require(node, nest.apply(eq, bool_, [clamped, value]), value)
        return clamped

    def failure(self, node: Node, value: int) -> Exception:
        return self.error(node, node.attrs[3].replace("{}", str(value)))

    def error(self, node: Node, message: str) -> Exception:
        return _ERRORS[node.attrs[2]](message + node.place())


clamp = Clamp()
in_range = InRange()
