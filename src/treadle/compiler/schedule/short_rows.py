"""Lengthening a vector loop that is too short, by running it across the loop outside it as well.

The channels of a pixel in groups of three show both rewrites. A sum over pixels and members is made by channel first,
and a value for each group is repeated for each member beforehand:

    for g:                                      for c: shift[c] = mean[c // 3]
        for pixel, m:                     ->    for c:
            y[g] += x[pixel, g, m] - mean[g]        for pixel: sums[c] += x[pixel, c] - shift[c]
                                                for g, m: y[g] += sums[g, m]
"""

from __future__ import annotations

from dataclasses import replace

from treadle.compiler.machine import Machine
from treadle.compiler.schedule.transposition import REUSE, gathered_copy, is_plain
from treadle.compiler.stages.nest import Instruction, Nest, Result
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.dtypes import float32
from treadle.ir.shapes.sizes import hint, product, strides_of

#: A run is short below this many vectors, or below the second count if the rows that hold the runs are near.
_SHORT_RUN, _SHORT_NEAR_RUN = 4, 16
#: Rows of up to this many elements are near enough for a sum down their columns to run at full speed.
_NEAR_ROWS = 1024


def with_longer_rows(nest: Nest, machine: Machine) -> list[Nest]:
    if machine.is_simt or nest.collides or nest.is_running:
        return [nest]
    first, *rest = _outer_reduction_first(nest, machine.lanes(float32))
    return [*_with_merged_loops(first, machine.lanes(float32)), *rest]


def _outer_reduction_first(nest: Nest, lanes: int) -> list[Nest]:
    """A reduction on both sides of a kept axis as two, if its contiguous runs are short."""
    free, last = nest.free_axes, len(nest.extents) - 1
    if not free or nest.reduced < 2:
        return [nest]
    run = nest.extents[last]
    if hint(run) >= lanes * (_SHORT_NEAR_RUN if hint(nest.extents[free - 1] * run) <= _NEAR_ROWS else _SHORT_RUN):
        return [nest]
    is_between = any((at.strides[free - 1], at.strides[last]) == (run, 1) for _, at in nest.reads)
    if not is_between or hint(product(nest.extents[free:last])) < REUSE:
        return [nest]
    kept = (*nest.extents[:free], run)
    sums, (target, at) = Tensor(nest.target.dtype, product(kept)), nest.accesses[0]
    first = nest.with_loops((*range(free), last, *range(free, last)))
    first.reduced -= 1
    first.accesses = (Access(sums, Index(strides_of(kept) + (0,) * first.reduced)), *first.reads)
    accesses = Access(target, Index((*at.strides[:free], 0), at.offset)), Access(sums, Index(strides_of(kept)))
    load = Instruction("load", sums.dtype, (), 1)
    return [first, Nest(nest.nodes[:1], kept, accesses, (load,), (Result(0, nest.combine),), 1)]


def _with_merged_loops(nest: Nest, lanes: int) -> list[Nest]:
    """The nest with its last two free loops as one, after copies of the small operands that kept them apart."""
    outer, inner = nest.free_axes - 2, nest.free_axes - 1
    if outer < 0 or hint(run := nest.extents[inner]) >= 2 * lanes or hint(run) % lanes == 0:
        return [nest]

    def is_mergeable(at: Index) -> bool:
        return at.strides[outer] == at.strides[inner] * run

    def axes_of_copy(position: int) -> list[int]:
        strides = nest.accesses[position].at.strides
        return [*(axis for axis, stride in enumerate(strides) if stride != 0 and axis not in both), *both]

    def is_small(position: int) -> bool:
        others = [extent for axis, extent in enumerate(nest.extents) if axis not in axes_of_copy(position)]
        return position >= nest.written and is_plain(nest, position) and hint(product(others)) >= REUSE

    both, apart = (outer, inner), [n for n, (_, at) in enumerate(nest.accesses) if not is_mergeable(at)]
    if not all(map(is_small, apart)) or not all(is_mergeable(step.detail) for step in nest.body if step.has_index):
        return [nest]
    copies, accesses = [], list(nest.accesses)
    for position in apart:
        copy, accesses[position] = gathered_copy(nest, position, axes_of_copy(position))
        copies.append(copy)
    merged = replace(nest, accesses=tuple(accesses)).with_loops([n for n in range(len(nest.extents)) if n != outer])
    merged.extents = (*nest.extents[:outer], nest.extents[outer] * run, *nest.extents[inner + 1 :])
    return [*copies, merged]
