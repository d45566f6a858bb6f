"""A compiled program on the CPU."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from treadle.backends.cpu.assembler import Assembler
from treadle.backends.cpu.code import ENTRY, Code
from treadle.backends.cpu.libraries import Libraries
from treadle.backends.cpu.llvm.linker import Library
from treadle.backends.cpu.planner import CpuPlanner
from treadle.backends.cpu.runtime import records
from treadle.backends.cpu.runtime.table import Image, Table
from treadle.backends.scheduled import SHORT_CYCLES, ScheduledExecutable
from treadle.compiler.machine import Machine
from treadle.compiler.schedule.costs import summarize
from treadle.compiler.stages.counts import SizeProgram, largest
from treadle.compiler.stages.kernel import Schedule
from treadle.ir.graph.node import Node
from treadle.runtime.backend import Executable, Options
from treadle.runtime.buffer import as_numpy
from treadle.runtime.memory import Block, allocator

# Plain ints, since these are on the path of every call with new sizes.
_IS_SHORT, _PROGRAM = int(records.Job.IS_SHORT), int(records.Job.PROGRAM)
#: A program that takes no longer than this many dispatches to a thread is run at once, with the GIL held.
_INSTANT_DISPATCHES = 48


class Native(NamedTuple):
    """What an executable needs of the native runtime."""

    fill: Callable[[int, int], int]
    run_instantly: Callable[[array[int], list[int], bool], bool]


class CpuExecutable(ScheduledExecutable):
    """An executable whose steps are planned once, for all sizes. Other sizes need only another copy of its table."""

    #: A job's record, lacking the addresses of its blocks and its dependencies.
    blank_record: array[int]
    is_parallel: bool

    def __init__(
        self, schedule: Schedule, options: Options, machine: Machine, libraries: Libraries, native: Native
    ) -> None:
        super().__init__(schedule, options)
        self._machine, self._libraries, self._native = machine, libraries, native
        #: Held, since the backend may drop or link anew what our table points into.
        self._linked: dict[Code, Library] = {}
        self._meters: dict[int, array[int]] = {}

        size_program = SizeProgram(options.sizes)
        planner = CpuPlanner(machine, size_program.measure, specialize=options.specialize)
        self.steps = self.planned(planner)
        self._kernels, self._checks = list(planner.kernels), list(planner.checks)
        self._faults_at = records.Job.SLOTS + len(schedule.inputs) + len(schedule.outputs) + 1

        table = Table(size_program)
        assembler = Assembler(table, self._link, self._meter, self._faults_at)
        program, starts = assembler.program(self.steps, self.last_phase)
        self.first_writes = [starts[first] for first, _ in schedule.spans]
        self.commit, self._hosted = starts[self.last_phase], assembler.hosted
        cycles = sum(size_program.measure(stage.cycles) for stage in schedule.stages)
        summary = [program, cycles, largest([0, *assembler.parallel]), planner.workspace_bytes]
        start = table.record([*summary, *(size_program.measure(tensor.nbytes) for tensor in schedule.outputs)])
        self._summary, self._image = slice(start, len(table.words)), Image(table)

        self.blank_record = array("q", [0] * (self._faults_at + 2 * len(self._checks)))
        self.blank_record[records.Job.DEPENDENCIES_AT] = len(self.blank_record)
        self._fill(options.sizes)
        if not options.sizes:
            self._require_memory()

    def _link(self, code: Code) -> int:
        if code not in self._linked:
            self._linked[code] = self._libraries.get(code)
        return self._linked[code].address(ENTRY)

    def _meter(self, kernel: int) -> int:
        """The address of a kernel's counters, or 0."""
        if self.options.profiler is None:
            return 0
        if kernel not in self._meters:
            self._meters[kernel] = self.options.profiler.meter(summarize(self._kernels[kernel], self.value))
        return self._meters[kernel].buffer_info()[0]

    def _fill(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        words = self._words = self._image.filled(map(sizes.__getitem__, self.options.sizes), self._native.fill)
        program, cycles, is_parallel, self.workspace_bytes, *self.output_bytes = words[self._summary]
        self.is_parallel, self.is_short = bool(is_parallel), cycles < SHORT_CYCLES
        self.is_instant = cycles <= _INSTANT_DISPATCHES * self._machine.dispatch_cycles and not self._hosted
        record = self.blank_record = self.blank_record[:]
        record[_IS_SHORT], record[_PROGRAM] = self.is_short, program

    def _require_memory(self) -> None:
        allocator.require(self.workspace_bytes + max(self.output_bytes, default=0))

    def at(self, sizes: Mapping[str, int]) -> Executable | None:
        if self.options.profiler:  # whose counters hold the FLOPs at one set of sizes
            return None
        twin = object.__new__(CpuExecutable)
        twin.__dict__ = self.__dict__.copy()
        twin._fill(sizes)
        twin._choose_donors()
        twin._require_memory()
        return twin

    def explain(self, code: str | None) -> str:
        parts = [super().explain(code)]
        for number, function in enumerate(self._linked if code else ()):
            parts += [f"\n; function {number}", self._libraries.shown(function, as_assembly=code == "assembly")]
        return "\n".join(parts)

    def run_instantly(self, addresses: list[int]) -> bool:
        return self._native.run_instantly(self.blank_record, addresses, self.is_parallel)

    def faults(self, record: Sequence[int]) -> dict[Node, int]:
        """The checks that failed in a job, and their culprits."""
        cells = range(self._faults_at, len(self.blank_record), 2)
        return {check: record[cell + 1] for check, cell in zip(self._checks, cells) if record[cell]}

    def run_on_host(self, number: int, blocks: Sequence[Block]) -> bool:
        """Run step `number` if it is a host step. Returns whether it was."""
        if (step := self._hosted.get(number)) is None:
            return False
        node, start = self._kernels[step.kernel].stages[0].nodes[0], time.monotonic_ns()
        written, read = self.host_types(node)
        places = [[self._image.value(self._words, x) for x in place[:2]] for place in step.operands]
        arrays = [as_numpy(blocks[slot], *type_, offset) for type_, (slot, offset) in zip(written + read, places)]
        for output, value in zip(arrays, self.host_results(node, arrays[len(written) :])):
            output[...] = value
        if self.options.profiler and self._meter(step.kernel):
            self.options.profiler.note(self._meters[step.kernel], start)
        return True
