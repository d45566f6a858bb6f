"""The gradient of `split`: a sum of padded parts that lie side by side is their concatenation.

    pad(a, before=0, after=n) + pad(b, before=m, after=0)   becomes   concatenate([a + 0, b + 0])

Fused as a sum, each element would compute every part, and then keep one. Adding 0 keeps the sign that a zero had.
"""

from __future__ import annotations

from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Size, hint, same, same_shape
from treadle.primitives.elementwise import add, cast
from treadle.primitives.indexing import concatenate
from treadle.primitives.views import pad

_MAX_PARTS = 8


def as_concatenation(total: Node) -> Node | None:
    pads = _padded_terms(total)
    axes = {axis for x in pads for axis, size in enumerate(x.inputs[0].shape) if not same(size, total.shape[axis])}
    if len(axes) != 1:
        return None
    (axis,) = axes
    pads.sort(key=lambda x: hint(x.attrs[0][axis]))
    end: Size = 0
    for x in pads:
        if not same(x.attrs[0][axis], end):
            return None
        end = end + x.inputs[0].shape[axis]
    if not same(end, total.shape[axis]):
        return None
    return concatenate([add(cast.to(x.inputs[0], total.dtype), 0) for x in pads], axis)


def _padded_terms(total: Node) -> list[Node]:
    """The terms of a sum, if they are a few pads of its shape, of which any may have been converted. Or else none."""
    pads: list[Node] = []
    waiting = list(total.inputs)
    while waiting:
        term = waiting.pop()
        source = term.inputs[0] if term.op is cast else term
        if source.op is pad and same_shape(source.shape, total.shape):
            pads.append(source)
        elif term.op is add and len(pads) + len(waiting) + 2 <= _MAX_PARTS:
            waiting += term.inputs
        else:
            return []
    return pads
