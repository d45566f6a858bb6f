"""Where each tensor lies, for sizes that may be known only when the program runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from treadle.compiler.memory.buffers import ALIGNMENT, pack
from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.grouping import Kernel
from treadle.compiler.stages.stage import Gemm, Tensor
from treadle.compiler.steps.blocking import choose_blocking
from treadle.export.native.measures import Count, Measures
from treadle.ir.shapes.sizes import hint, product

#: The positions of the first two arguments of a run.
WEIGHTS, WORKSPACE = 0, 1


class Place(NamedTuple):
    """The address `arguments[base] + offset - drift * first row of the block`."""

    base: int
    offset: Count = 0
    drift: Count = 0


Places = Mapping[Tensor, Place]


class _Need(NamedTuple):
    """Memory from one moment to another."""

    nbytes: Count
    typical_bytes: int
    first: int
    last: int
    drift: Count = 0


def aligned(nbytes: Count) -> Count:
    return (nbytes + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def block_of(kernel: Kernel, measures: Measures) -> Count:
    """How many rows the stages take turns on: as much work as the best block has at typical sizes."""
    rows = measures.of(kernel.rows)
    if len(kernel.stages) == 1:
        return rows
    products = [stage.rows for stage in kernel.stages if isinstance(stage, Gemm)]
    work = min(products, key=hint) if products else max((product(s.extents) for s in kernel.stages), key=hint)
    wanted = _typical_block(kernel) * max(hint(work) // hint(kernel.rows), 1)
    in_a_row = measures.largest([measures.of(work) // rows, 1])
    return measures.apply("min", (in_a_row + (wanted - 1)) // in_a_row, rows)


def _typical_block(kernel: Kernel) -> int:
    return choose_blocking(kernel, hint, threads=1, panel=1).block


def lay_out(schedule: Schedule, given: Places, start: Count, measures: Measures) -> tuple[Places, Count]:
    """Every tensor's place, and where the workspace is free from after this schedule has taken its part.

    Packing at typical sizes settles which tensors lie below which. Each then begins where the last of those
    that are alive with it ends, which is safe at any size.
    """
    needs = _needs(schedule, measures)
    typical, _ = pack((tensor, max(need.typical_bytes, 1), need.first, need.last) for tensor, need in needs.items())
    places = dict(given)
    ends: list[Count] = []
    beneath: list[int] = []  # for each tensor so far, a bit for every one that certainly ends before it begins
    order = sorted(needs, key=typical.__getitem__)
    spans = [(needs[tensor].first, needs[tensor].last) for tensor in order]
    for position, (tensor, (first, last)) in enumerate(zip(order, spans)):
        floors, cleared = [], 0
        for lower in reversed(range(position)):
            if spans[lower][0] <= last and first <= spans[lower][1] and not cleared >> lower & 1:
                floors.append(ends[lower])
                cleared |= beneath[lower] | 1 << lower
        offset = measures.largest(floors or [start])
        places[tensor] = Place(WORKSPACE, offset, needs[tensor].drift)
        ends.append(offset + aligned(needs[tensor].nbytes))
        beneath.append(cleared)
    for tensor in schedule.homes:
        places[tensor] = places[schedule.home_of(tensor)]
    return places, measures.largest([start, *ends])


def _needs(schedule: Schedule, measures: Measures) -> dict[Tensor, _Need]:
    """A tensor that one kernel keeps to itself needs room for a block, and only while its stages run."""
    period = max((len(kernel.stages) for kernel in schedule.kernels), default=1)
    needs = {
        tensor: _Need(measures.of(tensor.nbytes), hint(tensor.nbytes), first * period, (last + 1) * period - 1)
        for tensor, (first, last) in schedule.lifetimes.items()
    }
    for number, kernel in enumerate(schedule.kernels):
        spans: dict[Tensor, tuple[int, int]] = {}
        for moment, stage in enumerate(kernel.stages if len(kernel.stages) > 1 else (), number * period):
            for tensor in schedule.local.intersection(access.tensor for access in stage.accesses):
                spans[tensor] = (spans.get(tensor, (moment,))[0], moment)
        for tensor, span in spans.items():
            row_bytes = needs[tensor].nbytes // measures.of(kernel.rows)
            typical_bytes = needs[tensor].typical_bytes // hint(kernel.rows) * _typical_block(kernel)
            needs[tensor] = _Need(row_bytes * block_of(kernel, measures), typical_bytes, *span, row_bytes)
    return needs
