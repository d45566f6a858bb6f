"""Steps as the records that the native runtime walks, in which control flow is jumps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.backends.cpu.code import Code
from treadle.backends.cpu.loops.loop_function import describe_loop
from treadle.backends.cpu.loops.wavefront import launches_of
from treadle.backends.cpu.runtime import records
from treadle.backends.cpu.runtime.records import JOB_SLOT, MAX_OPERANDS, Kind
from treadle.backends.cpu.runtime.table import Link, Table
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Number, less
from treadle.compiler.steps.steps import (
    FAULTS,
    Call,
    Choose,
    FusedLoop,
    Launch,
    OnHost,
    Place,
    Repeat,
    Step,
    Steps,
    Wavefront,
)

#: The job's flag that asks it to stop.
_CANCELLED = Place(JOB_SLOT, 8 * records.Job.IS_CANCELLED)


class Assembler:
    def __init__(self, table: Table, link: Callable[[Code], int], meter: Callable[[int], int], faults_at: int) -> None:
        """`link` gives the `Callee` for some code, and `meter` the address of a kernel's counters, or 0.

        `faults_at` is the word of the job's record at which the checks report.
        """
        self.table, self.link, self.meter, self.faults_at = table, link, meter, faults_at
        self.records: list[Link] = []
        #: The steps that Python must do, by their numbers.
        self.hosted: dict[int, OnHost] = {}
        #: For each launch, whether it is shared among threads.
        self.parallel: list[Number] = []
        self._may_cancel = False

    def program(self, kernels: Sequence[Steps], commit: int) -> tuple[Link, list[int]]:
        """The program's record, and each kernel's first step, then the end. Cancellation works until `commit`."""
        starts = [0]
        for number, steps in enumerate(kernels):
            self._may_cancel = number < commit
            self._steps(steps)
            starts.append(len(self.records))
        return self.table.record([len(self.records), starts[commit], *self.records]), starts

    def _steps(self, steps: Steps) -> None:
        for step in steps:
            self._step(step)

    def _step(self, step: Step) -> None:
        match step:
            case Launch():
                self._launch(step)
            case FusedLoop():
                call = describe_loop(step, _CANCELLED if self._may_cancel else None, self.link)
                self._launch(Launch(Blocking(step.tasks, 1, less(1, step.tasks)), (call,), step.kernel))
            case Wavefront():
                self._steps(tuple(launches_of(step, self.link)))
            case OnHost():
                self.hosted[len(self.records)] = step
                self.records.append(self.table.record([Kind.HOST]))
            case Repeat():
                top, leave = len(self.records), self._jump_unless(step.flag, True, is_byte=True)
                self._steps(step.steps)
                self._aim(self._jump(), top)
                self._aim(leave, len(self.records))
            case Choose():
                exits = []
                for number, branch in enumerate(step.branches[:-1]):
                    skip = self._jump_unless(step.selector, number, is_byte=step.is_boolean)
                    self._steps(branch)
                    exits.append(self._jump())
                    self._aim(skip, len(self.records))
                self._steps(step.branches[-1])
                for jump in exits:
                    self._aim(jump, len(self.records))

    def _launch(self, launch: Launch) -> None:
        rows, block, is_parallel, _ = launch.blocking
        calls = list(map(self._call, launch.calls))
        self.parallel.append(is_parallel)
        fields = [Kind.LAUNCH, rows, block, is_parallel, self.meter(launch.kernel), len(calls)]
        self.records.append(self.table.record([*fields, *calls]))

    def _call(self, call: Call) -> Link:
        assert len(call.operands) <= MAX_OPERANDS
        places = (Place(JOB_SLOT, 8 * self.faults_at + x.offset) if x.slot == FAULTS else x for x in call.operands)
        fields = [self.link(call.code), call.scale, self.table.record(call.sizes), len(call.operands)]
        return self.table.record([*fields, *(word for place in places for word in place)])

    def _jump_unless(self, place: Place, value: int, *, is_byte: bool) -> Link:
        """A jump, taken unless the word or byte at `place` has this value. The caller patches in its target."""
        self.records.append(self.table.record([Kind.JUMP, 0, place.slot, place.offset, is_byte, value]))
        return self.records[-1]

    def _jump(self) -> Link:
        return self._jump_unless(Place(JOB_SLOT), 256, is_byte=True)  # no byte is 256, so it is always taken

    def _aim(self, jump: Link, target: int) -> None:
        self.table.words[jump + records.Jump.TARGET] = target
