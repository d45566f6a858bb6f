"""A compiled program on the CPU."""

from __future__ import annotations

import time
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.backends.cpu.assembler import Assembler, Trial
from treadle.backends.cpu.runtime import records
from treadle.backends.scheduled import ScheduledExecutable
from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.grouping import SMALL_CYCLES
from treadle.ir.graph.node import Node
from treadle.runtime.backend import Options
from treadle.runtime.buffer import as_numpy
from treadle.runtime.memory import Block, allocator

if TYPE_CHECKING:
    from treadle.backends.cpu.backend import CpuBackend


class CpuExecutable(ScheduledExecutable):
    def __init__(self, schedule: Schedule, options: Options, backend: CpuBackend, is_trial: bool) -> None:
        super().__init__(schedule, options)
        self._backend = backend
        assembler = Trial if is_trial else Assembler
        self._code = code = assembler(self.schedule, self.last_phase, backend, self.value, options)
        if not is_trial:
            allocator.require(code.workspace_bytes + max(self.output_bytes, default=0))
        self.workspace_bytes, self.is_parallel = code.workspace_bytes, code.is_parallel
        if code.hosted:  # which may name an empty temporary
            self.workspace_bytes = max(self.workspace_bytes, 1)
        self.first_writes = [code.starts[first] for first, _ in schedule.spans]
        self.commit = code.starts[self.last_phase]
        self.is_instant = self.cycles <= SMALL_CYCLES and not (code.checks or code.hosted)

        #: A job's record, lacking the addresses of its blocks and its dependencies.
        record = self.blank_record = array("q", [0] * (code.faults_at + 2 * len(code.checks)))
        record[records.Job.IS_SHORT] = self.is_short
        record[records.Job.DEPENDENCIES_AT] = len(record)
        record[records.Job.PROGRAM] = code.program

    def explain(self, code: str | None) -> str:
        parts = [super().explain(code)]
        for number, function in enumerate(self._code.libraries if code else ()):
            text = self._backend.linker.shown(self._backend.text_of(function), code == "assembly")
            parts += [f"\n; function {number}", text]
        return "\n".join(parts)

    def run_instantly(self, addresses: list[int]) -> None:
        self._backend.runtime.run_instantly(self.blank_record, addresses)

    def faults(self, record: Sequence[int]) -> dict[Node, int]:
        """The checks that failed in a job, and their culprits."""
        cells = range(self._code.faults_at, len(self.blank_record), 2)
        return {check: record[cell + 1] for check, cell in zip(self._code.checks, cells) if record[cell]}

    def run_on_host(self, step: int, blocks: Sequence[Block]) -> bool:
        """Do a step, if it is one for Python."""
        if step not in self._code.hosted:
            return False
        node, places = self._code.hosted[step]
        start, (written, read) = time.monotonic_ns(), self.host_types(node)
        arrays = [as_numpy(blocks[place.slot], *type_, place.offset) for type_, place in zip(written + read, places)]
        for output, value in zip(arrays, self.host_results(node, arrays[len(written) :])):
            output[...] = value
        if self.options.profiler:
            self.options.profiler.note(self._code.meters[step], start)
        return True
