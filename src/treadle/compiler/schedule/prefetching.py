"""Software prefetching, where the hardware cannot tell what will be read next.

Gathered and scattered rows have their addresses computed twice:

    for i:                              for i:
        y[i, :] = x[index[i], :]   ->       prefetch(x[index[i + 32], :])
                                            y[i, :] = x[index[i], :]

Two other cases need only a fixed distance. A sum of columns reads a strip of rows out of order, so it asks for a later
strip meanwhile. And the stages of a kernel go over one block several times, which would leave memory idle after the
first pass, so the second asks for the next block.
"""

from __future__ import annotations

from collections import Counter

from treadle.compiler.machine import Machine
from treadle.compiler.stages.kernel import Kernel
from treadle.compiler.stages.nest import Nest, Prefetch, loop_dependencies
from treadle.compiler.stages.stage import Index, Tensor
from treadle.ir.loops.language import Expression
from treadle.ir.shapes.sizes import Size, hint, product

#: This many rows take about as long to work on as one takes to come from memory.
_ROWS_AHEAD = 32
#: The hardware's prefetcher follows a longer row by itself.
_MAX_ROW_BYTES = 1024
_PAGE_BYTES = 4096


def prefetch_for(nest: Nest, machine: Machine) -> Prefetch | None:
    """What to prefetch in a nest whose vector loop runs along the rows of a table that is too large for the cache."""
    vector_axis = nest.walk.vector_axis
    if vector_axis is None or nest.ragged or machine.is_simt:
        return None
    accesses = [
        number
        for number, (tensor, at) in enumerate(nest.accesses)
        if at.loaded and at.strides[vector_axis] == 1 and hint(tensor.nbytes) > machine.l2_bytes
        if hint(nest.extents[vector_axis]) * tensor.dtype.itemsize <= _MAX_ROW_BYTES
    ]
    if not accesses:
        return None
    needed = _needed_for(nest, [nest.accesses[number].at for number in accesses])
    dependencies = loop_dependencies(nest.body, [at for _, at in nest.accesses])
    axes = sorted(set().union(*(dependencies[value] for value in needed)))
    if not axes or vector_axis in axes:
        return None
    rows_per_step = hint(product(nest.extents[axis] for axis in axes[1:]))
    return Prefetch(tuple(accesses), needed, axes[0], -(-_ROWS_AHEAD // rows_per_step))


def column_lookahead(nest: Nest, machine: Machine) -> tuple[tuple[int, Size], ...]:
    """The distances for a reduction in strips of short rows, which share pages and so mislead the hardware."""
    if not (strip := nest.walk.strip):
        return ()
    row = nest.extents[-2]
    return tuple(
        (number, 2 * strip * row)
        for number in _streams(nest, machine)
        if nest.accesses[number].at.strides[-1] == row
        if hint(row) * nest.accesses[number].tensor.dtype.itemsize < _PAGE_BYTES
    )


def prefetch_next_blocks(kernel: Kernel, machine: Machine) -> None:
    passes: Counter[Tensor] = Counter()
    for nest in (stage for stage in kernel.stages if isinstance(stage, Nest)):
        ahead = dict(nest.walk.lookahead)
        for tensor, number in {nest.accesses[n].tensor: n for n in _streams(nest, machine)}.items():
            passes[tensor] += 1
            row = hint(tensor.size) // hint(kernel.rows)
            if (passes[tensor] > 1 or tensor in kernel.written) and row * tensor.dtype.itemsize <= machine.l2_bytes:
                ahead.pop(number, None)  # it is in the cache
            if passes[tensor] == 2 and tensor not in kernel.written and _is_near(tensor, row, machine):
                ahead[number] = max(row, machine.l1_budget // 4 // tensor.dtype.itemsize)
        nest.walk = nest.walk._replace(lookahead=tuple(ahead.items()))


def _streams(nest: Nest, machine: Machine) -> list[int]:
    """The reads of consecutive elements that come from memory."""
    axis = nest.walk.vector_axis
    return [
        number
        for number, (tensor, at) in enumerate(nest.reads, nest.written)
        if axis is not None and at.strides[axis] == 1 and not at.loaded
        if hint(nest.touched(nest.accesses[number])) * tensor.dtype.itemsize >= machine.cached_bytes
    ]


def _is_near(tensor: Tensor, distance: Size, machine: Machine) -> bool:
    """Whether what is fetched this far ahead will still be in L2 when it is needed."""
    return abs(hint(distance)) * tensor.dtype.itemsize <= machine.l2_bytes // 4


def _needed_for(nest: Nest, addresses: list[Index]) -> frozenset[Expression]:
    """The instructions that these addresses depend on."""
    needed = {value for at in addresses for value, _ in at.loaded}
    for number, step in reversed(list(enumerate(nest.body))):
        if number in needed:
            at = nest.accesses[step.detail].at if step.kind == "load" else step.detail if step.has_index else Index(())
            needed.update(step.operands, (value for value, _ in at.loaded))
    return frozenset(needed)
