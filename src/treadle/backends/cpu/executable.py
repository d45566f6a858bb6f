"""A compiled program on the CPU."""

from __future__ import annotations

import struct
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from treadle.backends.compiled import SHORT_CYCLES, CompiledExecutable
from treadle.backends.cpu.assembly import Assembly
from treadle.backends.cpu.llvm.linker import Library, Linker
from treadle.backends.cpu.runtime import records
from treadle.ir.graph.node import Node
from treadle.runtime.backend import Executable, Options
from treadle.runtime.buffer import as_numpy
from treadle.runtime.memory import Block, allocator

if TYPE_CHECKING:
    from treadle.backends.cpu.compiler import Plan

# Plain ints, since these are on the path of every call with new sizes.
_IS_SHORT, _PROGRAM, _SLOTS_OFFSET = int(records.Job.IS_SHORT), int(records.Job.PROGRAM), 8 * records.Job.SLOTS
#: A program that takes no longer than this many dispatches to a thread is run at once, with the GIL held.
_INSTANT_DISPATCHES = 48
_TOO_LARGE = "Cannot work on an array whose size does not fit in 64 bits."


@lru_cache(256)
def _packer(words: int) -> Callable[..., None]:
    return struct.Struct(f"{words}q").pack_into


class Native(NamedTuple):
    """What an executable needs of its backend."""

    fill: Callable[[int, int], int]
    #: The function that runs a job on the calling thread, its other two arguments, and what starts the pool.
    instant: tuple[Callable[[int, int, int], int], int, int, Callable[[], None]]
    linker: Linker
    dispatch_cycles: int


class CpuExecutable(CompiledExecutable):
    """An assembly, linked. Other sizes need only another copy of its table."""

    #: A job's record, lacking the addresses of its blocks and its dependencies.
    blank_record: array[int]
    is_parallel: bool
    #: Makes the plan again, for people to read. It is not kept, since it is far larger than the program.
    plan: Callable[[], Plan]
    #: The counters of each kernel, if it is profiled.
    meters: Mapping[int, array[int]] = {}

    def __init__(self, assembly: Assembly, options: Options, libraries: Mapping[str, Library], native: Native) -> None:
        self.options, self._native, self.commit = options, native, assembly.commit
        self.input_count, self.results, self.offers = assembly.input_count, [*assembly.results], assembly.offers
        self.first_writes, self.checks, self.causes = [*assembly.first_writes], assembly.checks, assembly.causes
        hosted = zip(assembly.host_steps, assembly.host_nodes)
        self._hosted = {step: (node, kernel, at) for (step, kernel, at), node in hosted}
        #: Held, since the linker may drop what our table points into.
        self._libraries = [libraries[name] for name in assembly.functions]

        image, addresses = assembly.image, [library.address(records.ENTRY) for library in self._libraries]
        try:
            self._blank, self._instructions = array("q", image.words), array("q", image.instructions)
        except OverflowError:
            raise MemoryError(_TOO_LARGE) from None
        for at in image.callees:
            self._blank[at] = addresses[self._blank[at]]
        self._names_at, self._summary = image.names_at, slice(*assembly.summary)

        self._faults_at = records.faults_at(self.input_count + len(self.first_writes))
        self.blank_record = array("q", [0] * (self._faults_at + 2 * len(self.checks)))
        self.blank_record[records.Job.DEPENDENCIES_AT] = len(self.blank_record)
        self._fill(options.sizes)
        if not options.sizes:
            self._require_memory()

    def _fill(self, sizes: Mapping[str, int]) -> None:
        words = self._words = self._blank[:]
        for position, name in enumerate(self.options.sizes, self._names_at):
            words[position] = sizes[name]
        if self._native.fill(words.buffer_info()[0], self._instructions.buffer_info()[0]):
            raise MemoryError(_TOO_LARGE)
        program, cycles, is_parallel, self.workspace_bytes, *self.output_bytes = words[self._summary]
        self.sizes, self.is_parallel, self.is_short = sizes, bool(is_parallel), cycles < SHORT_CYCLES
        self.is_instant = cycles <= _INSTANT_DISPATCHES * self._native.dispatch_cycles and not self._hosted
        record = self.blank_record = self.blank_record[:]
        record[_IS_SHORT], record[_PROGRAM] = self.is_short, program
        self._pack_slots = _packer(self._faults_at - records.Job.SLOTS - (not self.workspace_bytes))
        self.choose_donors()

    def _require_memory(self) -> None:
        allocator.require(self.workspace_bytes + max(self.output_bytes, default=0))

    def at(self, sizes: Mapping[str, int]) -> Executable | None:
        if self.options.profiler:  # whose counters hold the FLOPs at one set of sizes
            return None
        twin = object.__new__(CpuExecutable)
        twin.__dict__ = self.__dict__.copy()
        twin._fill(sizes)
        twin._require_memory()
        return twin

    def explain(self, code: str | None) -> str:
        return self.plan().report(self, code, self._native.linker)

    def run_instantly(self, addresses: list[int]) -> bool:
        run, shared, scratch, start_helpers = self._native.instant
        if self.is_parallel:
            start_helpers()
        record = self.blank_record[:]
        self._pack_slots(record, _SLOTS_OFFSET, *addresses)
        return not run(shared, record.buffer_info()[0], scratch)

    def faults(self, record: Sequence[int]) -> dict[Node, int]:
        """The checks that failed in a job, and their culprits."""
        cells = range(self._faults_at, len(self.blank_record), 2)
        return {check: record[cell + 1] for check, cell in zip(self.checks, cells) if record[cell]}

    def run_on_host(self, number: int, blocks: Sequence[Block]) -> bool:
        """Run step `number` if it is a host step. Returns whether it was."""
        if number not in self._hosted:
            return False
        (node, kernel, at), start = self._hosted[number], time.perf_counter_ns()
        written, read = self.host_types(node)
        places = (self._words[at + 2 * n : at + 2 * n + 2] for n in range(len(written) + len(read)))
        arrays = [as_numpy(blocks[slot], *type_, offset) for type_, (slot, offset) in zip(written + read, places)]
        for output, value in zip(arrays, self.host_results(node, arrays[len(written) :])):
            output[...] = value
        if self.options.profiler:
            self.options.profiler.note(self.meters[kernel], start)
        return True
