"""NHWC layout propagation.

A convolution computes its result with the channels last, and a transpose gives it the NCHW shape that the user expects.
That transpose is pushed past whatever follows, until the next convolution cancels it.

    relu(to_nchw(y))   becomes   to_nchw(relu(y))
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from treadle.ir.graph.node import Node
from treadle.primitives.elementwise import Elementwise
from treadle.primitives.indexing import concatenate
from treadle.primitives.reductions import Reduction
from treadle.primitives.views import move_axis, pad, reshape, slice_, transpose
from treadle.primitives.windows import overlap_add, windows

T = TypeVar("T")


def propagate_nhwc(node: Any) -> Any:
    """The same value, computed with the channels last if an operand has them so."""
    if not isinstance(node, Node) or len(node.shape) < 3:
        return node
    last = [x for x in node.inputs if is_nhwc(x)]
    if isinstance(node.op, Elementwise):
        last = [x for x in last if x.shape == node.shape]
    attrs = _nhwc_attributes(node) if last else None
    if attrs is None:
        return node
    rank = len(last[0].shape)
    operands = [x.inputs[0] if x in last else to_nhwc(x, rank) for x in node.inputs]
    return to_nchw(node.op.bind(operands, *attrs))


def is_nhwc(x: Node) -> bool:
    """Whether `x` is an NCHW view of a value that has its channels last."""
    return x.op is transpose and list(x.attrs[0]) == _second(len(x.shape))


def _nhwc_attributes(node: Node) -> tuple[Any, ...] | None:
    """The node's attributes for NHWC operands, or None if it cannot take them."""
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


def to_nchw(x: Node) -> Node:
    return transpose(x, _second(len(x.shape)))


def to_nhwc(x: Node, rank: int) -> Node:
    return move_axis(reshape(x, (1,) * (rank - len(x.shape)) + x.shape), 1, rank - 1) if x.shape else x
