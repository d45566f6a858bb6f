"""How each linear primitive moves masks. One that is not here, such as a product of matrices, leaves no zeros."""

from __future__ import annotations

import cmath
from collections.abc import Sequence

from treadle.ir.dtypes import is_inexact
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.primitives.arithmetic import div, neg, sub
from treadle.primitives.complex import complex_, imag, real
from treadle.primitives.effects import after, checked
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import concatenate, gather, scatter, scatter_add
from treadle.primitives.logic import ne
from treadle.primitives.reductions import reduce_max, reduce_sum
from treadle.primitives.views import broadcast, identity, pad, reshape, slice_, transpose
from treadle.primitives.windows import overlap_add, windows
from treadle.rewrites.masks.mask import Mask, chosen, either, long_axes, stretched

_IN_PLACE = frozenset([neg, cast, real, imag, identity, broadcast, after, checked])
_SUMS = frozenset([add, sub, complex_])
_VIEWS = frozenset([reshape, transpose, slice_, windows])


def mask_of(node: Node, masks: Sequence[Mask | None]) -> Mask | None:
    """The mask of a node, given those of its operands."""
    op, first = node.op, masks[0]
    if op is select:
        return chosen(node.inputs[0], *masks[1:])
    if op is pad or (op is gather and node.attrs[0]):
        return _moved(node, masks[:1])
    if not any(masks):
        return None
    if op in _SUMS:
        return either(*masks)
    if op is concatenate or op is scatter:
        return _moved(node, masks[:2] if op is scatter else masks)
    if first is None or op in _IN_PLACE:
        return first
    if op in _VIEWS or op is gather:
        return _moved(node, masks[:1]) if first.axes else Mask(first.axes, lambda x: reshape(x, ()), first)
    if op is reduce_sum:
        summed = first.axes & {axis - len(node.shape) for axis in node.attrs[0]}
        return Mask(first.axes - summed, lambda x: reduce_max(x, [len(x.shape) + axis for axis in summed]), first)
    if op is scatter_add or op is overlap_add:
        return _moved(node, masks[:2])
    return None


def _moved(node: Node, masks: Sequence[Mask | None]) -> Mask:
    """Do to the masks what the node does to its first operands. A sum of booleans is true if any is."""
    op, attrs, dtype, indices = node.op, node.attrs, node.dtype, node.inputs[len(masks) :]

    def make(*values: Node) -> Node:
        if op is overlap_add:
            return ne(op.bind([cast.to(values[0], dtype)], *attrs), 0)
        return op.bind([*values, *indices], *attrs)

    return Mask(long_axes(node.shape), make, *(stretched(mask, x.shape) for mask, x in zip(masks, node.inputs)))


def keeps_zero(node: Node, factor: Node) -> bool:
    """Whether a product or a quotient of zero and this factor is certain to be zero."""
    while factor.op in (broadcast, reshape) and factor.inputs:
        factor = factor.inputs[0]
    if factor.op is not constant:
        return node.op is not div and factor.op is cast and bool(factor.inputs) and _is_small_integer(factor.inputs[0])
    value = complex(factor.attrs[0].value)
    return cmath.isfinite(value) and (node.op is not div or value != 0)


def _is_small_integer(x: Node) -> bool:
    return not is_inexact(x.dtype) and x.dtype.itemsize == 1
