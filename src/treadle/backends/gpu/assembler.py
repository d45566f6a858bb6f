"""A schedule as kernels, and as steps for the host."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.gpu import commands
from treadle.backends.gpu.commands import Step
from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.grouping import MAX_TENSORS
from treadle.backends.gpu.kernels import SHARED_SLOT, KernelWriter, LoopWriter
from treadle.backends.gpu.nests import nest_work
from treadle.backends.gpu.routines.blas import blas_call_for
from treadle.backends.gpu.routines.gemm import GemmWork
from treadle.backends.gpu.routines.sort import sort_work
from treadle.backends.gpu.source import Source
from treadle.backends.gpu.work import Work
from treadle.compiler.memory.buffers import ALIGNMENT
from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.costs import Value, summarize, within
from treadle.compiler.schedule.grouping import SMALL_CYCLES, Kernel
from treadle.compiler.stages.regions import Branch, Host, Loop, Region
from treadle.compiler.stages.stage import Gemm, Nest, Sort, Stage, Tensor
from treadle.compiler.steps.layout import Place, Places, bound, lay_out, lay_out_block, with_work
from treadle.ir.graph.leaves import constant
from treadle.ir.shapes.sizes import product
from treadle.runtime.backend import Options

#: The most shared memory for the values that pass between the stages of a kernel.
_SHARED_BYTES = 16 << 10
#: What a work-group does of the largest stage in a kernel of several.
_BLOCK_POINTS = 4 * GROUP
#: The most stages in a loop that stays on the device, and the most steps of it in one launch.
_MAX_RESIDENT, _STEPS_AT_ONCE = 64, 4096
#: The work-groups to each compute unit that hide each other's waiting.
_GROUPS_PER_UNIT = 4
#: Drivers count the work-groups of a launch, or even its threads, in 31 bits.
_MAX_GROUPS = (1 << 31) // GROUP - 1


class Assembler:
    """The workspace is the last slot. It begins with a flag and a culprit for each check."""

    def __init__(self, schedule: Schedule, driver: Driver, value: Value, options: Options, is_trial: bool) -> None:
        self.driver, self.value, self.options, self.is_trial = driver, value, options, is_trial
        #: The text of each kernel, by its name.
        self.texts: dict[str, str] = {}
        self.words: list[int] = []
        self.workspace_bytes = 0

        slots = {tensor: Place(slot) for slot, tensor in enumerate((*schedule.inputs, *schedule.outputs))}
        checks = [stage for stage in within(schedule.stages) if isinstance(stage, Nest) and stage.can_fail]
        self.faults: dict[Stage, Place] = {stage: Place(len(slots), 16 * n) for n, stage in enumerate(checks)}
        #: Those of each of the schedule's kernels.
        self.steps = self._schedule(schedule, slots, Place(len(slots), _aligned(16 * len(checks))))

    def _schedule(self, schedule: Schedule, given: Places, free: Place) -> list[list[Step]]:
        in_blocks: dict[Tensor, Place] = {}
        for kernel in schedule.kernels:
            in_blocks |= self._in_shared_memory(schedule, kernel)
        places, free = lay_out(schedule, given, in_blocks, free, self.value)
        self.workspace_bytes = max(self.workspace_bytes, free.offset)
        return [self._kernel(kernel, places, free) for kernel in schedule.kernels]

    def _body(self, region: Region, body: Schedule, places: Places, free: Place) -> list[Step]:
        return [step for kernel in self._schedule(body, bound(region, body, places), free) for step in kernel]

    def _kernel(self, kernel: Kernel, places: Places, free: Place) -> list[Step]:
        first = kernel.stages[0]
        if isinstance(first, Loop):
            return [self._loop(kernel, first, places, free)]
        if isinstance(first, Branch):
            bodies = [self._body(first, body, places, free) for body in first.bodies]
            return [commands.Choose(places[first.reads[0].tensor], bodies)]
        return [] if self.is_trial else self._timed(kernel, self._plain(kernel, places))

    def _timed(self, kernel: Kernel, untimed: list[Step]) -> list[Step]:
        if self.options.profiler is None or not untimed:
            return untimed
        return [commands.Timed(self.options.profiler.meter(summarize(kernel, self.value)), untimed)]

    def _plain(self, kernel: Kernel, places: Places) -> list[Step]:
        first, value = kernel.stages[0], self.value
        if isinstance(first, Host):
            return [commands.OnHost(first.nodes[0], [places[tensor] for tensor, _ in first.accesses])]
        if isinstance(first, Gemm) and self.driver.has_blas and (gemm := blas_call_for(first, value)):
            result, left, right = (
                Place(places[tensor].slot, places[tensor].offset + value(at.offset) * tensor.dtype.itemsize)
                for tensor, at in first.accesses
            )
            return [commands.Multiply(gemm, (result, right, left))]
        if isinstance(first, Gemm | Sort):
            groups = _GROUPS_PER_UNIT * self.driver.units
            works = sort_work(first, value, groups) if isinstance(first, Sort) else [GemmWork(first, value)]
            return [
                self._by_rows([(first, work)], places, *_in_blocks(value(work.items), work.share)) for work in works
            ]
        pairs = self._nests(with_work(kernel, places), is_alone=len(kernel.stages) == 1)
        rows, block = self._blocking(kernel)
        return [self._by_rows(pairs, places, rows, block)] if pairs and rows else []

    def _nests(self, stages: Sequence[Stage], is_alone: bool) -> list[tuple[Stage, Work]]:
        return [(s, nest_work(s, self.value, self.driver.threads, is_alone)) for s in stages if isinstance(s, Nest)]

    def _blocking(self, kernel: Kernel) -> tuple[int, int]:
        """How many rows the kernel has here, and how many of them one work-group takes."""
        value, works = self.value, [work for _, work in self._nests(kernel.stages, len(kernel.stages) == 1)]
        if len(works) == 1:
            return _in_blocks(value(works[0].items), works[0].share)
        if any(stage.collides for stage in kernel.stages if isinstance(stage, Nest)):
            return 1, 1
        rows, points = value(kernel.rows), max(value(product(stage.extents)) for stage in kernel.stages)
        return _in_blocks(rows, rows if points <= _BLOCK_POINTS else _BLOCK_POINTS * rows // points)

    def _in_shared_memory(self, schedule: Schedule, kernel: Kernel) -> Places:
        if len(kernel.stages) == 1:
            return {}
        rows, block = self._blocking(kernel)
        whole_rows = block * self.value(kernel.rows) // max(rows, 1)
        places, end = lay_out_block(schedule, kernel, whole_rows, Place(SHARED_SLOT), self.value)
        return places if end <= _SHARED_BYTES else {}

    def _by_rows(self, works: Sequence[tuple[Stage, Work]], places: Places, rows: int, block: int) -> Step:
        source = Source(self.value, self.options.specialize)
        ends = (
            places[tensor].offset + self.value(tensor.nbytes) // rows * block
            for stage, _ in works
            for tensor, _ in stage.accesses
            if places[tensor].slot == SHARED_SLOT
        )
        if needed := max(ends, default=0):  # in few sizes, since that is part of the code
            source.shared("rows", _SHARED_BYTES // 4 if 4 * needed <= _SHARED_BYTES else _SHARED_BYTES)
        KernelWriter(source, self.faults).by_rows(works, places, rows, block)
        return self._launch(source, -(-rows // block), any(stage.can_fail for stage, _ in works))

    def _launch(self, source: Source, groups: int, checks: bool) -> Step:
        name, self.texts[name] = source.finished()
        self.words += source.words
        return commands.Launch(name, groups, len(self.words) - len(source.words), source.slots, checks)

    def _loop(self, kernel: Kernel, loop: Loop, places: Places, free: Place) -> Step:
        """A loop stays on the device if its steps are small, or are independent and enough to go round."""
        (body,), node = loop.bodies, loop.nodes[0]
        trips = None if loop.trips is None else self.value(loop.trips)
        flag = node.inputs[node.attrs[1]]
        starts = flag.op is constant and bool(flag.attrs[0].value)
        stages, step_cycles = list(within(body.stages)), self.value(loop.cycles_of(body))
        fits = len(stages) <= _MAX_RESIDENT and len(loop.accesses) < MAX_TENSORS
        if fits and not any(isinstance(stage, Host) for stage in stages):
            if loop.is_parallel and trips and (2 * trips >= self.driver.units or step_cycles <= trips * SMALL_CYCLES):
                launch = self._resident(loop, places, free, min(trips, _GROUPS_PER_UNIT * self.driver.units))
                return commands.Repeat(places[loop.target], self._timed(kernel, [launch]), 1, starts)
            if step_cycles <= SMALL_CYCLES:
                times = None if trips is None else -(-trips // _STEPS_AT_ONCE)
                launches = self._timed(kernel, [self._resident(loop, places, free, None)])
                return commands.Repeat(places[loop.target], launches, times, True)
        return commands.Repeat(places[loop.target], self._body(loop, body, places, free), trips, starts)

    def _resident(self, loop: Loop, places: Places, free: Place, groups: int | None) -> Step:
        """With no number of `groups` to share out the steps, one takes them in order."""
        source, inside = Source(self.value, True), set(within([loop]))
        writer = LoopWriter(source, {stage: place for stage, place in self.faults.items() if stage in inside})
        start, spacing = source.word(free.offset), source.word(0)
        source.do(f"GLOBAL char* const own = {source.slot(free.slot)} + {start} + GROUP_NUMBER * {spacing};")
        if groups:
            writer.in_parallel(loop, places)
        else:
            writer.in_order(loop, places, _STEPS_AT_ONCE)
        source.words[1] = own_bytes = max(writer.own_bytes, ALIGNMENT)
        self.workspace_bytes = max(self.workspace_bytes, free.offset + (groups or 1) * own_bytes)
        return self._launch(source, groups or 1, bool(writer.faults))


def _in_blocks(rows: int, wanted: int) -> tuple[int, int]:
    """The rows, and how many of them each work-group must take."""
    return rows, max(wanted, -(-rows // _MAX_GROUPS), 1)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
