"""Adding cotangents, so that the derivative of reading one row costs one row."""

from __future__ import annotations

from treadle.ir.leaves import constant
from treadle.ir.node import Node
from treadle.ir.sizes import hint, product
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import scatter_add
from treadle.primitives.views import broadcast, iota, pad, reshape, slice_

#: A padded cotangent is scattered if it fills no more than one part in this many.
_SPARSE = 8


def add_cotangents(total: Node, addend: Node) -> Node:
    """`total + addend`. If either is mostly zeros by construction, it is scattered into the other."""
    return _scattered(total, addend) or _scattered(addend, total) or add(total, addend)


def _scattered(total: Node, sparse: Node) -> Node | None:
    scatters = []
    while sparse.op is scatter_add and sparse.inputs:
        scatters.append(sparse)
        sparse = sparse.inputs[0]
    if not sparse.inputs:
        return None
    base = sparse.inputs[0]
    if sparse.op is pad and _SPARSE * hint(product(base.shape)) <= hint(product(sparse.shape)):
        total = scatter_add(total, base, _positions(sparse), unique=True)
    elif not (sparse.op is broadcast and base.op is constant and base.attrs[0].value == 0):
        return None
    for node in reversed(scatters):
        total = scatter_add.bind([total, *node.inputs[1:]], *node.attrs)
    return total


def _positions(padded: Node) -> list[Node]:
    """Where a pad's operand lies along each axis."""
    inner = padded.inputs[0].shape
    return [
        reshape(slice_.along(iota(limit), 0, start, size), (size,) + (1,) * (len(inner) - 1 - axis))
        for axis, (start, size, limit) in enumerate(zip(padded.attrs[0], inner, padded.shape))
    ]
