"""A schedule as the flat list of steps that the native runtime walks."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from treadle.backends.cpu.llvm.linker import Library
from treadle.backends.cpu.loops.loop_function import Address, Call, Choose, Inlined, LoopCode, Repeat, Share, Step
from treadle.backends.cpu.loops.nest_code import describe
from treadle.backends.cpu.routines import gemm
from treadle.backends.cpu.routines.sort import SortCode
from treadle.backends.cpu.runtime import records
from treadle.backends.cpu.runtime.records import JOB_SLOT, MAX_OPERANDS, SCRATCH_BYTES, SCRATCH_SLOT, Kind
from treadle.compiler.memory.buffers import ALIGNMENT
from treadle.compiler.pipeline import SMALL_BYTES, Schedule
from treadle.compiler.schedule.costs import summarize, within
from treadle.compiler.schedule.grouping import SMALL_CYCLES, Kernel
from treadle.compiler.stages.regions import Branch, Host, Loop, Region
from treadle.compiler.stages.stage import Gemm, Nest, Stage, Tensor
from treadle.compiler.steps.blocking import Blocking, choose_blocking
from treadle.compiler.steps.layout import Place, Places, bound, lay_out, lay_out_block, with_work
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Size
from treadle.runtime.backend import Options

if TYPE_CHECKING:
    from treadle.backends.cpu.backend import Code, CpuBackend

#: The most stages to compile into one loop function.
_MAX_INLINED = 200
_PRIVATE_SLOT = -3
#: Keeps one thread's prefetches out of the next one's memory.
_TASK_GAP = 4096


class Assembler:
    def __init__(
        self, schedule: Schedule, commit: int, backend: CpuBackend, value: Callable[[Size], int], options: Options
    ) -> None:
        """The kernels before `commit` can be cancelled."""
        self.backend, self.value, self.options = backend, value, options
        self.libraries: dict[Code, Library] = {}
        self.tables: list[array[int]] = []
        self.steps: list[int] = []  # the addresses of their records
        self.checks: list[Node] = []
        #: For each step that Python must do, the node and the places of its result and its operands.
        self.hosted: dict[int, tuple[Node, list[Place]]] = {}
        #: When profiling, the counters of each step that is a kernel.
        self.meters: dict[int, array[int]] = {}
        self.is_parallel = False
        self.workspace_bytes = 0

        slots = {tensor: Place(slot) for slot, tensor in enumerate((*schedule.inputs, *schedule.outputs))}
        self.faults_at = records.Job.SLOTS + len(slots) + 1
        places, blockings, free = self._lay_out(schedule, slots, Place(len(slots)))
        #: The first step of each kernel, and then the end.
        self.starts = [0]
        for number, kernel in enumerate(schedule.kernels):
            self._may_cancel = number < commit
            self._kernel(kernel, places, blockings, free)
            self.starts.append(len(self.steps))
        self.program = self._table([len(self.steps), self.starts[commit], *self.steps])

    def _table(self, words: Iterable[int]) -> int:
        try:
            self.tables.append(array("q", words))
        except OverflowError:
            raise MemoryError("Cannot work on an array whose size does not fit in 64 bits.") from None
        return self.tables[-1].buffer_info()[0]

    def _function(self, code: Code) -> int:
        """Its address."""
        if code not in self.libraries:  # the backend may link it anew, while our tables point into the old one
            self.libraries[code] = self.backend.library(code)
        return self.libraries[code].address("stage")

    def _meter(self, kernel: Kernel) -> int:
        """The address of counters for the next step, or 0."""
        if self.options.profiler is None:
            return 0
        meter = self.meters[len(self.steps)] = self.options.profiler.meter(summarize(kernel, self.value))
        return meter.buffer_info()[0]

    def _lay_out(self, schedule: Schedule, given: Places, free: Place) -> tuple[Places, dict[Kernel, Blocking], Place]:
        blockings = {k: self._blocking(k) for k in schedule.kernels if not k.stages[0].stands_alone}
        in_scratch: dict[Tensor, Place] = {}
        after_packing = Place(SCRATCH_SLOT, gemm.SCRATCH_BYTES)
        for kernel, blocking in blockings.items():
            own, end = lay_out_block(schedule, kernel, blocking.block, after_packing, self.value)
            in_scratch |= own if end <= SCRATCH_BYTES else {}
        places, free = lay_out(schedule, given, in_scratch, free, self.value)
        self.workspace_bytes = max(self.workspace_bytes, free.offset)
        return places, blockings, free

    def _blocking(self, kernel: Kernel) -> Blocking:
        target = self.backend.target
        panel = gemm.panel_vectors(target) * target.lanes(kernel.stages[0].target.dtype)
        return choose_blocking(kernel, self.value, self.backend.spread, panel)

    def _kernel(self, kernel: Kernel, places: Places, blockings: dict[Kernel, Blocking], free: Place) -> None:
        first = kernel.stages[0]
        if isinstance(first, Loop):
            self._loop(kernel, first, places, free)
        elif isinstance(first, Branch):
            self._branch(first, places, free)
        elif isinstance(first, Host):
            self.hosted[len(self.steps)] = (first.nodes[0], [places[tensor] for tensor, _ in first.accesses])
            self._meter(kernel)
            self.steps.append(self._table([Kind.HOST]))
        elif stages := with_work(kernel, places):
            blocking = blockings[kernel]
            self._launch(kernel, blocking, [self._stage(s, places, self.value(kernel.rows), blocking) for s in stages])

    def _launch(self, kernel: Kernel, blocking: Blocking, stages: Sequence[int]) -> None:
        self.is_parallel |= blocking.is_parallel
        self.steps.append(self._table([Kind.LAUNCH, *blocking[:3], self._meter(kernel), len(stages), *stages]))

    def _jump(self, unless: Place, value: int, *, is_byte: bool = False) -> array[int]:
        """A jump whose target the caller fills in. It is taken unless the word or the byte there has the value."""
        self.steps.append(self._table([Kind.JUMP, 0, unless.slot, unless.offset, is_byte, value]))
        return self.tables[-1]

    def _jump_always(self) -> array[int]:
        return self._jump(Place(JOB_SLOT), 256, is_byte=True)

    def _body(self, region: Region, body: Schedule, places: Places, free: Place) -> None:
        inner, blockings, free = self._lay_out(body, bound(region, body, places), free)
        for kernel in body.kernels:
            self._kernel(kernel, inner, blockings, free)

    def _branch(self, branch: Branch, places: Places, free: Place) -> None:
        exits = []
        for number, body in enumerate(branch.bodies[:-1]):
            skip = self._jump(places[branch.reads[0].tensor], number)
            self._body(branch, body, places, free)
            exits.append(self._jump_always())
            skip[records.Jump.TARGET] = len(self.steps)
        self._body(branch, branch.bodies[-1], places, free)
        for jump in exits:
            jump[records.Jump.TARGET] = len(self.steps)

    def _loop(self, kernel: Kernel, loop: Loop, places: Places, free: Place) -> None:
        (body,) = loop.bodies
        step_cycles, trips = self.value(loop.cycles_of(body)), self.value(loop.trips or 0)
        stages = list(within(body.stages))
        fits = len(stages) <= _MAX_INLINED and len(loop.accesses) < MAX_OPERANDS - 3
        if fits and not any(isinstance(stage, Host) for stage in stages):
            # With fewer steps than threads, a large step does better to have them all in turn.
            has_enough = trips >= self.backend.spread or step_cycles <= trips * SMALL_CYCLES
            if loop.is_parallel and has_enough and trips * step_cycles > SMALL_CYCLES:
                self._as_one_function(kernel, loop, places, free, min(trips, self.backend.spread))
                return
            if step_cycles <= SMALL_CYCLES:
                self._as_one_function(kernel, loop, places, free, 1)
                return
        self._as_steps(loop, places, free)

    def _as_steps(self, loop: Loop, places: Places, free: Place) -> None:
        """Large carries that would be copied back go to and fro instead, in two rounds of the body."""
        (body,) = loop.bodies
        inner, blockings, free = self._lay_out(body, bound(loop, body, places), free)
        large = {old: new for old, new in body.copied_back.items() if self.value(new.nbytes) > SMALL_BYTES}
        exchange = {inner[one]: inner[other] for pair in large.items() for one, other in (pair, pair[::-1])}
        exchanged = {tensor: exchange.get(place, place) for tensor, place in inner.items()}
        copies = [kernel for kernel in body.kernels if kernel.stages[0].target in large]

        def run(kernels: Iterable[Kernel], places: Places) -> None:
            for kernel in kernels:
                self._kernel(kernel, places, blockings, free)

        top, exits = len(self.steps), []
        for round_ in (inner, exchanged) if large else (inner,):
            exits.append(self._jump(places[loop.target], True, is_byte=True))
            run((kernel for kernel in body.kernels if kernel not in copies), round_)
        self._jump_always()[records.Jump.TARGET] = top
        exits[-1][records.Jump.TARGET] = len(self.steps)
        run(copies, inner)  # after an odd number of steps
        exits[0][records.Jump.TARGET] = len(self.steps)

    def _as_one_function(self, kernel: Kernel, loop: Loop, places: Places, free: Place, tasks: int) -> None:
        """Each task has its own temporaries, in a slot that stands for its part of the workspace."""
        slots = {_PRIVATE_SLOT: 0}
        sizes: list[Size] = []
        private_bytes = 0

        def address(place: Place) -> Address:
            return slots.setdefault(place.slot, len(slots)), place.offset

        def parameters(values: Iterable[Size]) -> int:
            first = len(sizes)
            sizes.extend(values)
            return first

        def steps_of(region: Region, body: Schedule, outer: Places, free: Place) -> tuple[Step, ...]:
            nonlocal private_bytes
            inner, free = lay_out(body, bound(region, body, outer), {}, free, self.value)
            private_bytes = max(private_bytes, free.offset)
            return tuple(step(stage, inner, free) for kernel in body.kernels for stage in with_work(kernel, inner))

        def step(stage: Stage, places: Places, free: Place) -> Step:
            if isinstance(stage, Region):
                bodies = tuple(steps_of(stage, body, places, free) for body in stage.bodies)
                if isinstance(stage, Loop):
                    return Repeat(address(places[stage.target]), bodies[0])
                return Choose(address(places[stage.reads[0].tensor]), bodies)
            addresses = tuple(map(address, self._operands(stage, places)))
            if isinstance(stage, Nest):
                code, values = describe(stage, self.backend.target, True)
                return Inlined(code, addresses, parameters(values))
            function, words = self._routine(stage, None)
            return Call(addresses, parameters([function, stage.rows, *words]))

        running, *counters = loop.targets[:2]
        if tasks == 1:
            outermost = step(loop, places, Place(_PRIVATE_SLOT))
        else:
            own = {**places, running: Place(_PRIVATE_SLOT), counters[0]: Place(_PRIVATE_SLOT, 8)}
            trips = self.value(loop.trips or 0)
            chunk = max(1, min(SMALL_CYCLES // self.value(loop.cycles_of(loop.bodies[0])), trips // tasks))
            steps = steps_of(loop, loop.bodies[0], own, Place(_PRIVATE_SLOT, ALIGNMENT))
            outermost = Share(
                address(places[counters[0]]), address(own[counters[0]]), parameters([trips, chunk]), steps
            )
        assert isinstance(outermost, Repeat | Share)
        cancelled = address(Place(JOB_SLOT, 8 * records.Job.IS_CANCELLED)) if self._may_cancel else None
        function = self._function(LoopCode(outermost, len(slots), cancelled))
        spacing = private_bytes + (_TASK_GAP if tasks > 1 else 0)
        self.workspace_bytes = max(self.workspace_bytes, free.offset + tasks * spacing)
        operands = [free._replace(drift=-spacing), *map(Place, list(slots)[1:])]
        self._launch(kernel, Blocking(tasks, 1, tasks > 1), [self._call(function, 1, map(self.value, sizes), operands)])

    def _operands(self, stage: Stage, places: Places) -> list[Place]:
        operands = [
            places[tensor]._replace(offset=places[tensor].offset + self.value(at.offset) * tensor.dtype.itemsize)
            for tensor, at in stage.accesses
        ]
        if stage.can_fail:
            operands.append(Place(JOB_SLOT, 8 * (self.faults_at + 2 * len(self.checks))))
            self.checks.append(stage.nodes[0])
        return operands

    def _stage(self, stage: Stage, places: Places, kernel_rows: int, blocking: Blocking) -> int:
        if isinstance(stage, Nest):
            code, parameters = describe(stage, self.backend.target, self.options.specialize)
            function, sizes = self._function(code), list(map(self.value, parameters))
        else:
            function, sizes = self._routine(stage, blocking.group_columns)
        return self._call(function, self.value(stage.rows) // max(kernel_rows, 1), sizes, self._operands(stage, places))

    def _call(self, function: int, scale: int, sizes: Iterable[int], operands: Sequence[Place]) -> int:
        assert len(operands) <= MAX_OPERANDS
        words = [word for operand in operands for word in operand]
        return self._table([function, scale, self._table(sizes), len(operands), *words])

    def _routine(self, stage: Stage, group_columns: int | None) -> tuple[int, list[int]]:
        """The function and the sizes of a product or a sort."""
        if not isinstance(stage, Gemm):
            return self._function(SortCode()), [self.value(stage.extents[1])]
        code = gemm.GemmCode(stage.target.dtype, self.backend.target, bool(stage.left_loops))
        return self._function(code), list(map(self.value, gemm.sizes_of(stage, group_columns, self.value)))


class Trial(Assembler):
    """Lays out memory just as the real one would, and compiles nothing."""

    def _function(self, code: Code) -> int:
        return 0

    def _stage(self, stage: Stage, places: Places, kernel_rows: int, blocking: Blocking) -> int:
        return 0
