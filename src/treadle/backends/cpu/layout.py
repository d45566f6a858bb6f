"""Where each tensor of a schedule lies, once sizes and blocks are known."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from treadle.backends.cpu import matmul
from treadle.backends.cpu.blocking import Blocking
from treadle.backends.cpu.records import SCRATCH_SLOT
from treadle.compiler.buffers import pack
from treadle.compiler.kernels import Kernel
from treadle.compiler.schedule import Schedule
from treadle.compiler.stages import Tensor
from treadle.ir.sizes import Size

#: Each thread's own memory: first for packing matrices, and then for blocks of local tensors.
SCRATCH_BYTES = 4 << 20


class Place(NamedTuple):
    """The address `slots[slot] + offset - drift * first row of the task`."""

    slot: int
    offset: int = 0
    drift: int = 0


def lay_out(
    schedule: Schedule,
    given: Mapping[Tensor, Place],
    blockings: Mapping[Kernel, Blocking],
    free: Place,
    value: Callable[[Size], int],
) -> tuple[dict[Tensor, Place], Place]:
    """Every tensor's place, and where the workspace is free from after this schedule has taken its part."""
    places = dict(given)
    for kernel, blocking in blockings.items():
        places |= _in_scratch(schedule, kernel, blocking, value)
    in_workspace = {t: span for t, span in schedule.lifetimes.items() if t in given or t not in places}
    offsets, total = pack((tensor, value(tensor.nbytes), *span) for tensor, span in in_workspace.items())
    places |= {tensor: Place(free.slot, free.offset + offset) for tensor, offset in offsets.items()}
    for tensor in schedule.homes:
        places[tensor] = places[schedule.home_of(tensor)]
    return places, Place(free.slot, free.offset + total)


def _in_scratch(
    schedule: Schedule, kernel: Kernel, blocking: Blocking, value: Callable[[Size], int]
) -> dict[Tensor, Place]:
    """Room for one block of each of a kernel's local tensors, if they fit."""
    spans: dict[Tensor, tuple[int, int]] = {}
    for position, stage in enumerate(kernel.stages if len(kernel.stages) > 1 else ()):
        for tensor, _ in stage.accesses:
            if tensor in schedule.local:
                spans[tensor] = (spans.get(tensor, (position,))[0], position)
    row_bytes = {tensor: value(tensor.nbytes) // max(blocking.rows, 1) for tensor in spans}
    offsets, total = pack((tensor, row_bytes[tensor] * blocking.block, *span) for tensor, span in spans.items())
    if matmul.SCRATCH_BYTES + total > SCRATCH_BYTES:
        return {}
    return {t: Place(SCRATCH_SLOT, matmul.SCRATCH_BYTES + offset, row_bytes[t]) for t, offset in offsets.items()}
