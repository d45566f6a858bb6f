"""A compiled program on the CPU."""

from __future__ import annotations

import time
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from treadle.backends.cpu import records
from treadle.backends.cpu.assembler import Assembler, Trial
from treadle.compiler.explain import explain
from treadle.compiler.kernels import SMALL_CYCLES
from treadle.compiler.schedule import SMALL_BYTES, Schedule
from treadle.compiler.stages import Nest
from treadle.ir.instances import node_with_sizes
from treadle.ir.node import Bundle, Node
from treadle.ir.sizes import Size, Terms, resolve
from treadle.rewrites.interpreter import run_node
from treadle.runtime.backend import Executable, Options
from treadle.runtime.buffer import as_numpy
from treadle.runtime.memory import Block, allocator

if TYPE_CHECKING:
    from treadle.backends.cpu.backend import CpuBackend

#: About 50 ms.
_SHORT_CYCLES = 150_000_000


class CpuExecutable(Executable):
    def __init__(self, schedule: Schedule, options: Options, backend: CpuBackend, is_trial: bool = False) -> None:
        """A trial has no code. It is only for learning what memory the schedule would take."""
        schedule = replace(schedule, donors=dict(schedule.donors))
        self.graph, self.options, self.results = schedule.graph, options, schedule.results
        self._values: dict[Terms, int] = {}
        self.output_bytes = [self._value(tensor.nbytes) for tensor in schedule.outputs]
        last_phase = self._last_phase(schedule)
        schedule.protect_refs(before=last_phase)
        # An interrupt can make results pending again only while their inputs are whole. That is worth a
        # buffer to lazy work, which may be all that stands for a model's state, and wherever one is small.
        self.donors = {
            slot: donor
            for slot, donor in schedule.donors.items()
            if schedule.spans[slot][0] >= last_phase or (options.atomic and self.output_bytes[slot] > SMALL_BYTES)
        }

        self._backend, self._schedule = backend, schedule
        self._code = code = (Trial if is_trial else Assembler)(schedule, last_phase, backend, self._value, options)
        if not is_trial:
            allocator.require(code.workspace_bytes + max(self.output_bytes, default=0))
        self.workspace_bytes, self.is_parallel = code.workspace_bytes, code.is_parallel
        if code.hosted:  # which may name an empty temporary
            self.workspace_bytes = max(self.workspace_bytes, 1)
        self.first_writes = [code.starts[first] for first, _ in schedule.spans]
        self.commit = code.starts[last_phase]
        cycles = sum(self._value(kernel.cycles) for kernel in schedule.kernels)
        self.is_short = cycles < _SHORT_CYCLES
        self.is_instant = cycles <= SMALL_CYCLES and not (code.checks or code.hosted)

        #: A job's record, lacking the addresses of its blocks and its dependencies.
        record = self.blank_record = array("q", [0] * (code.faults_at + 2 * len(code.checks)))
        record[records.Job.IS_SHORT] = self.is_short
        record[records.Job.DEPENDENCIES_AT] = len(record)
        record[records.Job.PROGRAM] = code.program

    def _value(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size.terms not in self._values:
            self._values[size.terms] = resolve(size, self.options.sizes)
        return self._values[size.terms]

    def explain(self, code: str | None) -> str:
        sizes = ", ".join(f"{name} = {size}" for name, size in self.options.sizes.items())
        parts = [f"at {sizes}"] * bool(sizes) + [
            explain(self._schedule, self._value, self.workspace_bytes, self.peak_memory)
        ]
        for number, function in enumerate(self._code.libraries if code else ()):
            parts += [
                f"\n; function {number}",
                self._backend.linker.shown(self._backend.text_of(function), code != "llvm"),
            ]
        return "\n".join(parts)

    def _last_phase(self, schedule: Schedule) -> int:
        """The kernel from which there is little left to do but overwrite inputs, so that an interrupt waits."""
        overwriting, remaining = {schedule.spans[slot][0] for slot in schedule.donors}, 0
        for number, kernel in reversed(list(enumerate(schedule.kernels))):
            if number not in overwriting or not all(isinstance(stage, Nest) for stage in kernel.stages):
                remaining += self._value(kernel.cycles)
            if remaining >= _SHORT_CYCLES:
                return number + 1
        return 0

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
        start, node = time.monotonic_ns(), node_with_sizes(node, self.options.sizes) if self.options.sizes else node
        written = node.types if isinstance(node, Bundle) else [node.type]
        arrays = [
            as_numpy(blocks[place.slot], tuple(map(self._value, shape)), dtype, place.offset)
            for (shape, dtype), place in zip((*written, *(x.type for x in node.inputs)), places)
        ]
        for output, value in zip(arrays, run_node(node, arrays[len(written) :])):
            output[...] = value
        if self.options.profiler:
            self.options.profiler.note(self._code.meters[step], start)
        return True
