"""Reading and writing at computed positions, and joining arrays.

`gather` and `scatter` index the leading axes of an array with int64 arrays that broadcast together.
If they are `padded`, what is out of range reads as zero and is not written. Otherwise every index must be
in range, which is the job of `in_range`, and they clamp only so as never to leave their buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, accumulator, int64, is_complex, is_float
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import Literal, constant
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import Affine, Expression, NestBuilder, StageBuilder
from treadle.ir.shapes.sizes import Shape, Size, hint, is_empty_unlike, product, same
from treadle.primitives.arithmetic import maximum, minimum, mul
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.logic import eq
from treadle.primitives.views import (
    align_batch,
    broadcast,
    broadcast_coordinates,
    common_shape,
    full,
    iota,
    positions_along,
    replaced,
    reshape,
    slice_,
    with_batch,
    zeros_like,
)

#: A border is thin if the part beside it is this many times as long.
_THIN = 15


class Gather(Primitive):
    name = "gather"
    attr_names = ("padded",)
    is_fusible = True
    cost = 10

    def __call__(self, x: Node, indices: Sequence[Node], padded: bool = False) -> Node:
        return self.bind((x, *indices), padded)

    def infer(self, inputs: Sequence[Node], padded: bool) -> tuple[Shape, DType]:
        x, *indices = inputs
        return _selected_shape(self.name, x, indices), x.dtype

    def reference(self, node: Node, x: NDArray, *indices: NDArray) -> Any:
        rows = x[_clamped(x, indices)]
        return np.where(_inside(x, indices), rows, x.dtype.type(0)) if node.attrs[0] else rows

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        return tangents[0] and self(tangents[0], inputs[1:], *out.attrs)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return scatter_add(zeros_like(inputs[0]), cotangent, inputs[1:], False, *out.attrs)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        lane, *indices = _batched_indices(inputs[1:], mapped[1:], size)
        return self(inputs[0], [lane, *indices] if mapped[0] else indices, *node.attrs)

    def needs_stored(self, node: Node, position: int) -> bool:
        return position == 0 and hint(product(node.shape)) >= hint(product(node.inputs[0].shape))

    def simplify(self, inputs: Sequence[Node], padded: bool) -> Node | None:
        """Fold a one-row gather from a one-row `scatter_add` into a constant array, so that neither array is made."""
        x, *indices = inputs
        if x.op is not scatter_add or not isinstance(x.shape[0], int) or len(x.inputs) != 3 or len(indices) != 1:
            return None
        base, row, index = x.inputs
        if base.op is not broadcast or base.inputs[0].shape or index.shape or indices[0].shape or padded or x.attrs[1]:
            return None
        first, second = (minimum(maximum(i, 0), x.shape[0] - 1) for i in (index, indices[0]))
        return select(eq(first, second), add(base.inputs[0], row), base.inputs[0])

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        x, *indices = node.inputs
        located = _located(nest, x, indices, at, *node.attrs)
        return (
            nest.read_padded(x, located, nest.literal(Literal.of(0, x.dtype)))
            if node.attrs[0]
            else nest.read(x, located)
        )


class Scatter(Primitive):
    """An array with `updates` written at the indices. Of duplicate indices, the last wins."""

    name = "scatter"
    attr_names = ("unique", "padded")
    combine: Elementwise | None = None

    def __call__(
        self, x: Node, updates: Node, indices: Sequence[Node], unique: bool = False, padded: bool = False
    ) -> Node:
        """`unique` promises that there are no duplicates, which makes the derivative cheaper."""
        wide = accumulator(x.dtype) if self.combine in (add, mul) and not unique else x.dtype
        return cast.to(self.bind((cast.to(x, wide), cast.to(updates, wide), *indices), unique, padded), x.dtype)

    def inert(self, x: Node, indices: Sequence[Node], padded: bool) -> Node:
        """The updates that would leave `x` unchanged."""
        return gather(x, indices, padded)

    def infer(self, inputs: Sequence[Node], unique: bool, padded: bool) -> tuple[Shape, DType]:
        x, updates, *indices = inputs
        shape = _selected_shape(self.name, x, indices)
        if updates.type != (shape, x.dtype):
            raise ShapeError(f"{self.name} needs updates of {x.dtype} and {shape}, but got {updates.type}.")
        if self.combine:
            self.combine.result_dtype([x.dtype])
        return x.shape, x.dtype

    def reference(self, node: Node, x: NDArray, updates: NDArray, *indices: NDArray) -> NDArray:
        result = x.copy()
        places, values = _landing(node, x, updates, indices)
        result[places] = values
        return result

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        return self(tangents[0] or zeros_like(out), tangents[1] or zeros_like(inputs[1]), inputs[2:], *out.attrs)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        x, updates, *indices = inputs
        if position == 0:
            return self(cotangent, zeros_like(updates), indices, *out.attrs)
        shape = common_shape(self.name, indices)
        unique, padded = out.attrs
        if unique or same(product(shape), 1):
            return gather(cotangent, indices, padded)
        # Only the update that won its place has any effect. Scatter their numbers to see which did.
        numbers = reshape(iota(product(shape)), shape)
        winners = gather(
            self(full(x.shape[: len(indices)], 0, int64), numbers, indices, False, padded), indices, padded
        )
        won = reshape(eq(winners, numbers), shape + (1,) * (len(x.shape) - len(indices)))
        return select(won, gather(cotangent, indices, padded), 0)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        x, updates = (with_batch(operand, m, size) for operand, m in zip(inputs[:2], mapped))
        return self(x, updates, _batched_indices(inputs[2:], mapped[2:], size), *node.attrs)

    def simplify(self, inputs: Sequence[Node], unique: bool, padded: bool) -> Node | None:
        return inputs[0] if 0 in inputs[1].shape else None

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        x, updates, *indices = node.inputs

        def update(nest: NestBuilder, at: list[Affine]) -> None:
            nest.store(_located(nest, x, indices, at, node.attrs[1]), nest.read(updates, at), self.combine)

        lowering.nest(node, x.shape, lambda nest, at: nest.store(at, nest.read(x, at)))
        lowering.nest(node, updates.shape, update)


class ScatterCombine(Scatter):
    """An array with `updates` combined into it at the indices, in order."""

    combine: Elementwise

    def __init__(self, combine: Elementwise) -> None:
        self.name, self.combine = f"scatter_{combine.name}", combine

    def reference(self, node: Node, x: NDArray, updates: NDArray, *indices: NDArray) -> NDArray:
        result = x.copy()
        ufunc: Any = self.combine.numpy
        ufunc.at(result, *_landing(node, x, updates, indices))
        return result


class ScatterAdd(ScatterCombine):
    def inert(self, x: Node, indices: Sequence[Node], padded: bool) -> Node:
        return constant(complex(-0.0, -0.0) if is_complex(x.dtype) else -0.0 if is_float(x.dtype) else 0, x.dtype)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return gather(cotangent, inputs[2:], out.attrs[1]) if position else cotangent


class Concatenate(Primitive):
    name = "concatenate"
    attr_names = ("axis", "starts")

    def __call__(self, parts: Sequence[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else self.bind(parts, axis, _starts(parts, axis)[:-1])

    def infer(self, inputs: Sequence[Node], axis: int, starts: Shape) -> tuple[Shape, DType]:
        first = inputs[0]
        if axis < 0 or any(axis >= len(part.shape) for part in inputs):
            raise ShapeError(f"concatenate cannot join {[part.shape for part in inputs]} along axis {axis}.")
        for part in inputs:
            if replaced(part.shape, axis, 0) != replaced(first.shape, axis, 0) or part.dtype != first.dtype:
                raise ShapeError(
                    f"concatenate needs arrays that differ only along axis {axis}, "
                    f"but got {first.shape} and {part.shape}."
                )
        *expected, total = _starts(inputs, axis)
        if list(starts) != expected:
            raise ShapeError(f"concatenate places its operands at {expected}, not at {starts}.")
        return replaced(first.shape, axis, total), first.dtype

    def reference(self, node: Node, *parts: NDArray) -> Any:
        return np.concatenate(parts, node.attrs[0])

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        return self([tangent or zeros_like(x) for x, tangent in zip(inputs, tangents)], out.attrs[0])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        axis, starts = out.attrs
        return slice_.along(cotangent, axis, starts[position], inputs[position].shape[axis])

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self([with_batch(x, m, size) for x, m in zip(inputs, mapped)], node.attrs[0] + 1)

    def simplify(self, inputs: Sequence[Node], axis: int, starts: Shape) -> Node | None:
        parts = [part for part in inputs if part.shape[axis] != 0]
        return self(parts, axis) if 0 < len(parts) < len(inputs) else None

    def unrolls(self, node: Node) -> bool:
        """Whether it is one long part with a thin border or two, as `roll` and periodic boundaries make."""
        *others, longest = sorted(hint(part.shape[node.attrs[0]]) for part in node.inputs)
        return len(others) <= 2 and _THIN * sum(others) <= longest

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        (axis, starts), value = node.attrs, nest.literal(Literal.of(0, node.dtype))
        for part, start in zip(node.inputs, starts):
            value = nest.read_padded(part, replaced(tuple(at), axis, at[axis] + -start), value)
        return value

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        axis, starts = node.attrs
        for part, start in zip(node.inputs, starts):

            def copy(nest: NestBuilder, at: list[Affine], part: Node = part, start: Size = start) -> None:
                nest.store(replaced(tuple(at), axis, at[axis] + start), nest.read(part, at))

            lowering.nest(node, part.shape, copy)


gather = Gather()
scatter = Scatter()
scatter_add = ScatterAdd(add)
concatenate = Concatenate()


def indices_along(shape: Shape, positions: Node, axis: int) -> list[Node]:
    """The indices that take these positions along one axis, and every position along the others."""
    return [positions if other == axis else positions_along(shape, other) for other in range(len(shape))]


def gather_along(x: Node, positions: Node, axis: int) -> Node:
    return gather(x, indices_along(x.shape, positions, axis))


def scatter_chain(node: Node) -> tuple[Node, list[Node]]:
    """The array that a node was made from by scatters alone, and those scatters, first to last."""
    chain = []
    while isinstance(node.op, Scatter) and node.inputs:
        chain.append(node)
        node = node.inputs[0]
    return node, chain[::-1]


def _starts(parts: Sequence[Node], axis: int) -> Shape:
    starts: list[Size] = [0]
    for part in parts:
        starts.append(starts[-1] + (part.shape[axis] if axis < len(part.shape) else 0))
    return tuple(starts)


def _selected_shape(name: str, x: Node, indices: Sequence[Node]) -> Shape:
    if not 0 < len(indices) <= len(x.shape):
        raise ShapeError(f"{name} cannot apply {len(indices)} indices to {x.shape}.")
    if any(index.dtype is not int64 for index in indices):
        raise DTypeError(f"{name} needs int64 indices.")
    shape = common_shape("indexing", indices)
    if any(is_empty_unlike(size, shape) for size in x.shape[: len(indices)]):
        raise ShapeError(f"{name} cannot index an empty axis of {x.shape}.")
    return shape + x.shape[len(indices) :]


def _clamped(x: NDArray, indices: Sequence[NDArray]) -> tuple[NDArray, ...]:
    return tuple(np.asarray(np.clip(index, 0, size - 1)) for index, size in zip(indices, x.shape))


def _inside(x: NDArray, indices: Sequence[NDArray]) -> Any:
    inside = reduce(np.logical_and, map(np.equal, indices, _clamped(x, indices)))
    return np.reshape(inside, np.shape(inside) + (1,) * (x.ndim - len(indices)))


def _landing(node: Node, x: NDArray, updates: NDArray, indices: Sequence[NDArray]) -> tuple[Any, NDArray]:
    """The places and the values of the updates that a scatter makes, as flat lists."""
    kept = _inside(x, indices).ravel() | (not node.attrs[1])
    places = tuple(index.ravel()[kept] for index in np.broadcast_arrays(*_clamped(x, indices)))
    return places, updates.reshape(len(kept), *x.shape[len(indices) :])[kept]


def _located(nest: NestBuilder, x: Node, indices: Sequence[Node], at: Sequence[Affine], padded: bool) -> list[Affine]:
    """The coordinates in `x` of the selected element `at`."""
    rank = len(at) - (len(x.shape) - len(indices))
    leading = [
        nest.coordinate(index, broadcast_coordinates(index, at[:rank]), size, padded)
        for index, size in zip(indices, x.shape)
    ]
    return [*leading, *at[rank:]]


def _batched_indices(indices: Sequence[Node], mapped: Sequence[bool], size: Size) -> list[Node]:
    """The indices with any batch axis first, preceded by an index along the batch axis."""
    rank = max(len(index.shape) - m for index, m in zip(indices, mapped))
    return [
        iota(size, rank),
        *(align_batch(index, rank) if m else index for index, m in zip(indices, mapped)),
    ]
