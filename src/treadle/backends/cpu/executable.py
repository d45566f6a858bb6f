"""A schedule as the tables that the native runtime walks."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from treadle.backends.cpu import matmul, records
from treadle.backends.cpu.blocking import Blocking, choose_blocking
from treadle.backends.cpu.linker import Library
from treadle.backends.cpu.nest_code import describe
from treadle.compiler.buffers import pack
from treadle.compiler.kernels import SMALL_CYCLES, Kernel
from treadle.compiler.schedule import Schedule
from treadle.compiler.stages import Access, Nest, Product, Stage, Tensor
from treadle.ir.node import Node
from treadle.ir.sizes import Size, resolve
from treadle.runtime.backend import Executable, Options
from treadle.runtime.memory import allocator

if TYPE_CHECKING:
    from treadle.backends.cpu.backend import CpuBackend

#: Each thread's own memory: first for packing matrices, and then for blocks of local tensors.
SCRATCH_BYTES = 4 << 20
#: About 50 ms.
_SHORT_CYCLES = 150_000_000


class CpuExecutable(Executable):
    def __init__(self, schedule: Schedule, options: Options, backend: CpuBackend) -> None:
        self.schedule = schedule
        self.graph = schedule.graph
        self.options = options
        self.results = schedule.results
        self.spans = schedule.spans
        self.output_bytes = [self._value(tensor.nbytes) for tensor in schedule.outputs]
        cycles = sum(self._value(kernel.cycles) for kernel in schedule.kernels)
        self.is_short = cycles < _SHORT_CYCLES
        self.commit = self._last_phase()
        # An earlier step could be interrupted, which would leave a ref with neither of its values.
        exposed = {slot for slot in schedule.replaced_refs if self.spans[slot][0] < self.commit}
        self.donors = {slot: donor for slot, donor in schedule.donors.items() if slot not in exposed}
        self._backend = backend
        self._libraries: set[Library] = set()
        self._tables: list[array[int]] = []
        self._checks: list[Node] = []

        blockings = [self._blocking(kernel) for kernel in schedule.kernels]
        self.is_parallel = any(blocking.is_parallel for blocking in blockings)
        self._places = self._place_tensors(blockings)
        self._faults_at = records.Job.SLOTS + len(schedule.inputs) + len(schedule.outputs) + bool(self.workspace_bytes)
        launches = [self._launch(kernel, blocking) for kernel, blocking in zip(schedule.kernels, blockings)]

        #: A job's record, lacking the addresses of its blocks and its dependencies.
        record = self.blank_record = array("q", [0] * (self._faults_at + 2 * len(self._checks)))
        record[records.Job.IS_SHORT] = self.is_short
        record[records.Job.DEPENDENCIES_AT] = len(record)
        record[records.Job.PROGRAM] = self._table([len(launches), self.commit, *launches])
        self.is_instant = cycles <= SMALL_CYCLES and not self._checks

    def run_instantly(self, addresses: list[int]) -> None:
        self._backend.runtime.run_instantly(self.blank_record, addresses)

    def faults(self, record: Sequence[int]) -> dict[Node, int]:
        """The checks that failed in a job, and their culprits."""
        cells = range(self._faults_at, len(self.blank_record), 2)
        return {check: record[cell + 1] for check, cell in zip(self._checks, cells) if record[cell]}

    def _value(self, size: Size) -> int:
        return resolve(size, self.options.sizes)

    def _last_phase(self) -> int:
        """The step from which there is little left to do but overwrite inputs, so that an interrupt waits."""
        kernels, overwriting = self.schedule.kernels, {self.spans[slot][0] for slot in self.schedule.donors}
        remaining = 0
        for step, kernel in reversed(list(enumerate(kernels))):
            if step not in overwriting or any(isinstance(stage, Product) for stage in kernel.stages):
                remaining += self._value(kernel.cycles)
            if remaining >= _SHORT_CYCLES:
                return step + 1
        return 0

    def _table(self, words: Iterable[int]) -> int:
        try:
            self._tables.append(array("q", words))
        except OverflowError:
            raise MemoryError("Cannot work on an array whose size does not fit in 64 bits.") from None
        return self._tables[-1].buffer_info()[0]

    def _blocking(self, kernel: Kernel) -> Blocking:
        target = self._backend.target
        panel = matmul.panel_vectors(target) * target.lanes(kernel.stages[0].target.dtype)
        return choose_blocking(kernel, self._value, self._backend.spread, panel)

    def _place_tensors(self, blockings: Sequence[Blocking]) -> dict[Tensor, tuple[int, int, int]]:
        """The (slot, offset, drift) of each tensor."""
        schedule = self.schedule
        places = {tensor: (slot, 0, 0) for slot, tensor in enumerate((*schedule.inputs, *schedule.outputs))}
        workspace_slot = len(places)
        for kernel, blocking in zip(schedule.kernels, blockings):
            places |= self._place_locals(kernel, blocking)
        offsets, self.workspace_bytes = pack(
            (tensor, self._value(tensor.nbytes), *span)
            for tensor, span in schedule.lifetimes.items()
            if tensor not in places
        )
        needed = self.workspace_bytes + max(self.output_bytes, default=0)
        allocator.require(needed)
        places |= {tensor: (workspace_slot, offset, 0) for tensor, offset in offsets.items()}
        return places | {tensor: places[home] for tensor, home in schedule.homes.items()}

    def _place_locals(self, kernel: Kernel, blocking: Blocking) -> dict[Tensor, tuple[int, int, int]]:
        """Give a kernel's local tensors room for one block in the thread's scratch, if they fit there."""
        spans: dict[Tensor, tuple[int, int]] = {}
        for position, stage in enumerate(kernel.stages if len(kernel.stages) > 1 else ()):
            for tensor, _ in stage.accesses:
                if tensor in self.schedule.local:
                    spans[tensor] = (spans.get(tensor, (position,))[0], position)
        row_bytes = {tensor: self._value(tensor.nbytes) // max(blocking.rows, 1) for tensor in spans}
        offsets, total = pack((tensor, row_bytes[tensor] * blocking.block, *span) for tensor, span in spans.items())
        if matmul.SCRATCH_BYTES + total > SCRATCH_BYTES:
            return {}
        return {t: (records.SCRATCH_SLOT, matmul.SCRATCH_BYTES + offset, row_bytes[t]) for t, offset in offsets.items()}

    def _launch(self, kernel: Kernel, blocking: Blocking) -> int:
        stages = [self._stage(stage, self._value(kernel.rows), blocking) for stage in kernel.stages]
        return self._table([blocking.rows, blocking.block, blocking.is_parallel, len(stages), *stages])

    def _stage(self, stage: Stage, kernel_rows: int, blocking: Blocking) -> int:
        operands = [word for access in stage.accesses for word in self._operand(access)]
        if stage.can_fail:
            operands += [records.JOB_SLOT, 8 * (self._faults_at + 2 * len(self._checks)), 0]
            self._checks.append(stage.nodes[0])
        assert len(operands) <= 3 * records.MOST_OPERANDS
        if isinstance(stage, Nest):
            code, parameters = describe(stage, self._backend.target, self.options.specialize)
            library, sizes = self._backend.nest_library(code), list(map(self._value, parameters))
        else:
            library, sizes = (
                self._backend.product_library(stage.target.dtype),
                self._product_sizes(stage, blocking),
            )
        self._libraries.add(library)
        scale = self._value(stage.rows) // max(kernel_rows, 1)
        return self._table([library.address("stage"), scale, self._table(sizes), len(operands) // 3, *operands])

    def _operand(self, access: Access) -> tuple[int, int, int]:
        slot, offset, drift = self._places[access.tensor]
        return slot, offset + self._value(access.at.offset) * access.tensor.dtype.itemsize, drift

    def _product_sizes(self, stage: Stage, blocking: Blocking) -> list[int]:
        *batch, m, n, k = map(self._value, stage.extents)
        result, left, right = (list(map(self._value, access.at.strides)) for access in stage.accesses)
        sizes = matmul.Sizes(m, n, k, left[-3], left[-1], right[-1], right[-2], blocking.group_columns or n, len(batch))
        return [*sizes, *(word for axis in reversed(list(zip(batch, result, left, right))) for word in axis)]
