"""Software prefetching of gathered and scattered rows, whose addresses the hardware cannot predict.

for i:                              for i:
    y[i, :] = x[index[i], :]   ->       prefetch(x[index[i + 32], :])
                                        y[i, :] = x[index[i], :]
"""

from __future__ import annotations

from treadle.compiler.machine import Machine
from treadle.compiler.stages.nest import Nest, Prefetch, loop_dependencies
from treadle.compiler.stages.stage import Index
from treadle.ir.loops.language import Expression
from treadle.ir.shapes.sizes import hint, product

#: This many rows take about as long to work on as one takes to come from memory.
_ROWS_AHEAD = 32
#: The hardware's prefetcher follows a longer row by itself.
_MAX_ROW_BYTES = 1024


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


def _needed_for(nest: Nest, addresses: list[Index]) -> frozenset[Expression]:
    """The instructions that these addresses depend on."""
    needed = {value for at in addresses for value, _ in at.loaded}
    for number, step in reversed(list(enumerate(nest.body))):
        if number in needed:
            at = nest.accesses[step.detail].at if step.kind == "load" else step.detail if step.has_index else Index(())
            needed.update(step.operands, (value for value, _ in at.loaded))
    return frozenset(needed)
