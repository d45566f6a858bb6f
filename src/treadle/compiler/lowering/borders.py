"""Copying only the border of an array whose inside is about to be computed anew, as by a stencil."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Access, Index, Stage
from treadle.ir.shapes.sizes import Shape, Size, hint, product


def with_border_copies(stages: list[Stage]) -> list[Stage]:
    """One node's stages, where a copy that cannot be in place, as the update reads its source, is cut to the border."""
    if len(stages) != 2 or not (isinstance(copy := stages[0], Nest) and isinstance(update := stages[1], Nest)):
        return stages
    if not copy.is_copy or copy.reads[0].tensor not in (tensor for tensor, _ in update.reads):
        return stages
    is_plain = update.combine is None and update.guard is None and not (update.reduced or update.collides)
    is_most = 2 * hint(product(update.extents)) > hint(update.target.size)
    borders = list(_around(update.accesses[0].at, update.extents, update.target.size))
    if not (is_plain and is_most and all(isinstance(n, int) and n >= 0 for extents, _ in borders for n in extents)):
        return stages
    return [
        *(
            replace(copy, extents=extents, accesses=tuple(Access(tensor, at) for tensor, _ in copy.accesses))
            for extents, at in borders
            if 0 not in extents
        ),
        update,
    ]


def _around(box: Index, extents: Shape, size: Size) -> Iterator[tuple[Shape, Index]]:
    """The runs of elements before, between and after those of a box. Unless its loops descend, some are negative."""
    yield (box.offset,), Index((1,))
    span: Size = 1
    for axis in reversed(range(len(extents))):
        gaps = (*extents[:axis], extents[axis] - 1, box.strides[axis] - span)
        yield gaps, Index((*box.strides[: axis + 1], 1), box.offset + span)
        span = span + box.strides[axis] * (extents[axis] - 1)
    yield (size - box.offset - span,), Index((1,), box.offset + span)
