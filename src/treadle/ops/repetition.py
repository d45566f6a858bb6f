"""Repeating, rotating and padding arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle import tree
from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, as_written
from treadle.ir.dtypes import bool_, int64, uint64
from treadle.ir.errors import AxisError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic, example, plain, same
from treadle.ops.arguments import (
    ArrayLike,
    Axes,
    ShapeLike,
    as_axis,
    as_choice,
    as_ints,
    as_position,
    as_shape,
    as_size,
    sizes_of,
)
from treadle.ops.recipes import by_recipe
from treadle.ops.shapes import flipped, ravel
from treadle.primitives import views
from treadle.primitives.arithmetic import remainder, sub
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import concatenate, gather
from treadle.primitives.logic import lt
from treadle.primitives.views import broadcast, iota, move_axis, replaced, reshape, slice_

__all__ = ["pad", "roll", "tile"]


def repeated(x: Node, axis: int, count: int, *, each: bool = False) -> Node:
    """The whole of an axis `count` times over, or else `each` element of it."""
    if same(count, 1):
        return x
    before, after = x.shape[: axis + each], x.shape[axis + each :]
    copies = broadcast(reshape(x, (*before, 1, *after)), (*before, count, *after))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * count))


def tile(x: ArrayLike, repetitions: ShapeLike, /) -> Array:
    """Repeat the whole array along each axis. The shorter of its shape and `repetitions` gets leading ones."""
    node, counts = as_node(x), as_shape("tile", repetitions)
    node = reshape(node, (1,) * (len(counts) - len(node.shape)) + node.shape)
    for axis, count in enumerate(counts, len(node.shape) - len(counts)):
        node = repeated(node, axis, count)
    return wrap(node)


@by_recipe
def roll(x: ArrayLike, /, shift: ArrayLike, axis: Axes = None) -> Array:
    """Move elements along axes, or along the flattened array. Those that leave one end come in at the other.

    A shift may be computed.
    """
    node = as_node(x)
    if axis is None:
        return wrap(reshape(roll(ravel(wrap(node)), shift, 0)._node, node.shape))
    shifts, axes = (
        as_ints("roll", shift, _as_shift),
        [as_axis("roll", a, node) for a in as_ints("roll", axis, as_position)],
    )
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise AxisError(f"roll needs one shift, or one for each axis, but got {shift} for the axes {axis}.{here()}")
    for steps, a in zip(shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts)):
        node = _rolled_by_gather(node, a, steps) if isinstance(steps, Node) else _rolled_by_slices(node, a, steps)
    return wrap(node)


def _as_shift(name: str, shift: Any) -> Any:
    """A size, or a node of 64 bits if the shift is computed."""
    if isinstance(shift, Operand) and shift._is_index():
        return as_node(shift, uint64 if shift.dtype is uint64 else int64)
    return as_size(name, shift)


def _rolled_by_slices(x: Node, axis: int, steps: int) -> Node:
    size = sizes_of(x)[axis]
    # A remainder of one dynamic size by another would fix them both.
    is_short = isinstance(steps, Symbolic) and abs(steps) < size
    if moved := (steps + size if steps < 0 else steps) if is_short else size and steps % size:
        return concatenate([slice_.along(x, axis, size - moved, moved), slice_.along(x, axis, 0, size - moved)], axis)
    return x


def _rolled_by_gather(x: Node, axis: int, steps: Node) -> Node:
    size = x.shape[axis]
    sources = sub(iota(size), cast.to(remainder(steps, size), int64))
    sources = select(lt(sources, 0), add(sources, size), sources)
    return move_axis(gather(move_axis(x, axis, 0), [sources]), 0, axis)


@by_recipe
def pad(x: ArrayLike, /, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike = 0) -> Array:
    """Extend the axes. `pad_width` is `(before, after)` for each axis, one such pair, or an int.

    The `mode` is NumPy's "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    node = as_node(x)
    pairs = _widths(node, pad_width)
    if as_choice("pad", "mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap")) == "constant":
        return wrap(_surrounded(node, pairs, constant_values))
    for axis, (before, after) in enumerate(pairs):
        if (before or after) and node.shape[axis] == 0:
            raise ShapeError(f"pad cannot extend the empty axis {axis} of {node.shape} in the mode {mode!r}.{here()}")
        first = [flipped(_margin(flipped(node, axis), axis, before, mode), axis)] if before else []
        last = [_margin(node, axis, after, mode)] if after else []
        node = concatenate([*first, node, *last], axis)
    return wrap(node)


def _widths(x: Node, pad_width: Any) -> list[list[int]]:
    widths, shape = (
        np.asarray(tree.map(lambda n: example(n) if isinstance(n, Symbolic) else n, pad_width)),
        (len(x.shape), 2),
    )
    if widths.dtype.kind not in "iu" or (widths < 0).any() or views.broadcast_shapes(widths.shape, shape) != shape:
        raise ShapeError(f"pad needs (before, after) counts for each axis of {x.shape}, but got {pad_width}.{here()}")
    if any(isinstance(n, Symbolic) for n in tree.leaves(pad_width)):
        widths = np.fromiter(map(plain, tree.leaves(pad_width)), object).reshape(widths.shape)
    return np.broadcast_to(widths, shape).tolist()


def _surrounded(x: Node, pairs: list[list[int]], constant_values: ArrayLike) -> Node:
    starts = [before for before, _ in pairs]
    shape = as_shape("pad", [size + sum(pair) for size, pair in zip(sizes_of(x), pairs)])
    if type(constant_values) is int and constant_values == 0:
        return views.pad(x, starts, shape)
    fill = as_written(constant_values, x.dtype)
    if not fill.shape:
        return select(views.pad(views.full(x.shape, True, bool_), starts, shape), views.pad(x, starts, shape), fill)
    if views.broadcast_shapes(fill.shape, (len(pairs), 2)) != (len(pairs), 2):
        raise ShapeError(
            f"pad needs one constant, or (before, after) for each axis of {x.shape}, but got {fill.shape}.{here()}"
        )
    fills = wrap(broadcast(fill, (len(pairs), 2)))
    for axis, pair in enumerate(pairs):
        first, last = (broadcast(fills[axis, side]._node, replaced(x.shape, axis, pair[side])) for side in (0, 1))
        x = concatenate([first, x, last], axis)
    return x


def _margin(x: Node, axis: int, width: int, mode: str) -> Node:
    """The `width` elements that follow the end of an axis."""
    size = sizes_of(x)[axis]
    if mode == "edge" or size == 1:
        return repeated(slice_.along(x, axis, size - 1, 1), axis, width)
    # The margin goes round a cycle of one or two runs.
    runs = [x] if mode == "wrap" else [flipped(x, axis), x]
    if mode == "reflect":
        runs = [slice_.along(run, axis, 1, size - 1) for run in runs]
    if width <= sizes_of(runs[0])[axis]:
        return slice_.along(runs[0], axis, 0, width)
    cycle = concatenate(runs, axis)
    return slice_.along(repeated(cycle, axis, -(-width // sizes_of(cycle)[axis])), axis, 0, width)
