"""Sliding windows, and their transpose."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import count, takewhile
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, accumulator, is_narrow
from treadle.ir.errors import ShapeError
from treadle.ir.graph.leaves import Literal
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.loops.language import ZERO, Affine, Expression, NestBuilder, StageBuilder
from treadle.ir.shapes.sizes import Shape, Size, hint, require, same
from treadle.primitives.elementwise import add, cast
from treadle.primitives.views import Linear, View, reshape, slice_

#: Where no more windows than this overlap, each element gathers its terms. Otherwise they are scattered.
_MAX_GATHERED = 4


def window_count(length: Size, size: Size, step: int, dilation: int) -> Size:
    reach = dilation * (size - 1) + 1
    if not (step > 0 and dilation > 0 and require(1, size) and require(reach, length)):
        raise ShapeError(f"A window that spans {reach} elements does not fit in an axis of {length}.")
    return (length - reach) // step + 1


def _origins(at: Sequence[Affine], axis: int, step: int, dilation: int) -> list[Affine]:
    return [*at[:axis], at[axis] * step + at[axis + 1] * dilation, *at[axis + 2 :]]


def _numpy_origins(shape: Any, axis: int, step: int, dilation: int) -> Any:
    starts, taps = np.indices(shape[axis : axis + 2])
    return starts * step + taps * dilation


class Windows(View):
    """One axis as two, where element (i, j) is the operand's `i * step + j * dilation`."""

    name = "windows"
    attr_names = ("axis", "size", "step", "dilation")

    def __call__(self, x: Node, axis: int, size: Size, step: int = 1, dilation: int = 1) -> Node:
        node = self.bind((x,), axis, size, step, dilation)
        number = node.shape[axis]
        if same(size, 1):
            return reshape(slice_.along(x, axis, 0, number, step), node.shape)
        return (
            reshape(slice_.along(x, axis, 0, number * size), node.shape) if same(size, step) and dilation == 1 else node
        )

    def infer(self, inputs: Sequence[Node], axis: int, size: Size, step: int, dilation: int) -> tuple[Shape, DType]:
        (x,) = inputs
        if not 0 <= axis < len(x.shape):
            raise ShapeError(f"windows cannot slide along axis {axis} of {x.shape}.")
        number = window_count(x.shape[axis], size, step, dilation)
        return (*x.shape[:axis], number, size, *x.shape[axis + 1 :]), x.dtype

    def reference(self, node: Node, x: NDArray) -> NDArray:
        axis, _, step, dilation = node.attrs
        return x.take(_numpy_origins(node.shape, axis, step, dilation), axis)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        axis, _, step, dilation = out.attrs
        wide = cast.to(cotangent, accumulator(out.dtype))
        return cast.to(overlap_add.bind([wide], axis, inputs[0].shape[axis], step, dilation), out.dtype)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(inputs, node.attrs[0] + 1, *node.attrs[1:])

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        axis, _, step, dilation = node.attrs
        return nest.read(node.inputs[0], _origins(at, axis, step, dilation))


class OverlapAdd(Linear):
    """Two axes as one of `length`, to whose element `i * step + j * dilation` the operand's (i, j) is added."""

    name = "overlap_add"
    attr_names = ("axis", "length", "step", "dilation")

    def infer(self, inputs: Sequence[Node], axis: int, length: Size, step: int, dilation: int) -> tuple[Shape, DType]:
        (x,) = inputs
        if not 0 <= axis < len(x.shape) - 1 or is_narrow(x.dtype):
            raise ShapeError(f"overlap_add cannot add up the windows at axis {axis} of {x.type}.")
        if window_count(length, x.shape[axis + 1], step, dilation) != x.shape[axis]:
            raise ShapeError(f"The windows of {x.shape} do not cover an axis of {length}.")
        return (*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype

    def reference(self, node: Node, x: NDArray) -> NDArray:
        axis, _, step, dilation = node.attrs
        total = np.zeros(node.shape, x.dtype)
        index: Any = (*[slice(None)] * axis, _numpy_origins(x.shape, axis, step, dilation))
        np.add.at(total, index, x)
        return total

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        axis, _, step, dilation = out.attrs
        return windows(cotangent, axis, inputs[0].shape[axis + 1], step, dilation)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(inputs, node.attrs[0] + 1, *node.attrs[1:])

    def unrolls(self, node: Node) -> bool:
        axis, _, step, dilation = node.attrs
        taps = node.inputs[0].shape[axis + 1]
        return isinstance(taps, int) and taps <= _MAX_GATHERED * step and 1 in (step, dilation)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        axis, _, step, _ = node.attrs
        return self._gathered(nest, node, at, *nest.divided(node, at[axis], step))

    def _gathered(self, nest: NestBuilder, node: Node, at: Sequence[Affine], whole: Affine, rest: Affine) -> Expression:
        """The sum of what lands on `whole * step + rest`: a tap of each of the last few windows."""
        (x,), (axis, _, step, dilation) = node.inputs, node.attrs
        zero, taps = nest.literal(Literal.of(0, node.dtype)), hint(x.shape[axis + 1])
        if step == 1:
            places = [(whole + rest + -tap * dilation, ZERO + tap) for tap in range(taps)]
        else:
            first = -((hint(rest.offset) + step - 1) // step)
            backs = takewhile(lambda back: hint(rest.offset) + back * step < taps, count(first))
            places = [(whole + -back, rest + back * step) for back in backs]
        terms = [nest.read_padded(x, [*at[:axis], *place, *at[axis + 1 :]], zero) for place in places]
        return reduce(lambda total, term: nest.apply(add, node.dtype, [total, term]), terms)

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        (x,), (axis, length, step, dilation) = node.inputs, node.attrs

        def gather(nest: NestBuilder, by_step: list[Affine]) -> None:
            at = _origins(by_step, axis, step, 1)
            nest.store(at, self._gathered(nest, node, at, *by_step[axis : axis + 2]))

        if self.unrolls(node):
            lowering.nest(node, (*x.shape[:axis], (length + step - 1) // step, step, *x.shape[axis + 2 :]), gather)
            return
        lowering.nest(node, node.shape, lambda nest, at: nest.store(at, nest.literal(Literal.of(0, node.dtype))))
        lowering.nest(
            node, x.shape, lambda nest, at: nest.store(_origins(at, axis, step, dilation), nest.read(x, at), add)
        )


windows = Windows()
overlap_add = OverlapAdd()
