"""Layout propagation: work on a transposed array is done in the order of its memory, and the result is transposed.

    relu(to_nchw(y))   becomes   to_nchw(relu(y))

So a transpose sinks past whatever follows it, until another cancels it. A convolution computes its result with the
channels last, and takes its images that way too, so no transposes are left between convolutions.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, hint, product, same, same_shape
from treadle.primitives.elementwise import Elementwise
from treadle.primitives.indexing import concatenate
from treadle.primitives.reductions import Reduction
from treadle.primitives.views import broadcast, inverse_permutation, move_axis, pad, reshape, slice_, transpose
from treadle.primitives.windows import overlap_add, windows

#: An operand with this many times fewer elements than another has no say in the layout of their result.
_MINOR = 8
#: The primitives that only move elements, and can do so in any layout.
_MOVERS = (broadcast, slice_, pad, concatenate, windows, overlap_add)
#: The most transposes and reshapes in a row to look through. Once sunk, a view has no more than three.
_MAX_VIEWS = 4


class Factor(NamedTuple):
    """An axis of the memory, which is an axis of the array or part of one. Its `rank` orders the parts of that axis."""

    axis: int
    rank: int
    size: Size


#: Outermost first. Every axis of the array has at least one factor.
Layout = tuple[Factor, ...]


def sunk(node: Any, *, prefers_nhwc: bool = False) -> Any:
    """The same value, computed in the layout of its operands."""
    if not isinstance(node, Node) or 0 in node.shape:
        return node
    if node.op in (reshape, transpose) and _layout_of(node.inputs[0]):
        memory, own = _traced(node)
        return node if memory is node else _viewed(reshape(memory, tuple(factor.size for factor in own)), own)
    layout = shared_layout(node, prefers_nhwc)
    return (layout and _in_layout(node, layout)) or node


def shared_layout(node: Node, prefers_nhwc: bool = False) -> Layout | None:
    """The layout that the node's large operands agree on, or a preferred one that any has, if it could work in that."""
    if not (isinstance(node.op, Elementwise | Reduction) or node.op in _MOVERS):
        return None
    layouts = {x: _layout_of(x) for x in node.inputs}
    if not any(layouts.values()):
        return None
    most = max(map(_elements_read, layouts))
    major = [x for x in layouts if _MINOR * _elements_read(x) >= most]
    voters = (prefers_nhwc and list(filter(is_nhwc, major))) or major
    leader = max(voters, key=lambda x: (bool(layouts[x]), len(layouts[x] or ()), _elements_read(x)))
    if not (layout := layouts[leader]):
        return None
    lanes = _innermost(layout).axis - len(leader.shape)

    def agrees(x: Node) -> bool:
        if own := layouts[x]:
            return (_rank(own), _innermost(own).axis) == (_rank(layout), _innermost(layout).axis)
        is_same_in_each_lane = len(x.shape) < -lanes or same(x.shape[lanes], 1)
        return is_same_in_each_lane and _elements_read(x) < _elements_read(leader)

    return layout if all(map(agrees, voters)) else None


def _elements_read(x: Node) -> int:
    """How many elements of memory are behind `x`. The mask of some padding, for one, has none to speak of."""
    while x.op in (pad, broadcast):
        x = x.inputs[0]
    return hint(product(x.shape))


def _in_layout(node: Node, layout: Layout) -> Node | None:
    """The node, applied to the memory of operands that have this layout, if it can be."""
    op, attrs, rank = node.op, node.attrs, _rank(layout)
    places = [[place for place, factor in enumerate(layout) if factor.axis == axis] for axis in range(rank)]

    def are_whole(*axes: int) -> bool:
        return all(len(places[axis]) == 1 for axis in axes)

    def shifted(factor: Factor, after: int, by: int) -> Factor:
        return factor._replace(axis=factor.axis + by * (factor.axis > after))

    result = layout
    if isinstance(op, Elementwise) or op is broadcast:
        is_stack = op is broadcast and same_shape(node.shape[-2:], node.inputs[0].shape[-2:])  # as a GEMM reads
        if len(node.shape) != rank or is_stack:
            return None
        attrs = (_memory_shape(node.shape, layout),) if op is broadcast else attrs
    elif isinstance(op, Reduction):
        attrs = (tuple(sorted(place for axis in attrs[0] for place in places[axis])),)
    elif op in (slice_, pad):
        *others, shape = attrs
        changed = [n for n in range(rank) if not (same(shape[n], node.inputs[0].shape[n]) and same(attrs[0][n], 0))]
        if not are_whole(*changed):
            return None
        attrs = (*(tuple(each[factor.axis] for factor in layout) for each in others), _memory_shape(shape, layout))
    elif are_whole(axis := attrs[0]):
        (place,) = places[axis]
        attrs = place, *attrs[1:]
        if op is windows:
            result = tuple(shifted(factor, axis, 1) for factor in layout)
            result = (*result[: place + 1], Factor(axis + 1, 0, node.shape[axis + 1]), *result[place + 1 :])
        elif op is overlap_add:
            if places[axis + 1] != [place + 1]:
                return None
            result = tuple(shifted(factor, axis, -1) for factor in layout if factor.axis != axis + 1)
    else:
        return None
    return _viewed(op.bind([_memory_of(x, layout) for x in node.inputs], *attrs), result)


def _rank(layout: Layout) -> int:
    return max(factor.axis for factor in layout) + 1


def _innermost(layout: Sequence[Factor]) -> Factor:
    return next((factor for factor in reversed(layout) if not same(factor.size, 1)), layout[-1])


def _layout_of(x: Node) -> Layout | None:
    """The layout of a view whose rows are not contiguous. With any other, vectors are as good as they could be."""
    if not (x.op is transpose or (x.op is reshape and x.inputs[0].op is transpose)) or 0 in x.shape or not x.shape:
        return None
    layout = _traced(x)[1]
    return layout if _innermost(layout) != _innermost([layout[place] for place in _array_order(layout)]) else None


def _traced(x: Node) -> tuple[Node, Layout]:
    """What `x` is a view of, by transposes and by reshapes that do not cut across them, and its layout there."""
    views: list[Node] = []
    while x.op in (reshape, transpose) and len(views) < _MAX_VIEWS:
        views.append(x)
        x = x.inputs[0]
    layout = _row_major(x)
    for view in reversed(views):
        if view.op is transpose:
            layout = tuple(factor._replace(axis=view.attrs[0].index(factor.axis)) for factor in layout)
        elif view.inputs[0] is not x and (refined := _refined(layout, view.shape)):
            layout = refined
        else:
            x, layout = view, _row_major(view)
    return x, layout


def _row_major(x: Node) -> Layout:
    return tuple(Factor(axis, 0, size) for axis, size in enumerate(x.shape))


def _refined(layout: Layout, shape: Shape) -> Layout | None:
    """The layout after a reshape, with its factors split wherever an axis of the new shape ends."""
    waiting = [(layout[place], place) for place in _array_order(layout) if not same(layout[place].size, 1)]
    pieces: list[tuple[int, Factor]] = []
    innermost = max((place for _, place in waiting), default=-1)
    for axis, rest in enumerate(shape):
        if same(rest, 1):  # it goes after its neighbour, but not inside the rows, since a broadcast may stretch it
            pieces.append((next((p for p, _ in reversed(pieces) if p != innermost), -1), Factor(axis, 0, 1)))
        while not same(rest, 1):
            if not waiting:
                return None
            factor, place = waiting.pop(0)
            size, remainder = factor.size, exact_quotient(rest, factor.size)
            if remainder is None:
                size, remainder, inner = rest, 1, exact_quotient(factor.size, rest)
                if inner is None:
                    return None
                waiting.insert(0, (factor._replace(size=inner), place))
            pieces.append((place, Factor(axis, len(pieces), size)))
            rest = remainder
    return None if waiting else tuple(factor for _, factor in sorted(pieces, key=lambda piece: piece[0]))


def _memory_shape(shape: Shape, layout: Layout) -> Shape:
    """The shape of an array in this layout. It may differ from the layout's own in whole axes, or by broadcasting."""
    axes = [factor.axis for factor in layout]
    return tuple(size if axes.count(axis) > 1 and shape[axis] != 1 else shape[axis] for axis, _, size in layout)


def _array_order(layout: Layout) -> list[int]:
    return sorted(range(len(layout)), key=lambda place: layout[place][:2])


def _memory_of(x: Node, layout: Layout) -> Node:
    """`x` with an axis for each factor."""
    if not x.shape:
        return x
    shape, order = _memory_shape((1,) * (_rank(layout) - len(x.shape)) + x.shape, layout), _array_order(layout)
    return transpose(reshape(x, tuple(shape[place] for place in order)), inverse_permutation(order))


def _viewed(memory: Node, layout: Layout) -> Node:
    """The array of whose factors `memory` has the sizes. Neighbours in both the array and the memory are merged."""
    positions = inverse_permutation(_array_order(layout))
    runs = groupby(range(len(layout)), lambda place: (layout[place].axis, positions[place] - place))
    merged = tuple(
        layout[first]._replace(size=product(memory.shape[place] for place in (first, *others)))
        for _, (first, *others) in runs
    )
    shape = tuple(product(size for own, _, size in merged if own == axis) for axis in range(_rank(layout)))
    return reshape(transpose(reshape(memory, tuple(factor.size for factor in merged)), _array_order(merged)), shape)


def is_nhwc(x: Node) -> bool:
    """Whether `x` is an NCHW view of a value that has its channels last."""
    layout = _layout_of(x) if len(x.shape) > 2 else None
    order = [factor[:2] for factor in layout or () if not same(factor.size, 1)]
    return bool(layout) and order == sorted(order, key=lambda pair: (pair[0] == 1, pair))


def to_nchw(x: Node) -> Node:
    return move_axis(x, len(x.shape) - 1, 1)


def to_nhwc(x: Node) -> Node:
    return move_axis(x, 1, len(x.shape) - 1)
