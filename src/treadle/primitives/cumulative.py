"""Running totals along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType, bool_
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import Literal
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import Affine, Expression, NestBuilder, StageBuilder
from treadle.ir.shapes.sizes import Shape, Size
from treadle.primitives.arithmetic import maximum, minimum, mul
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.indexing import gather_along, indices_along, scatter_add
from treadle.primitives.logic import eq, or_
from treadle.primitives.reductions import starting_value
from treadle.primitives.views import Linear, flipped, pad, positions_along, replaced, slice_, with_batch, zeros_like


class Running(Primitive):
    """Each element of the result is `step` of the one before it along the axis."""

    attr_names = ("axis",)
    kinds = "biufc"

    def infer(self, inputs: Sequence[Node], axis: int) -> tuple[Shape, DType]:
        x = inputs[0]
        if not 0 <= axis < len(x.shape) or any(other.type != x.type for other in inputs):
            raise ShapeError(f"{self.name} cannot run along axis {axis} of {[other.shape for other in inputs]}.")
        if dtypes.is_narrow(x.dtype) or dtypes.KIND[x.dtype] not in self.kinds:
            raise DTypeError(f"{self.name} cannot accumulate in {x.dtype}.")
        return x.type

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind([with_batch(x, m, size) for x, m in zip(inputs, mapped)], node.attrs[0] + 1)

    def simplify(self, inputs: Sequence[Node], axis: int) -> Node | None:
        return inputs[-1] if inputs[-1].shape[axis] == 1 else None

    def step(self, nest: NestBuilder, dtype: DType, /, *elements: Any, **_: Any) -> Expression:
        raise NotImplementedError(self.name)

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        def body(nest: NestBuilder, at: list[Affine]) -> None:
            nest.store_running(at, self.step(nest, node.dtype, *(nest.read(x, at) for x in node.inputs)), *node.attrs)

        lowering.nest(node, node.shape, body)


class Cumulative(Running):
    def __init__(self, name: str, combine: Elementwise) -> None:
        self.name, self.combine, self.kinds = name, combine, combine.kinds

    def __call__(self, x: Node, axis: int) -> Node:
        return cast.to(self.bind([cast.to(x, dtypes.accumulator(x.dtype))], axis), x.dtype)

    def _carried(self, dtype: DType) -> DType:
        """A sum is carried in double precision. In single, it would stop growing after 2**24 ones."""
        return dtypes.widest(dtype) if self.combine is add else dtype

    def reference(self, node: Node, x: NDArray) -> Any:
        ufunc: Any = self.combine.numpy
        return ufunc.accumulate(x, node.attrs[0], self._carried(node.dtype)).astype(node.dtype)

    def step(self, nest: NestBuilder, dtype: DType, x: Expression) -> Expression:
        wide = self._carried(dtype)
        before = nest.carried(Literal.of(starting_value(self.combine, wide), wide))
        return nest.apply(self.combine, wide, [before, nest.apply(cast, wide, [x], wide)])


class CumulativeSum(Cumulative, Linear):
    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        (axis,) = out.attrs
        return flipped(self(flipped(cotangent, axis), axis), axis)


class CumulativeProduct(Cumulative):
    """A running product. Its derivatives never divide, and so are right where elements are zero."""

    def _before(self, out: Node) -> Node:
        (axis,) = out.attrs
        return select(eq(positions_along(out.shape, axis), 0), 1, delayed(out, axis))

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        return tangents[0] and recurrence(inputs[0], mul(tangents[0], self._before(out)), *out.attrs)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return mul(recurrence.backwards(inputs[0], cotangent, *out.attrs), self._before(out))


class CumulativeExtreme(Cumulative):
    """A running maximum or minimum. The derivative goes to the latest of the elements that tie."""

    def _sources(self, out: Node, x: Node) -> Node:
        (axis,) = out.attrs
        return cumulative_max(select(eq(x, out), positions_along(x.shape, axis), 0), axis)

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        return tangents[0] and gather_along(tangents[0], self._sources(out, inputs[0]), *out.attrs)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        indices = indices_along(out.shape, self._sources(out, inputs[0]), *out.attrs)
        return scatter_add(zeros_like(out), cotangent, indices)


class Recurrence(Running):
    """`h[i] = scale[i] * h[i - 1] + shift[i]`, from `h = 0`. A factor of zero cancels even an infinite one."""

    name = "recurrence"
    kinds = "fc"

    def __call__(self, scale: Node, shift: Node, axis: int) -> Node:
        return self.bind((scale, shift), axis)

    def backwards(self, scale: Node, shift: Node, axis: int) -> Node:
        """The transpose: `h[i] = scale[i + 1] * h[i + 1] + shift[i]`."""
        return flipped(self(delayed(flipped(scale, axis), axis), flipped(shift, axis), axis), axis)

    def reference(self, node: Node, scale: NDArray, shift: NDArray) -> NDArray:
        result = shift.copy()
        a, h = (np.moveaxis(x, node.attrs[0], 0) for x in (scale, result))
        for i in range(1, len(h)):
            h[i] += np.where((a[i] == 0) | (h[i - 1] == 0), 0, a[i] * h[i - 1])
        return result

    def step(self, nest: NestBuilder, dtype: DType, scale: Expression, shift: Expression) -> Expression:
        zero = Literal.of(0, dtype)
        factors = [scale, nest.carried(zero)]
        vanishes = nest.apply(or_, bool_, [nest.apply(eq, bool_, [x, nest.literal(zero)]) for x in factors])
        whole = nest.apply(add, dtype, [nest.apply(mul, dtype, factors), shift])
        return nest.apply(select, dtype, [vanishes, shift, whole])

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        terms = [tangents[0] and mul(tangents[0], delayed(out, *out.attrs)), tangents[1]]
        return self(inputs[0], reduce(add, filter(None, terms)), *out.attrs)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        of_shift = self.backwards(inputs[0], cotangent, *out.attrs)
        return of_shift if position else mul(of_shift, delayed(out, *out.attrs))


cumulative_sum = CumulativeSum("cumsum", add)
cumulative_product = CumulativeProduct("cumprod", mul)
cumulative_max = CumulativeExtreme("cummax", maximum)
cumulative_min = CumulativeExtreme("cummin", minimum)
recurrence = Recurrence()


def delayed(x: Node, axis: int) -> Node:
    """Each element moved one place on along an axis, and zeros in the first."""
    padded = pad(x, replaced((0,) * len(x.shape), axis, 1), replaced(x.shape, axis, x.shape[axis] + 1))
    return slice_.along(padded, axis, 0, x.shape[axis])
