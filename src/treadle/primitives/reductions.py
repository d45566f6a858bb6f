"""Reductions. The reduced axes stay, with size 1."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

from treadle.ir import dtypes
from treadle.ir.dtypes import DType, Number
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import ZERO, Affine, Expression, NestBuilder, StageBuilder
from treadle.ir.shapes.sizes import Shape, Size, hint, product, same, same_shape
from treadle.primitives.arithmetic import div, maximum, minimum, mul
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.logic import eq
from treadle.primitives.views import Linear, broadcast, full, reshape

#: A reduction of this many elements is computed where it is read.
MAX_UNROLLED = 4


def starting_value(combine: Primitive, dtype: DType) -> Number:
    """The identity of `combine`: the result of reducing no elements."""
    least, greatest = dtypes.bounds(dtype)
    starts: dict[Primitive, Number] = {add: 0, mul: 1, maximum: least, minimum: greatest}
    return starts[combine]


class Reduction(Primitive):
    attr_names = ("axes",)
    cost = 3

    def __init__(self, name: str, combine: Elementwise) -> None:
        self.name = name
        self.combine = combine

    def __call__(self, x: Node, axes: Sequence[int]) -> Node:
        """Reduce, accumulating narrow floats in float32."""
        axes = tuple(sorted(axis for axis in axes if not same(x.shape[axis], 1)))
        if not axes:
            return x
        return cast.to(self.bind((cast.to(x, dtypes.accumulator(x.dtype)),), axes), x.dtype)

    def infer(self, inputs: Sequence[Node], axes: tuple[int, ...]) -> tuple[Shape, DType]:
        (x,) = inputs
        if len(set(axes)) < len(axes) or not all(0 <= axis < len(x.shape) for axis in axes):
            raise ShapeError(f"{self.name} cannot reduce the axes {axes} of {x.shape}.")
        if dtypes.KIND[x.dtype] not in self.combine.kinds:
            raise DTypeError(f"{self.combine.name} needs values that have an order, but got {x.dtype}.")
        if dtypes.is_narrow(x.dtype):
            raise DTypeError(f"{self.name} cannot accumulate in {x.dtype}.")
        return tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)]), x.dtype

    def reference(self, node: Node, x: NDArray) -> Any:
        wide = dtypes.widest(node.dtype)
        start = starting_value(self.combine, x.dtype)
        ufunc: Any = self.combine.numpy
        return ufunc.reduce(x, node.attrs[0], wide, keepdims=True, initial=start).astype(x.dtype)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self(inputs[0], [axis + 1 for axis in node.attrs[0]])

    def simplify(self, inputs: Sequence[Node], axes: tuple[int, ...]) -> Node | None:
        shape, dtype = self.infer(inputs, axes)
        return full(shape, starting_value(self.combine, dtype), dtype) if 0 in inputs[0].shape else None

    def unrolls(self, node: Node) -> bool:
        count = product(node.inputs[0].shape[axis] for axis in node.attrs[0])
        return isinstance(count, int) and count <= MAX_UNROLLED

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        (x,), (axes,) = node.inputs, node.attrs
        choices = [[ZERO + i for i in range(hint(n))] if axis in axes else [at[axis]] for axis, n in enumerate(x.shape)]
        terms = (nest.read(x, point) for point in itertools.product(*choices))
        return reduce(lambda total, term: nest.apply(self.combine, node.dtype, [total, term]), terms)

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        if self.unrolls(node):
            super().lower(lowering, node)
            return
        (x,) = node.inputs

        def body(nest: NestBuilder, at: list[Affine]) -> None:
            kept = [ZERO if axis in node.attrs[0] else i for axis, i in enumerate(at)]
            nest.reduce(kept, nest.read(x, at), self.combine)

        lowering.nest(node, x.shape, body)


class Sum(Reduction, Linear):
    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return broadcast(cotangent, inputs[0].shape)


class Extreme(Reduction):
    """A maximum or minimum. The elements that tie for the result share its derivative equally."""

    def _shared(self, t: Node, out: Node, x: Node) -> Node:
        chosen = eq(x, out)
        return select(chosen, mul(t, div(1, reduce_sum(cast.to(chosen, x.dtype), out.attrs[0]))), 0)

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        (tangent,) = tangents
        return tangent and reduce_sum(self._shared(tangent, out, inputs[0]), out.attrs[0])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return self._shared(cotangent, out, inputs[0])


reduce_sum = Sum("reduce_sum", add)
reduce_max = Extreme("reduce_max", maximum)
reduce_min = Extreme("reduce_min", minimum)


def sum_to(x: Node, shape: Shape) -> Node:
    """Sum away the axes that broadcasting `shape` to the shape of `x` would add or stretch."""
    if same_shape(x.shape, shape):
        return x
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return reshape(reduce_sum(x, [axis for axis, size in enumerate(padded) if same(size, 1)]), shape)
