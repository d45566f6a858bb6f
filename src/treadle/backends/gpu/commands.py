"""What the host does, in order, to run a schedule on a GPU."""

from __future__ import annotations

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from treadle.backends.gpu.blas import BlasCall
from treadle.backends.gpu.driver import Address, Commands
from treadle.compiler.stages.counts import typical
from treadle.compiler.steps.steps import Choose, Place, Repeat
from treadle.ir.dtypes import bool_, int64, uint8
from treadle.ir.graph.node import NDArray, Node, Type
from treadle.runtime.memory import Block

if TYPE_CHECKING:
    from treadle.backends.gpu.executable import GpuExecutable

#: The host gets no further ahead of the device than twice this many launches, so that a long loop can be stopped.
_PACE = 256


class Stopped(Exception):
    """A check has failed in an atomic run, or the run has been cancelled."""


class Run:
    """One call of an executable."""

    def __init__(self, executable: GpuExecutable, commands: Commands, blocks: Sequence[Block]) -> None:
        self.executable, self.commands, self.memories = executable, commands, [block.owner for block in blocks]
        self.faults: dict[Node, int] = {}
        self.is_cancelled, self.may_stop = False, True
        self.kernels_begun = 0
        #: When profiling: a meter, the time at which its kernel was queued, and the events around that.
        self.timings: list[tuple[array[int], int, Any, Any]] = []
        self._has_checked = False
        self._launches, self._milestone = 0, None

    def address(self, place: Place) -> Address:
        return self.memories[typical(place.slot)], typical(place.offset)

    def read(self, place: Place, type_: Type) -> NDArray:
        shape: Any = type_.shape
        value = np.empty(shape, type_.dtype)
        if value.size:
            self.commands.read(value.reshape(-1).view(uint8), self.address(place))
        return value

    def write(self, place: Place, value: NDArray) -> None:
        if value.size:
            self.commands.write(self.address(place), np.ascontiguousarray(value).reshape(-1).view(uint8))

    def do(self, steps: Sequence[Any]) -> None:
        """Run the steps, each of which is a command, or a branch or a loop around commands."""
        for step in steps:
            self.stop_if_cancelled()
            if isinstance(step, Repeat):
                self._repeat(step)
            elif isinstance(step, Choose):
                index = self.decision(step.selector, Type((), int64))
                self.do(step.branches[index if 0 <= index < len(step.branches) else -1])
            else:
                step.run(self)

    def _repeat(self, loop: Repeat) -> None:
        """Run a loop. If its trip count is known, the flag is read at most once."""
        if loop.trips is None:
            while self.decision(loop.flag, Type((), bool_)):
                self.stop_if_cancelled()  # even if it has nothing to do
                self.do(loop.steps)
        elif loop.is_sure_to_start or self.decision(loop.flag, Type((), bool_)):
            for _ in range(typical(loop.trips)):
                self.do(loop.steps)

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled and self.may_stop:
            raise Stopped

    def launched(self, checks: bool) -> None:
        self._has_checked |= checks
        self._launches += 1
        if self._launches % _PACE == 0:
            earlier, self._milestone = self._milestone, self.commands.mark()
            if earlier is not None:
                self.executable.driver.wait_for(earlier)

    def verify(self) -> None:
        """Wait for the checks that have been launched. Until then, nothing may be done that cannot be undone."""
        if self._has_checked:
            self._has_checked, checks = False, self.executable.checks
            cells = self.read(Place(len(self.memories) - 1), Type((len(checks), 2), int64))
            self.faults = {check: int(culprit) for check, (failed, culprit) in zip(checks, cells) if failed}
        if self.faults and self.executable.options.atomic:
            raise Stopped

    def decision(self, place: Place, type_: Type) -> int:
        self.verify()
        return int(self.read(place, type_))


class Command(Protocol):
    def run(self, run: Run) -> None: ...


@dataclass(eq=False)
class Launch:
    name: str
    groups: int
    first_word: int
    slots: Sequence[int]
    checks: bool

    def run(self, run: Run) -> None:
        executable, memories = run.executable, [run.memories[slot] for slot in self.slots]
        run.commands.launch(executable.functions[self.name], self.groups, executable.tables, self.first_word, memories)
        run.launched(self.checks)


@dataclass(eq=False)
class Multiply:
    gemm: BlasCall
    places: Sequence[Place]  # of the result, and of the first and second operands

    def run(self, run: Run) -> None:
        run.commands.multiply(self.gemm, *map(run.address, self.places))
        run.launched(False)


@dataclass(eq=False)
class OnHost:
    node: Node
    places: Sequence[Place]  # of its results, and then of its operands

    def run(self, run: Run) -> None:
        run.verify()
        written, read = run.executable.host_types(self.node)
        operands = list(map(run.read, self.places[len(written) :], read))
        for place, value in zip(self.places, run.executable.host_results(self.node, operands)):
            run.write(place, value)


@dataclass(eq=False)
class Timed:
    meter: array[int]
    steps: Sequence[Command]

    def run(self, run: Run) -> None:
        start, before = time.perf_counter_ns(), run.commands.mark()
        run.do(self.steps)
        run.timings.append((self.meter, start, before, run.commands.mark()))
