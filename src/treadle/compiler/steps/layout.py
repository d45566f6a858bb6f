"""Where each tensor of a schedule lies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from treadle.compiler.memory.arena import ALIGNMENT, arrange
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number, less, quotient, rounded_up, select
from treadle.compiler.stages.kernel import Kernel, Schedule
from treadle.compiler.stages.stage import Tensor
from treadle.compiler.steps.steps import SCRATCH, Place

Places = Mapping[Tensor, Place]


class Blocks(NamedTuple):
    """Room in scratch memory for one block of each tensor that a kernel keeps to itself, if it all `fits`."""

    places: Places
    end: Number
    fits: Number


def lay_out_blocks(
    schedule: Schedule, kernel: Kernel, blocking: Blocking, start: int, capacity: int | None, measure: Measure
) -> Blocks:
    spans: dict[Tensor, tuple[int, int]] = {}
    for position, stage in enumerate(kernel.stages if len(kernel.stages) > 1 else ()):
        for tensor, _ in stage.accesses:
            if tensor in schedule.local:
                spans[tensor] = (spans.get(tensor, (position,))[0], position)
    row_bytes = {tensor: quotient(measure(tensor.nbytes), blocking.rows) for tensor in spans}
    offsets, total = arrange([(tensor, row_bytes[tensor] * blocking.block, *span) for tensor, span in spans.items()])
    first = rounded_up(start, ALIGNMENT)
    places = {tensor: Place(SCRATCH, first + offset, row_bytes[tensor]) for tensor, offset in offsets.items()}
    return Blocks(places, first + total, 1 if capacity is None else less(first + total, capacity + 1))


def lay_out(
    schedule: Schedule, given: Places, apart: Places, blocks: Mapping[Tensor, Blocks], free: Place, measure: Measure
) -> tuple[Places, Place]:
    """Every tensor's place, and the start of the workspace that this schedule leaves free.

    The temporaries that are `apart` need none of it.
    """
    places, lifetimes = {**given, **apart}, []
    for tensor, span in schedule.lifetimes.items():
        if tensor in apart:
            continue
        fits = blocks[tensor].fits if tensor in blocks else 0
        if fits == 1:
            places[tensor] = blocks[tensor].places[tensor]
        else:
            lifetimes.append((tensor, measure(tensor.nbytes) * (1 - fits), *span))
    offsets, total = arrange(lifetimes)
    for tensor, offset in offsets.items():
        places[tensor] = whole = free.plus(offset)
        if block := blocks.get(tensor):  # whether it is in scratch or in the workspace may depend on the call's sizes
            places[tensor] = Place(*(select(block.fits, *pair) for pair in zip(block.places[tensor], whole)))
    for tensor in schedule.homes:
        places[tensor] = places[schedule.home_of(tensor)]
    return places, free.plus(total)
