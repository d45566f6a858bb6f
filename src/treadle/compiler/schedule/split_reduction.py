"""Cutting a long reduction into chunks, which keeps a sum accurate and gives threads something to share.

The cuts depend on the sizes and the machine alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

from treadle.compiler.machine import Machine
from treadle.compiler.stages.nest import Instruction, Nest, Result
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, hint, product, strides_of

#: Lanes that run along a reduction share its terms. Even with AVX2, each then has this many times fewer to add.
_LANES_ALONG = 32
#: Beyond this many terms, a reduction over named sizes takes no more levels than its example needs.
_LONGEST = 1 << 24


def split_reduction(nest: Nest, machine: Machine, longest: int = _LONGEST) -> list[Nest]:
    """The nest, or one for partial results and more to combine them. Named sizes may make it `longest` terms long."""
    free, is_along = nest.free_axes, nest.walk.along_reduction
    # Several results leave registers for half as many lanes.
    chunk = max(machine.reduction_chunk // (min(nest.written, 2) if is_along else _LANES_ALONG), 2)
    # A named size may be long. Only a reduction that is vectorised along its terms can stay unsplit then.
    named = 1 if is_along and free else _LANES_ALONG * machine.reduction_chunk

    def length(size: Size) -> int:
        return min(hint(size, at_least=named), max(hint(size), longest))

    if nest.is_running or length(product(nest.extents[free:])) <= chunk * (4 if is_along else 2):
        return [nest]
    axis = len(nest.extents) - 1
    while length(product(nest.extents[axis:])) <= chunk:
        axis -= 1
    extent = nest.extents[axis]
    ideal = chunk // length(product(nest.extents[axis + 1 :]))
    even = (n for n in range(ideal, ideal // 2, -max(ideal // 64, 1)) if exact_quotient(extent, n))
    step = next(even, ideal)
    chunks = (*nest.extents[free:axis], (extent + step - 1) // step)

    leading = free if is_along else _loops_outside(nest, axis)

    def arranged(kept: Shape, chunked: Shape) -> Shape:
        """The loops of the partial results, in the order that follows memory."""
        return (*kept[:leading], *chunked, *kept[leading:])

    def restride(index: Index) -> Index:
        s = index.strides
        return index._replace(strides=(*arranged(s[:free], (*s[free:axis], s[axis] * step)), *s[axis:]))

    outer, inner = arranged(nest.extents[:free], chunks), (step, *nest.extents[axis + 1 :])
    partials = Tensor(nest.target.dtype, product(outer) * nest.written)

    def side_by_side(strides: Shape) -> tuple[Access, ...]:
        """An access to the partials for each result."""
        return tuple(Access(partials, Index(tuple(s * nest.written for s in strides), n)) for n in range(nest.written))

    first = nest.with_indices(restride)
    first.extents, first.reduced = outer + inner, len(inner)
    first.accesses = (*side_by_side(strides_of(outer) + (0,) * len(inner)), *first.reads)
    if exact_quotient(extent, step) is None:
        first.ragged = (leading + len(chunks) - 1, extent)

    count, kept = product(chunks), nest.extents[:free]
    strides = strides_of(arranged(kept, (count,)))
    reads = side_by_side((*strides[:leading], *strides[leading + 1 :], strides[leading]))
    writes = tuple(Access(tensor, Index((*at.strides[:free], 0), at.offset)) for tensor, at in nest.writes)
    loads = tuple(Instruction("load", partials.dtype, (), nest.written + n) for n in range(nest.written))
    results = tuple(Result(n, result.combine) for n, result in enumerate(nest.results))
    second = Nest(nest.nodes[:1], (*kept, count), writes + reads, loads, results, 1, walk=nest.walk)
    return [first, *split_reduction(second, machine, longest // chunk)]


def _loops_outside(nest: Nest, axis: int) -> int:
    """How many of the free loops, from the first, take longer strides than `axis` in the largest operand it moves."""
    _, at = max(nest.accesses, key=lambda x: (x.at.strides[axis] != 0, hint(nest.touched(x))))
    lengths = [abs(hint(stride, at_least=_LONGEST)) for stride in at.strides]
    return next(n for n in range(nest.free_axes) if lengths[n] <= lengths[axis] or n == nest.free_axes - 1)
