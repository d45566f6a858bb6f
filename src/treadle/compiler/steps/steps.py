"""The step IR: what a backend runs, with every address and size worked out.

It is plain data, with no nodes or stages, and every backend and the native exporter start from it. Where sizes are
dynamic, its numbers are positions in a size program.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from treadle.compiler.stages.counts import Number

if TYPE_CHECKING:
    from treadle.compiler.routines.routine import Blocking

#: Slots that are no buffer of the call: the running thread's scratch memory, two words for each check (a flag and the
#: culprit), and inside a fused loop the running task's own part of the workspace.
SCRATCH, FAULTS, PRIVATE = -1, -2, -3
FAULT_BYTES = 16
#: The slot of a fused loop's first `Local`. The others count down from it, and a backend may use those above.
LOCALS = -16


class Place(NamedTuple):
    """The address `slots[slot] + offset - drift * first row of the block`."""

    slot: Number
    offset: Number = 0
    drift: Number = 0

    def plus(self, nbytes: Number) -> Place:
        return Place(self.slot, self.offset + nbytes, self.drift)


class Call(NamedTuple):
    """One stage, as its backend described it. It has `scale` rows for each of its launch's."""

    code: Any
    sizes: tuple[Number, ...]
    #: The places of the stage's accesses, and then a fault for each of its checks.
    operands: tuple[Place, ...]
    scale: Number

    @property
    def faults(self) -> list[Place]:
        return [place for place in self.operands if place.slot == FAULTS]


class Launch(NamedTuple):
    """One run of a kernel. Each task takes a block of rows through every call."""

    blocking: Blocking
    calls: tuple[Call, ...]
    kernel: int  # its number, for a profile


class OnHost(NamedTuple):
    """Python computes the node of a kernel, whose results and then operands are at these places."""

    operands: tuple[Place, ...]
    kernel: int


class Choose(NamedTuple):
    """Run the branch that an int64 or a boolean picks. A selector that is out of range picks the last."""

    selector: Place
    branches: tuple[Steps, ...]
    is_boolean: bool = False


class Repeat(NamedTuple):
    """Run the steps while a boolean is true. `trips`, if known, is the count, given that the boolean starts true."""

    flag: Place
    steps: Steps
    trips: Number | None = None
    is_sure_to_start: bool = False


class ForEach(NamedTuple):
    """A parallel loop. Each task has its own `counter`, and may claim iterations from the shared `cursor`."""

    cursor: Place
    counter: Place
    trips: Number
    chunk: Number  # how many are worth taking at once
    steps: Steps


class Local(NamedTuple):
    """A tensor so small that a fused loop has it on its stack, and so in registers if its indices are constants."""

    nbytes: int
    #: Where it lies before the loop and after it, unless it is a temporary.
    origin: Place | None = None
    is_written: bool = False


class FusedLoop(NamedTuple):
    """A whole loop as one function, with all that is nested in it. Each launch there is a single block.

    The `PRIVATE` slot of task `n` begins at row `n` of `private`.
    """

    loop: Repeat | ForEach
    tasks: Number
    private: Place
    kernel: int
    locals: tuple[Local, ...] = ()


class Pass(NamedTuple):
    """A stage in a sweep. Its `steps` are `stride` positions apart, and each is `scale` of its rows."""

    first: int
    stride: int
    steps: int
    scale: int
    lag: int


class Wavefront(NamedTuple):
    """Several kernels as one sweep over `extent` positions, `height` at a time. See `time_tiling.py`."""

    calls: tuple[Call, ...]
    passes: tuple[Pass, ...]
    extent: int
    height: int
    tasks: int
    kernel: int


Step: TypeAlias = Launch | OnHost | Choose | Repeat | ForEach | FusedLoop | Wavefront
Steps: TypeAlias = tuple[Step, ...]


def walk(steps: Steps) -> Iterator[Step]:
    """The steps, and those nested in them."""
    for step in steps:
        yield step
        match step:
            case Choose():
                yield from walk(sum(step.branches, ()))
            case Repeat() | ForEach():
                yield from walk(step.steps)
            case FusedLoop():
                yield from walk((step.loop,))
