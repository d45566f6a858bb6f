"""A compiled program on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from treadle.backends.compiled import SHORT_CYCLES
from treadle.backends.gpu.assembler import Assembler
from treadle.backends.gpu.commands import Run
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.planner import GpuPlanner
from treadle.backends.scheduled import ScheduledExecutable, explained
from treadle.compiler.stages.counts import typical
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.stages.regions import Host, within
from treadle.compiler.steps.steps import FAULT_BYTES
from treadle.ir.dtypes import int64, uint8
from treadle.runtime.backend import Options

#: Gives the functions for kernels' names and texts.
Build = Callable[[Mapping[str, str]], dict[str, Any]]


class GpuExecutable(ScheduledExecutable):
    """A program on the GPU. Its steps, as a job counts them, are the kernels of its schedule."""

    def __init__(self, schedule: Schedule, options: Options, driver: Driver, build: Build) -> None:
        super().__init__(schedule, options)
        self.driver, planner = driver, GpuPlanner(driver, self.value)
        steps, workspace = self.planned(planner), len(schedule.inputs) + len(schedule.outputs)
        assembler = Assembler(list(planner.kernels), workspace, driver, self.value, options)
        self._commands, self._texts = list(map(assembler.assembled, steps)), assembler.texts
        self.trace_failures(schedule.graph, list(planner.checks))
        self.workspace_bytes = typical(planner.workspace_bytes)
        self.is_short = sum(self.value(stage.cycles) for stage in schedule.stages) < SHORT_CYCLES
        self.first_writes = [first for first, _ in schedule.spans]
        # The wait for the checks comes as soon as the last is launched, so that all the rest is queued in one go.
        checking = [n + 1 for n, kernel in enumerate(schedule.kernels) if kernel.can_fail]
        self._verified_before = {*checking[-1:], *(self.first_writes[slot] for slot in self.donors)}
        try:
            words = np.array([*assembler.words, 0], int64)
        except OverflowError:
            raise MemoryError("Cannot work on an array whose size does not fit in 64 bits.") from None
        self.functions, self.tables = build(self._texts), driver.reserve(words.nbytes)
        driver.upload(self.tables, words.view(uint8))

    def issue(self, run: Run) -> None:
        """Queue the work, waiting for the device only where a check, a condition or a host step must."""
        if self.checks:
            run.commands.clear(run.memories[-1], FAULT_BYTES * len(self.checks))
        for number, steps in enumerate(self._commands):
            if number in self._verified_before and self.options.atomic:
                run.verify()
            run.may_stop = number < self.last_phase
            run.stop_if_cancelled()
            run.kernels_begun = number + 1
            run.do(steps)
        run.verify()

    def explain(self, code: str | None) -> str:
        hosted = dict.fromkeys(s.nodes[0].op_name for s in within(self.schedule.stages) if isinstance(s, Host))
        parts = [f"on {self.driver.description}", f"falls back to the host: {', '.join(hosted) or 'nothing'}"]
        source = [self.driver.prelude, *self._texts.values()] if code else []
        return "\n".join([*parts, explained(self.schedule, self), *source])
