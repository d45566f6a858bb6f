"""A compiled program on the GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from treadle.backends.gpu.assembler import Assembler
from treadle.backends.gpu.commands import Run
from treadle.backends.scheduled import ScheduledExecutable
from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.costs import within
from treadle.compiler.stages.regions import Host
from treadle.ir.dtypes import int64, uint8
from treadle.runtime.backend import Options

if TYPE_CHECKING:
    from treadle.backends.gpu.backend import GpuBackend


class GpuExecutable(ScheduledExecutable):
    """Its steps, as a job counts them, are the kernels of its schedule."""

    def __init__(self, schedule: Schedule, options: Options, backend: GpuBackend, is_trial: bool) -> None:
        super().__init__(schedule, options)
        self.driver = driver = backend.driver
        self._code = code = Assembler(self.schedule, driver, self.value, options, is_trial)
        self.checks = [stage.nodes[0] for stage in code.faults]
        self.workspace_bytes = code.workspace_bytes
        if any(isinstance(stage, Host) for stage in within(schedule.stages)):  # which may name an empty temporary
            self.workspace_bytes = max(self.workspace_bytes, 1)
        self.first_writes = [first for first, _ in schedule.spans]
        # The wait for the checks comes as soon as the last is launched, so that all the rest is queued in one go.
        checking = [n + 1 for n, kernel in enumerate(schedule.kernels) if any(s.can_fail for s in kernel.stages)]
        self._verified_before = {*checking[-1:], *(self.first_writes[slot] for slot in self.donors)}
        if not is_trial:
            try:
                words = np.array([*code.words, 0], int64)
            except OverflowError:
                raise MemoryError("Cannot work on an array whose size does not fit in 64 bits.") from None
            self.functions, self.tables = backend.functions(code.texts), driver.reserve(words.nbytes)
            driver.upload(self.tables, words.view(uint8))

    def issue(self, run: Run) -> None:
        """Queue the work, waiting for the device only where a check, a condition or a host step must."""
        if self.checks:
            run.commands.clear(run.memories[-1], 16 * len(self.checks))
        for number, steps in enumerate(self._code.steps):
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
        source = [self.driver.prelude, *self._code.texts.values()] if code else []
        return "\n".join([*parts, super().explain(code), *source])
