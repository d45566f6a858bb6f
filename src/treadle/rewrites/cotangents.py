"""Adding cotangents, so that the derivative of reading one row costs one row."""

from __future__ import annotations

from treadle.ir.leaves import constant
from treadle.ir.node import Node
from treadle.ir.sizes import hint, product
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import scatter_add
from treadle.primitives.views import broadcast, iota, pad, reshape, slice_
from treadle.rewrites.collective import collective_of
from treadle.rewrites.nested import Nested

#: A padded cotangent is scattered if it fills no more than one part in this many.
_SPARSE = 8
#: The elements from which it pays to run part of a branch or a loop again, in order to scatter.
_LARGE = 8192


def add_cotangents(total: Node, addend: Node) -> Node:
    """`total + addend`. If either is mostly zeros by construction, it is scattered into the other."""
    return scattered(total, addend) or scattered(addend, total) or add(total, addend)


def scattered(total: Node, sparse: Node) -> Node | None:
    """`total + sparse` by scattering, if the second is mostly zeros by construction."""
    scatters = []
    while sparse.op is scatter_add and sparse.inputs:
        scatters.append(sparse)
        sparse = sparse.inputs[0]
    base = sparse.inputs[0] if sparse.inputs else sparse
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
        total = scatter_add.bind([total, *node.inputs[1:]], *node.attrs)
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
