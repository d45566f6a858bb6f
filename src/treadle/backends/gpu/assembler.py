"""Launches and fused loops as kernels in C, and as commands for the host. Branches and loops stay as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.backends.gpu import commands
from treadle.backends.gpu.blas import BlasCall
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.kernels import KernelWriter, LoopWriter
from treadle.backends.gpu.nests import nest_work
from treadle.backends.gpu.planner import MACHINE, in_blocks
from treadle.backends.gpu.routines import ROUTINES
from treadle.backends.gpu.source import Source
from treadle.backends.gpu.work import Work
from treadle.compiler.routines.routine import Routine
from treadle.compiler.schedule.costs import Value, summarize
from treadle.compiler.stages.kernel import Kernel
from treadle.compiler.steps.steps import SCRATCH, Call, Choose, FusedLoop, Launch, OnHost, Repeat, Steps
from treadle.runtime.backend import Options

#: The most steps of a loop in one launch.
_STEPS_AT_ONCE = 4096


class Assembler:
    def __init__(
        self, kernels: Sequence[Kernel], workspace: int, driver: Driver, value: Value, options: Options
    ) -> None:
        """The `workspace` is the slot that begins with the checks' faults."""
        self.kernels, self.workspace, self.driver, self.value, self.options = kernels, workspace, driver, value, options
        #: The text of each kernel, by its name.
        self.texts: dict[str, str] = {}
        self.words: list[int] = []

    def assembled(self, steps: Steps) -> tuple[Any, ...]:
        return tuple(command for step in steps for command in self._step(step))

    def _step(self, step: Any) -> Sequence[Any]:
        match step:
            case Choose():
                return [step._replace(branches=tuple(map(self.assembled, step.branches)))]
            case Repeat():
                return [step._replace(steps=self.assembled(step.steps))]
            case OnHost():
                return self._timed(step, [commands.OnHost(self.kernels[step.kernel].stages[0].nodes[0], step.operands)])
            case FusedLoop(loop=Repeat(flag, _, trips)):
                times = None if trips is None else -(-trips // _STEPS_AT_ONCE)
                return [Repeat(flag, self._timed(step, [self._resident(step)]), times, is_sure_to_start=True)]
            case FusedLoop():
                return self._timed(step, [self._resident(step)])
        return self._timed(step, self._launches(step))

    def _timed(self, step: Launch | OnHost | FusedLoop, untimed: Sequence[commands.Command]) -> Any:
        if self.options.profiler is None or not untimed:
            return untimed
        return [commands.Timed(self.options.profiler.meter(summarize(self.kernels[step.kernel], self.value)), untimed)]

    def _launches(self, launch: Launch) -> list[commands.Command]:
        first, value = launch.calls[0], self.value
        if isinstance(first.code, Routine):
            return [
                commands.Multiply(work, [first.operands[n] for n in (0, 2, 1)])
                if isinstance(work, BlasCall)
                else self._by_rows([(first, work)], *in_blocks(value(work.items), work.share)[:2])
                for work in ROUTINES[type(first.code)].launches(first.code, value, self.driver)
            ]
        is_alone = len(self.kernels[launch.kernel].stages) == 1
        works = [(call, nest_work(call.code, value, self.driver.threads, is_alone)) for call in launch.calls]
        return [self._by_rows(works, *launch.blocking[:2])] if launch.blocking.rows else []

    def _by_rows(self, works: Sequence[tuple[Call, Work]], rows: Any, block: Any) -> commands.Launch:
        source = Source(self.value, self.options.specialize)
        places: list[Any] = [place for call, _ in works for place in call.operands if place.slot == SCRATCH]
        if needed := max((place.offset + place.drift * block for place in places), default=0):
            most = MACHINE.scratch_bytes  # in few sizes, since that is part of the code
            source.shared("rows", most // 4 if 4 * needed <= most else most)
        KernelWriter(source, self.workspace).by_rows(works, rows, block)
        return self._launch(source, -(-rows // block), any(call.code.can_fail for call, _ in works))

    def _resident(self, fused: Any) -> commands.Launch:
        source = Source(self.value, True)
        start, spacing = source.word(fused.private.offset), source.word(-fused.private.drift)
        source.do(f"GLOBAL char* const own = {source.slot(self.workspace)} + {start} + GROUP_NUMBER * {spacing};")
        writer = LoopWriter(source, self.workspace, fused.loop)
        writer.write(_STEPS_AT_ONCE)
        return self._launch(source, fused.tasks, bool(writer.faults))

    def _launch(self, source: Source, groups: int, checks: bool) -> commands.Launch:
        name, self.texts[name] = source.finished()
        self.words += source.words
        return commands.Launch(name, groups, len(self.words) - len(source.words), source.slots, checks)
