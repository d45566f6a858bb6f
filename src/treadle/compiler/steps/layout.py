"""Where each tensor of a schedule lies, once sizes are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from treadle.compiler.memory.buffers import pack
from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.costs import Value
from treadle.compiler.schedule.grouping import Kernel
from treadle.compiler.stages.regions import Region
from treadle.compiler.stages.stage import Nest, Stage, Tensor


class Place(NamedTuple):
    """The address `slots[slot] + offset - drift * first row of the block`."""

    slot: int
    offset: int = 0
    drift: int = 0


Places = Mapping[Tensor, Place]
#: A place, or what an exporter has for one while the sizes are open.
P = TypeVar("P")


def lay_out(schedule: Schedule, given: Places, in_blocks: Places, free: Place, value: Value) -> tuple[Places, Place]:
    """Every tensor's place, and where the workspace is free from after this schedule has taken its part."""
    in_workspace = {tensor: span for tensor, span in schedule.lifetimes.items() if tensor not in in_blocks}
    offsets, total = pack((tensor, value(tensor.nbytes), *span) for tensor, span in in_workspace.items())
    places = {**given, **in_blocks, **{tensor: Place(free.slot, free.offset + at) for tensor, at in offsets.items()}}
    for tensor in schedule.homes:
        places[tensor] = places[schedule.home_of(tensor)]
    return places, Place(free.slot, free.offset + total)


def lay_out_block(schedule: Schedule, kernel: Kernel, block: int, free: Place, value: Value) -> tuple[Places, int]:
    """Room for so many rows of each tensor that a kernel keeps to itself, and where that room ends."""
    spans: dict[Tensor, tuple[int, int]] = {}
    for position, stage in enumerate(kernel.stages if len(kernel.stages) > 1 else ()):
        for tensor, _ in stage.accesses:
            if tensor in schedule.local:
                spans[tensor] = (spans.get(tensor, (position,))[0], position)
    row_bytes = {tensor: value(tensor.nbytes) // max(value(kernel.rows), 1) for tensor in spans}
    offsets, total = pack((tensor, row_bytes[tensor] * block, *span) for tensor, span in spans.items())
    places = {tensor: Place(free.slot, free.offset + at, row_bytes[tensor]) for tensor, at in offsets.items()}
    return places, free.offset + total


def bound(region: Region, body: Schedule, places: Mapping[Tensor, P]) -> dict[Tensor, P]:
    """The places of a body's inputs and outputs, which are tensors of the schedule around it."""
    return {inner: places[outer] for inner, outer in region.bound(body).items()}


def with_work(kernel: Kernel, places: Mapping[Tensor, P]) -> list[Stage]:
    """The stages, less the copies of a tensor onto itself."""
    return [
        stage
        for stage in kernel.stages
        if not (isinstance(stage, Nest) and stage.is_copy and places[stage.target] == places[stage.reads[0].tensor])
    ]
