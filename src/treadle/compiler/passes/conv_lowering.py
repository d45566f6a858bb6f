"""Convolutions as matrix products, and the layout that goes with that.

A product's rows are the positions in the images and its columns are the filters, so its result has the
channels last. A transpose gives it the shape that the user expects. That transpose is pushed past
whatever follows, until the next convolution cancels it, so a network keeps its channels last throughout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from treadle.ir.graph.graph import Graph, map_bodies, rewrite
from treadle.ir.graph.node import Node, reapply_with
from treadle.ir.shapes.sizes import hint, product
from treadle.primitives.arithmetic import mul
from treadle.primitives.convolution import Geometry, conv, padded
from treadle.primitives.elementwise import Elementwise
from treadle.primitives.indexing import concatenate
from treadle.primitives.matmul import multiply_matrices, transposed
from treadle.primitives.reductions import Reduction, reduce_sum
from treadle.primitives.views import move_axis, pad, reshape, slice_, transpose
from treadle.primitives.windows import overlap_add, windows

T = TypeVar("T")

#: A row that fills a vector.
_LONG_ROW = 16


def has_convolutions(graph: Graph) -> bool:
    return any(node.op is conv for node in graph.nodes())


def without_convolutions(graph: Graph) -> Graph:
    def rule(node: Node, inputs: list[Node]) -> Any:
        if node.op is conv:
            return _convolved(inputs[0], inputs[1], Geometry(*node.attrs))
        return _pushed(reapply_with(node.op, inputs, map_bodies(node.attrs, without_convolutions)))

    return rewrite(graph, rule) if has_convolutions(graph) else graph


def _convolved(x: Node, w: Node, geometry: Geometry) -> Node:
    strides, padding, dilations, groups = geometry
    (images, *_), (filters, inputs, *taps), rank = x.shape, w.shape, len(strides)
    x = _pushed(padded(x, padding))
    has_long_rows = not _has_channels_last(x) and strides[-1] == 1 and hint(x.shape[-1]) >= _LONG_ROW
    x = reshape(x, (images, groups, inputs, *x.shape[2:]))
    for axis, window in enumerate(zip(taps, strides, dilations)):
        x = windows(x, 3 + 2 * axis, *window)
    positions, offsets = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    shape = (images, *x.shape[3::2], filters)

    if filters == groups != 1:  # with one filter to a group, vectors run along the rows or across the groups
        if has_long_rows:
            spread = reshape(w, (filters, *[1] * rank, inputs, *taps))
            terms = mul(transpose(x, [0, 1, *positions, 2, *offsets]), spread)
            return reshape(reduce_sum(terms, range(rank + 2, 2 * rank + 3)), (images, filters, *shape[1:-1]))
        terms = mul(transpose(x, [0, *positions, 2, *offsets, 1]), move_axis(w, 0, rank + 1))
        return _channels_second(reshape(reduce_sum(terms, range(rank + 1, 2 * rank + 2)), shape))

    rows, depth = product(shape[:-1]), inputs * product(taps)
    patches = reshape(transpose(x, [1, 0, *positions, 2, *offsets]), (groups, rows, depth))
    by_group = multiply_matrices(patches, transposed(reshape(w, (groups, filters // groups, depth))))
    return _channels_second(reshape(move_axis(by_group, 0, 1), shape))


def _pushed(node: Any) -> Any:
    """The same value, computed with the channels last if an operand has them so."""
    if not isinstance(node, Node) or len(node.shape) < 3:
        return node
    last = [x for x in node.inputs if _has_channels_last(x)]
    if isinstance(node.op, Elementwise):
        last = [x for x in last if x.shape == node.shape]
    attrs = _attributes_for_last(node) if last else None
    if attrs is None:
        return node
    rank = len(last[0].shape)
    operands = [x.inputs[0] if x in last else _channels_last(x, rank) for x in node.inputs]
    return _channels_second(node.op.bind(operands, *attrs))


def _has_channels_last(x: Node) -> bool:
    return x.op is transpose and list(x.attrs[0]) == _second(len(x.shape))


def _attributes_for_last(node: Node) -> tuple[Any, ...] | None:
    """The attributes that do the same to operands in that layout, if any do."""
    op, attrs, moved = node.op, node.attrs, _second(len(node.inputs[0].shape))
    if isinstance(op, Elementwise):
        return attrs
    if isinstance(op, Reduction):
        return (tuple(sorted(moved[axis] for axis in attrs[0])),)
    if op in (slice_, pad) or (op is reshape and node.shape[:2] == node.inputs[0].shape[:2]):
        return tuple(map(_rotated, attrs))
    if op is concatenate or (op in (windows, overlap_add) and attrs[0] >= 2):
        return moved[attrs[0]], *attrs[1:]
    return None


def _second(rank: int) -> list[int]:
    """The permutation that puts the last axis second."""
    return [0, rank - 1, *range(1, rank - 1)]


def _rotated(items: Sequence[T]) -> tuple[T, ...]:
    return (items[0], *items[2:], items[1])


def _channels_second(x: Node) -> Node:
    return transpose(x, _second(len(x.shape)))


def _channels_last(x: Node, rank: int) -> Node:
    return move_axis(reshape(x, (1,) * (rank - len(x.shape)) + x.shape), 1, rank - 1) if x.shape else x
