"""Sorts whose positions serve only to gather the sorted array itself. A backend may then never compute them.

x[argsort(x)]       becomes   sorted_values(x)
x[argsort(x)][k]    becomes   sorted_values(x, k), a selection, if few values are read
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from treadle.ir.graph.graph import Graph, map_bodies, rewrite
from treadle.ir.graph.node import Node, reapply_with, result
from treadle.ir.shapes.sizes import Shape, hint, product, same, same_shape
from treadle.primitives.arithmetic import maximum, minimum, mul
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import gather
from treadle.primitives.views import broadcast, iota, replaced, reshape, slice_
from treadle.rewrites.selection import sorted_values, top_k

#: The most ranks of a row that are selected. With more, nearly all of it would have to be sorted anyway.
_MAX_RANKS = 32
#: Each reader of a sort makes a selection of its own, so with more than this many the one sort is quicker.
_MAX_READERS = 3


def sort_values_alone(graph: Graph) -> Graph:
    readers: defaultdict[Node, list[Node | None]] = defaultdict(list, {x: [None] for x in graph.outputs})
    for node in graph.body:
        for operand in node.inputs:
            readers[operand].append(node)
    sorts = {node for node in graph.body if _is_argsort(node) and all(_sorts(x, node) for x in readers[node])}
    attrs = {x: sort.inputs[0].attrs[1:] for sort in sorts for x in readers[sort] if x is not None}
    selections = {
        reader
        for ordered, (axis, _) in attrs.items()
        if len(readers[ordered]) <= _MAX_READERS and all(_reads_few(x, ordered, axis) for x in readers[ordered])
        for reader in readers[ordered]
    }

    def rule(node: Node, inputs: list[Node]) -> Any:
        if node in attrs:
            return sorted_values(inputs[0], None, *attrs[node])
        if node in selections:
            return _selected(node, inputs)
        return reapply_with(node.op, inputs, map_bodies(node.attrs, sort_values_alone))

    return rewrite(graph, rule)


def _is_argsort(node: Node) -> bool:
    return node.op is result and node.inputs[0].op is top_k and same_shape(node.shape, node.inputs[0].inputs[0].shape)


def _sorts(node: Node | None, positions: Node) -> bool:
    """Whether the node gathers the array that these positions sort, by them."""
    (x,), axis = positions.inputs[0].inputs, positions.inputs[0].attrs[1]
    return node is not None and _gathers_along(node, x, axis) and node.inputs[1 + axis] is positions


def _gathers_along(node: Node, x: Node, axis: int) -> bool:
    """Whether each row of the node along this axis is taken from the same row of `x`."""
    if node.op is not gather or node.inputs[0] is not x or not len(node.inputs) - 1 == len(node.shape) == len(x.shape):
        return False
    others = ((other, index) for other, index in enumerate(node.inputs[1:]) if other != axis)
    keeps_rows = same_shape(replaced(node.shape, axis, 1), replaced(x.shape, axis, 1))
    return keeps_rows and not node.attrs[0] and all(_counts_along(index, x.shape, other) for other, index in others)


def _counts_along(index: Node, shape: Shape, axis: int) -> bool:
    """Whether the index, broadcast to a shape, is each element's coordinate on one axis."""
    if same(shape[axis], 1):
        return True
    behind, source = len(shape) - axis, index.inputs[0] if index.op is reshape else index
    return (
        source.op is iota
        and len(index.shape) >= behind
        and same(index.shape[-behind], source.shape[0])
        and same(source.shape[0], shape[axis])
    )


def _reads_few(node: Node | None, ordered: Node, axis: int) -> bool:
    """Whether the node reads so few values of each row of a sorted array that selecting them is quicker."""
    if node is None or ordered in node.inputs[1:]:
        return False
    if node.op is slice_ or _gathers_along(node, ordered, axis):
        count = node.shape[axis]
    elif node.op is gather and not node.attrs[0] and axis < len(node.inputs) - 1:
        count = product(node.inputs[1 + axis].shape)
    else:
        return False
    return 0 < hint(count) <= min(_MAX_RANKS, hint(ordered.shape[axis]) // _MAX_RANKS)


def _selected(reader: Node, inputs: Sequence[Node]) -> Node:
    """What a slice or a gather of a whole sort gives, from a selection."""
    ordered, *indices = inputs
    (x,), (axis, descending) = ordered.inputs[0].inputs, ordered.inputs[0].attrs

    def at(ranks: Node, count: Any) -> Node:
        inside = maximum(minimum(ranks, x.shape[axis] - 1), 0)  # as a gather clamps them
        return sorted_values(x, broadcast(inside, replaced(x.shape, axis, count)), axis, descending)

    trailing = len(x.shape) - 1 - axis
    if reader.op is slice_:
        starts, steps, shape = reader.attrs
        values = at(add(mul(iota(shape[axis], trailing), steps[axis]), starts[axis]), shape[axis])
        return slice_(values, replaced(starts, axis, 0), replaced(steps, axis, 1), shape)
    if _gathers_along(reader, reader.inputs[0], axis):
        return at(indices[axis], reader.shape[axis])
    ranks, count = indices[axis], product(indices[axis].shape)
    indices[axis] = reshape(iota(count), ranks.shape)
    return gather(at(reshape(ranks, (count,) + (1,) * trailing), count), indices)
