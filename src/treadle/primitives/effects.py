"""Checks and prints. Each takes the token of the effect before it and gives the next, which orders them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, bool_, int32
from treadle.ir.errors import CheckError, DTypeError, ShapeError
from treadle.ir.graph.node import NDArray, Node, Primitive, Type
from treadle.ir.loops.language import ZERO, Affine, Expression, NestBuilder, StageBuilder
from treadle.ir.shapes.sizes import Shape, Size
from treadle.primitives.elementwise import Elementwise
from treadle.primitives.logic import and_, not_, or_
from treadle.primitives.reductions import reduce_min
from treadle.primitives.views import reshape, with_batch

TOKEN = Type((), int32)


class Effect(Primitive):
    """A check or a print. Its first operands are a token and a boolean."""

    has_effect = True
    keeps_lanes = False

    def infer(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        token, flag = inputs[:2]
        if token.type != TOKEN or flag.dtype is not bool_:
            raise DTypeError(f"{self.name} needs a token and a boolean, but got {token.type} and {flag.type}.")
        return TOKEN


class Check(Effect):
    attr_names = ("message",)
    can_fail = True

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, token: Node, holds: Node, message: str) -> Node:
        return self.bind((token, reshape(reduce_min(holds, range(len(holds.shape))), ())), message)

    def infer(self, inputs: Sequence[Node], message: str) -> tuple[Shape, DType]:
        if inputs[1].shape:
            raise ShapeError(f"{self.name} needs one boolean, but got {inputs[1].type}.")
        return super().infer(inputs)

    def reference(self, node: Node, token: NDArray, holds: NDArray) -> NDArray:
        return token

    def culprit(self, node: Node, token: NDArray, holds: NDArray) -> int | None:
        return None if holds else 0

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self(inputs[0], inputs[1], *node.attrs)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> Node:
        return self(inputs[0], or_(inputs[1], not_(active)), *node.attrs)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        nest.require(node, nest.read(node.inputs[1], at), nest.position(ZERO))
        return nest.read(node.inputs[0], at)

    def failure(self, node: Node, value: int) -> Exception:
        return CheckError(node.attrs[0] + node.place())


class Print(Effect):
    """Formats the further operands, once for each element of the boolean that is true.

    The boolean has an axis for each `vmap` around the print, and so does the front of each operand.
    """

    name = "debug_print"
    attr_names: tuple[str, ...] = ("format", "keywords")

    def infer(self, inputs: Sequence[Node], template: str, keywords: tuple[str, ...]) -> tuple[Shape, DType]:
        _, enabled, *values = inputs
        if len(keywords) > len(values) or any(x.shape[: len(enabled.shape)] != enabled.shape for x in values):
            raise ShapeError(f"debug_print needs a value for each keyword, and each with the lanes {enabled.shape}.")
        return super().infer(inputs)

    def reference(self, node: Node, token: NDArray, enabled: NDArray, *arrays: NDArray) -> NDArray:
        template, keywords = node.attrs
        for lane in np.ndindex(enabled.shape):
            if enabled[lane]:
                print(format_values(template, keywords, [array[lane] for array in arrays]), flush=True)
        return token

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind([inputs[0], *(with_batch(x, m, size) for x, m in zip(inputs[1:], mapped[1:]))], *node.attrs)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> Node:
        return self.bind([inputs[0], and_(inputs[1], active), *inputs[2:]], *node.attrs)

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        lowering.host(node)


def format_values(template: str, keywords: Sequence[str], arrays: Sequence[Any]) -> str:
    """Format the template with the arrays, the last of which are passed by the names in `keywords`."""
    values = [array.item() if array.ndim == 0 and array.dtype.kind == "V" else array for array in arrays]
    values = [_Shortest(value) if isinstance(value, np.floating) else value for value in values]
    count = len(values) - len(keywords)
    return template.format(*values[:count], **dict(zip(keywords, values[count:])))


class _Shortest:
    """Formats a float32 as 0.1, where NumPy would widen it first."""

    def __init__(self, value: np.floating[Any]) -> None:
        self.value = value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self.value)


class After(Elementwise):
    """The first operand, once the effect that gave the token has happened."""

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        return operands[0]


class Checked(After):
    """The first operand, which fails if the check that gave the token does. It need not wait, so it costs no copy."""

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.read(node.inputs[0], at)


check = Check("check")
#: A check that the values are such that Python would have gone the way that it was traced.
guard = Check("guard")
debug_print = Print()
after = After("after", lambda x, token: x, lambda x, token: x, lambda t, out, x, token: t, None, cost=0)
checked = Checked("checked", after.numpy, after.scalar, *after.partials, cost=0)
