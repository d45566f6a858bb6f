"""Sorting and searching. NaN counts as the largest value, and equal values keep their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal, NamedTuple

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir.dtypes import int64, uint8
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic, example, is_supposed, product, require
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, as_axis, as_choice, as_ints, as_size, count_of, require_order, sizes_of
from treadle.ops.indexing import take
from treadle.primitives.arithmetic import minimum
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import concatenate, gather, gather_along
from treadle.primitives.logic import le, lt
from treadle.primitives.sorting import sort_keys
from treadle.primitives.views import broadcast, full, positions_along, reshape, size_value, slice_, stop_gradient
from treadle.rewrites import selection

__all__ = ["argpartition", "argsort", "lexsort", "partition", "searchsorted", "sort", "top_k"]

#: With more pivots than this, a partition is a sort.
_MAX_PIVOTS = 8


class TopK(NamedTuple):
    values: Array
    indices: Array


def _along(name: str, x: ArrayLike, axis: int | None) -> tuple[Node, int]:
    """An array whose values have an order, flattened if there is no axis, and the axis."""
    node = as_node(x)
    require_order(name, node.dtype)
    if axis is None:
        node, axis = reshape(node, (product(node.shape),)), 0
    return node, as_axis(name, axis, node)


def _order(name: str, x: ArrayLike, axis: int | None, descending: bool, k: int | None = None) -> tuple[Node, Node, int]:
    """The array, the positions that sort it or the first `k` of them, and the axis."""
    node, axis = _along(name, x, axis)
    length = sizes_of(node)[axis]
    if k is not None and not 0 <= k <= length:
        raise ShapeError(f"{name} cannot take {k} values from axis {axis} of {node.shape}.{here()}")
    return node, selection.top_k(node, length if k is None else k, axis, bool(descending)), axis


@explained
def argsort(x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The positions that sort an axis, or the flattened array. It is always stable."""
    return wrap(_order("argsort", x, axis, descending)[1])


@explained
def sort(x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The values in order along an axis, or flattened. It is always stable."""
    return wrap(gather_along(*_order("sort", x, axis, descending)))


@explained
def top_k(x: ArrayLike, /, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest values along an axis, the largest first, and their positions."""
    node, chosen, axis = _order("top_k", x, axis, largest, as_size("top_k", k))
    return TopK(wrap(gather_along(node, chosen, axis)), wrap(chosen))


def _partition(name: str, x: ArrayLike, kth: int | Sequence[int], axis: int | None) -> tuple[Node, Node, int]:
    """The array, the positions that partition it, and the axis.

    They are a stable sort by class: below the first pivot, equal to it, between it and the next, and so on.
    """
    (node, axis), ranks = _along(name, x, axis), as_ints(name, kth, as_size)
    length = sizes_of(node)[axis]
    if not count_of(wrap(node)) or not ranks:
        return node, broadcast(positions_along(node.shape, axis), node.shape), axis
    for k in ranks:
        if not -length <= k < length:
            raise ShapeError(f"{name} needs kth from {-length} to {length - 1} for axis {axis}, but got {k}.{here()}")
    if len(ranks) > _MAX_PIVOTS:
        return _order(name, wrap(node), axis, False)
    places = concatenate([reshape(size_value(k + length if k < 0 else k), (1,)) for k in ranks], 0)
    places = reshape(places, (len(ranks),) + (1,) * (len(node.shape) - 1 - axis))
    pivots, keys = sort_keys(gather_along(sort(wrap(stop_gradient(node)), axis)._node, places, axis)), sort_keys(node)
    passed = [reaches(slice_.along(pivots, axis, n, 1), keys) for n in range(len(ranks)) for reaches in (lt, le)]
    classes = reduce(add, [cast.to(flag, uint8) for flag in passed])
    return node, selection.top_k(classes, length, axis, False), axis


@explained
def argpartition(x: ArrayLike, /, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """The positions that give `partition`."""
    return wrap(_partition("argpartition", x, kth, axis)[1])


@explained
def partition(x: ArrayLike, /, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """The values with each `kth` one where a sort would put it, none greater before it, and none less after it.

    The order on either side is the same on every device, but is not NumPy's.
    """
    return wrap(gather_along(*_partition("partition", x, kth, axis)))


@explained
def lexsort(keys: ArrayLike | Sequence[ArrayLike], /, axis: int = -1) -> Array:
    """The positions that sort by the last of the keys, then by the one before it, and so on. It is stable."""
    if not isinstance(keys, list | tuple):
        stacked = wrap(as_node(keys))
        keys = list(stacked) if stacked.ndim else []
    nodes = [as_node(key) for key in keys]
    if not nodes or any(node.shape != nodes[0].shape for node in nodes):
        found = [node.shape for node in nodes]
        raise ShapeError(f"lexsort needs one or more keys of one shape, but got the shapes {found}.{here()}")
    _, order, axis = _order("lexsort", wrap(nodes[0]), as_axis("lexsort", axis, nodes[0]), False)
    for node in nodes[1:]:
        order = gather_along(order, _order("lexsort", wrap(gather_along(node, order, axis)), axis, False)[1], axis)
    return wrap(order)


def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, side: Literal["left", "right"] = "left", sorter: ArrayLike = None
) -> Array:
    """Where each of `x2` would go in the sorted vector `x1`: before any equal values, or on their right."""
    nodes = promote("searchsorted", (x1, x2), compares=True)
    require_order("searchsorted", nodes[0].dtype)
    table, queries = map(sort_keys, nodes)
    if len(table.shape) != 1:
        raise ShapeError(f"searchsorted needs a vector to search in, but got the shape {table.shape}.{here()}")
    as_choice("searchsorted", "side", side, ("left", "right"))
    if sorter is not None:
        table = take(wrap(table), sorter)._node
    precedes, (remaining,), found = lt if side == "left" else le, sizes_of(table), full(queries.shape, 0, int64)
    if isinstance(remaining := as_size("searchsorted", remaining), Symbolic):
        return wrap(_search_by_bits(table, queries, precedes))
    while remaining:  # the answer is among the `remaining + 1` places from `found` on
        step = (remaining + 1) // 2
        found = select(precedes(gather(table, [add(found, step - 1)]), queries), add(found, step), found)
        remaining -= step
    return wrap(found)


def _search_by_bits(table: Node, queries: Node, precedes: Callable[[Node, Node], Node]) -> Node:
    """Binary search in a table of dynamic length, a bit at a time. It serves any length with as many bytes."""
    (length,), found = table.shape, full(queries.shape, 0, int64)
    bits = 32 if is_supposed(length) else -(-example(length).bit_length() // 8) * 8
    if length == 0:
        return found
    require(length, 2**bits - 1)
    for bit in reversed(range(bits)):
        candidate = minimum(add(found, 2**bit), length)
        found = select(precedes(gather(table, [add(candidate, -1)]), queries), candidate, found)
    return found
