"""Rearranging, joining and splitting arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from treadle import tree
from treadle.core.array import Array, wrap
from treadle.core.convert import as_argument, as_node, promote, stack_nodes
from treadle.ir.errors import AxisError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops.advice import explained
from treadle.ops.arguments import (
    ArrayLike,
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_int,
    as_ints,
    as_shape,
    as_size,
    sizes_of,
)
from treadle.ops.creation import against_diagonal
from treadle.ops.index_parser import span_of
from treadle.ops.recipes import by_recipe
from treadle.ops.sharing import detached
from treadle.primitives import indexing, views
from treadle.primitives.elementwise import Elementwise, select
from treadle.primitives.logic import ge, le

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "concat",
    "concatenate",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "ravel",
    "reshape",
    "rot90",
    "split",
    "squeeze",
    "stack",
    "stop_gradient",
    "swapaxes",
    "transpose",
    "tril",
    "triu",
    "unstack",
]


@by_recipe
@explained
def reshape(x: ArrayLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Array:
    """The same elements in another shape, one of whose sizes may be -1. `copy=True` is as in `asarray`."""
    node, sizes = as_node(x), as_ints("reshape", shape, as_size)
    known, total = math.prod(size for size in sizes if size != -1), math.prod(sizes_of(node))
    if sizes.count(-1) == 1 and known > 0 and total % known == 0:
        sizes = tuple([total // known if size == -1 else size for size in sizes])
    return wrap(views.reshape(detached(node) if copy else node, sizes))


@by_recipe
def ravel(x: ArrayLike, /) -> Array:
    """The elements as a vector."""
    node = as_node(x)
    return wrap(views.reshape(node, (math.prod(sizes_of(node)),)))


@by_recipe
@explained
def permute_dims(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Array:
    """Reorder the axes. By default, reverse them."""
    node = as_node(x)
    order = as_axes("transpose", axes, node)
    return wrap(views.transpose(node, order[::-1] if axes is None else order))


transpose = permute_dims


@by_recipe
def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    node = as_node(x)
    order = list(range(len(node.shape)))
    first, second = as_axis("swapaxes", axis1, node), as_axis("swapaxes", axis2, node)
    order[first], order[second] = second, first
    return wrap(views.transpose(node, order))


@by_recipe
def matrix_transpose(x: ArrayLike, /) -> Array:
    """Exchange the last two axes."""
    return swapaxes(x, -1, -2)


def moveaxis(x: ArrayLike, source: Axes, destination: Axes, /) -> Array:
    """Move some axes, and keep the others in order."""
    node = as_node(x)
    sources, destinations = as_axes("moveaxis", source, node), as_axes("moveaxis", destination, node)
    if len(sources) != len(destinations):
        raise AxisError(f"moveaxis needs as many destinations as sources, but got {source}, {destination}.{here()}")
    order = [axis for axis in range(len(node.shape)) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources)):
        order.insert(place, axis)
    return wrap(views.transpose(node, order))


@by_recipe
@explained
def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """Insert axes of size 1."""
    node = as_node(x)
    shape = list(node.shape)
    for position in sorted(as_axes("expand_dims", axis, node, len(as_ints("expand_dims", axis)))):
        shape.insert(position, 1)
    return wrap(views.reshape(node, tuple(shape)))


@by_recipe
@explained
def squeeze(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Remove these axes of size 1, or all such."""
    node = as_node(x)
    axes = [a for a in as_axes("squeeze", axis, node) if axis is not None or node.shape[a] == 1]
    if any(node.shape[a] != 1 for a in axes):
        raise ShapeError(f"squeeze can only remove axes of size 1, but got axis {axis} of {node.shape}.{here()}")
    return wrap(views.reshape(node, tuple([size for a, size in enumerate(node.shape) if a not in axes])))


@by_recipe
def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """Repeat along new leading axes, and along those of size 1."""
    return wrap(views.broadcast(as_node(x), as_shape("broadcast_to", shape)))


def broadcast_arrays(*arrays: ArrayLike) -> list[Array]:
    """The arrays, broadcast to one shape."""
    nodes = list(map(as_node, arrays))
    return [wrap(views.broadcast(node, views.common_shape("broadcast_arrays", nodes))) for node in nodes]


def broadcast_shapes(*shapes: ShapeLike) -> tuple[int, ...]:
    """The shape that arrays of these shapes broadcast to."""
    met: Any = ()
    for shape in shapes:
        met = views.broadcast_shapes(met, as_shape("broadcast_shapes", shape))
        if met is None:
            raise ShapeError(f"broadcast_shapes needs shapes that broadcast together, but got {shapes}.{here()}")
    return met


def flipped(x: Node, axis: int) -> Node:
    return views.slice_.along(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


@by_recipe
@explained
def flip(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Reverse the order along these axes, or along all."""
    node = as_node(x)
    for a in as_axes("flip", axis, node):
        node = flipped(node, a)
    return wrap(node)


def rot90(x: ArrayLike, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """Make `k` quarter turns, from the first of two axes toward the second."""
    node, turns = as_node(x), as_int("rot90", k) % 4
    plane = as_axes("rot90", as_ints("rot90", axes), node)
    if len(plane) != 2:
        raise AxisError(f"rot90 needs two axes, but got {axes}.{here()}")
    first, second = plane
    mirrored = flip(wrap(node), [(), (second,), (first, second), (first,)][turns])
    return swapaxes(mirrored, first, second) if turns % 2 else mirrored


def _parts(name: str, arrays: Sequence[ArrayLike]) -> list[Node]:
    parts = promote(name, list(arrays))
    if not parts:
        raise ShapeError(f"{name} needs at least one array.{here()}")
    return parts


@by_recipe
@explained
def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Array:
    """Join along an axis. With None, flatten first."""
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts, axis = [views.reshape(part, (math.prod(sizes_of(part)),)) for part in parts], 0
    return wrap(indexing.concatenate(parts, as_axis("concatenate", axis, parts[0])))


concatenate = concat


@by_recipe
@explained
def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Array:
    """Join along a new axis."""
    parts = _parts("stack", arrays)
    return wrap(stack_nodes(parts, as_axis("stack", axis, parts[0], 1)))


@explained
def split(x: ArrayLike, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut into this many equal parts, or at these positions."""
    node = as_node(x)
    axis = as_axis("split", axis, node)
    size = sizes_of(node)[axis]
    if isinstance(indices_or_sections, list | tuple) or np.ndim(indices_or_sections):
        cuts = [0, *as_ints("split", indices_or_sections, as_size), size]
    else:
        count = as_int("split", indices_or_sections)
        if count < 1 or size % count:
            raise ShapeError(f"split cannot cut axis {axis} of {node.shape} into {count} equal parts.{here()}")
        cuts = [size // count * part for part in range(count + 1)]
    spans = [span_of(slice(start, stop), size) for start, stop in pairwise(cuts)]
    return [wrap(views.slice_.along(node, axis, span.start, span.length)) for span in spans]


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices along an axis, without it."""
    return tuple(moveaxis(x, axis, 0))


def _triangle(name: str, x: ArrayLike, k: int, keeps: Elementwise) -> Array:
    node = as_node(x)
    if len(node.shape) < 2:
        raise ShapeError(f"{name} needs at least two axes, but got the shape {node.shape}.{here()}")
    rows, columns = sizes_of(node)[-2:]
    return wrap(select(against_diagonal(name, keeps, rows, columns, k), node, 0))


@explained
def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """Zero what is above the `k`th diagonal."""
    return _triangle("tril", x, k, le)


@explained
def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """Zero what is below the `k`th diagonal."""
    return _triangle("triu", x, k, ge)


def stop_gradient(x: Any, /) -> Any:
    """The same array, or tree of arrays, as a constant to every differentiation."""

    def stopped(leaf: ArrayLike) -> Array:
        node, weak = as_argument(leaf)
        return wrap(views.stop_gradient(node), weak)

    return tree.map(stopped, x)
