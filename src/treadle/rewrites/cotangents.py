"""Adding cotangents, so that a long sum stays accurate and the derivative of reading one row costs one row.

A sum in bfloat16 stops growing at 256 times its terms, and one in float16 at 2,048. So the cotangent of such a value
may be *wide*, that is, float32. It is from its first addition on, across calls and the steps of loops, and it is
rounded only for a rule that computes with it.
"""

from __future__ import annotations

from treadle.ir.dtypes import accumulator
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, result
from treadle.ir.shapes.sizes import hint, product, same_shape
from treadle.primitives.arithmetic import sub
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import concatenate, scatter, scatter_add
from treadle.primitives.lookup import scatter_mark
from treadle.primitives.views import broadcast, full, iota, pad, reshape, slice_
from treadle.rewrites.collective import collective_of
from treadle.rewrites.nested import Nested
from treadle.rewrites.predication import condition_at

#: A padded cotangent is scattered if it fills no more than one part in this many.
_SPARSE = 8
#: The number of elements above which it pays to run part of a branch or a loop again, in order to scatter.
_LARGE = 8192
#: The scatters that add to an array, and so can be moved from zeros onto a sum.
ADDITIVE = (scatter_add, scatter_mark)
#: Besides views, the primitives whose pullbacks only pass a cotangent on, in whatever dtype it has.
_ROUTING = frozenset([add, sub, select, scatter, *ADDITIVE, concatenate, pad])


def widened(cotangent: Node) -> Node:
    return cast.to(cotangent, accumulator(cotangent.dtype))


def empty_sum(x: Node) -> Node:
    """The zeros from which a sum of cotangents of `x` starts."""
    return full(x.shape, 0, accumulator(x.dtype))


def rounded_for(node: Node, operand: Node, cotangent: Node) -> Node:
    """The cotangent of a node with this first operand, in a dtype that its pullback takes."""
    if cotangent.dtype is node.dtype:
        return cotangent
    op = operand.op if node.op is result else node.op
    takes_wide = op.takes_wide_cotangents if isinstance(op, Nested) else op.is_view or op in _ROUTING
    return cotangent if takes_wide else cast.to(cotangent, node.dtype)


def add_cotangents(total: Node, addend: Node) -> Node:
    """`total + addend`, wide. If either is mostly zeros by construction, it is scattered into the other."""
    total, addend = widened(total), widened(addend)
    return scattered(total, addend) or scattered(addend, total) or add(total, addend)


def scattered(total: Node, sparse: Node) -> Node | None:
    """`total + sparse` by scattering, if the second is mostly zeros by construction. The first must be wide."""
    scatters, mask = [], None
    is_masked = sparse.op is select and sparse.inputs and is_zero(sparse.inputs[2])
    if is_masked and same_shape(sparse.inputs[1].shape, sparse.shape):
        mask, sparse = sparse.inputs[:2]  # as for the lanes that take a branch under vmap
    while sparse.op in (*ADDITIVE, cast) and sparse.inputs and accumulator(sparse.inputs[0].dtype) is total.dtype:
        if sparse.op is not cast:
            scatters.append(sparse)
        sparse = sparse.inputs[0]
    base = sparse.inputs[0] if sparse.inputs else sparse
    if mask and not (scatters and is_zero(sparse)):
        return None
    if isinstance(base.op, Nested):
        is_worthwhile = sparse.data is None and hint(product(sparse.shape)) >= _LARGE
        found = base.op.accumulated(base, sparse.attrs[0], total) if is_worthwhile and not collective_of(base) else None
        if found is None:
            return None
        total = found
    elif sparse.op is pad and sparse.inputs and _SPARSE * hint(product(base.shape)) <= hint(product(sparse.shape)):
        total = scatter_add(total, base, _positions(sparse), unique=True)
    elif not is_zero(sparse):
        return None
    for node in reversed(scatters):
        _, updates, *indices = node.inputs
        updates = select(condition_at(mask, node), updates, 0) if mask else updates
        total = node.op.bind([total, widened(updates), *indices], *node.attrs)
    return total


def is_zero(node: Node) -> bool:
    base = node.inputs[0] if node.op is broadcast and node.inputs else node
    return base.op is constant and base.attrs[0].value == 0


def _positions(padded: Node) -> list[Node]:
    """Where a pad's operand lies along each axis."""
    inner = padded.inputs[0].shape
    return [
        reshape(slice_.along(iota(limit), 0, start, size), (size,) + (1,) * (len(inner) - 1 - axis))
        for axis, (start, size, limit) in enumerate(zip(padded.attrs[0], inner, padded.shape))
    ]
