"""From a schedule to steps. This is the one walk over control flow, and the one place where memory is laid out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from treadle.compiler.machine import Machine
from treadle.compiler.memory.arena import ALIGNMENT
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number, larger, quotient, smaller
from treadle.compiler.stages.kernel import Kernel, Schedule
from treadle.compiler.stages.regions import Branch, Host, Loop, Region
from treadle.compiler.stages.stage import Stage, Tensor
from treadle.compiler.steps.layout import Blocks, Places, lay_out, lay_out_blocks
from treadle.compiler.steps.steps import (
    FAULT_BYTES,
    FAULTS,
    LOCALS,
    PRIVATE,
    Call,
    Choose,
    ForEach,
    FusedLoop,
    Launch,
    Local,
    OnHost,
    Place,
    Repeat,
    Step,
    Steps,
    Wavefront,
)
from treadle.compiler.steps.time_tiling import Sweep, in_sweeps
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import hint

#: Keeps one task's prefetches out of the next one's memory.
_TASK_GAP = 4096
_ONE_BLOCK = Blocking(1, 1, 0)


class LoopFusion(NamedTuple):
    """The decision to compile a loop as one function: serial if `tasks` is None, or else parallel in so many tasks."""

    tasks: Number | None = None


class _Frame(NamedTuple):
    """A schedule that has been given its memory."""

    places: Places
    blockings: dict[Kernel, Blocking]
    #: Where the schedules nested in it may put their temporaries.
    free: Place


class Planner(ABC):
    """A backend subclasses this, to say how it cuts kernels, which loops it fuses and what its code for a stage is."""

    #: Whether a large carry that cannot be updated in place should alternate between two buffers.
    double_buffers = True
    #: Whether the backend runs a `Wavefront`.
    tiles_time = False
    #: The size of the largest tensor that a fused loop makes a `Local`.
    max_local_bytes = 0

    def __init__(self, machine: Machine, measure: Measure, *, is_trial: bool = False) -> None:
        """With `is_trial`, it only lays out memory, and its launches have no calls."""
        self.machine, self.measure, self.is_trial = machine, measure, is_trial
        self.scratch_capacity: int | None = machine.scratch_bytes
        #: The number by which steps refer to each kernel, and to each check.
        self.kernels: dict[Kernel, int] = {}
        self.checks: dict[Node, int] = {}
        self.workspace_bytes: Number = 0
        self.scratch_bytes: Number = 0
        self._private_bytes: Number = 0
        self._locals: list[Local] = []

    @abstractmethod
    def blocking(self, kernel: Kernel) -> Blocking: ...

    @abstractmethod
    def fusion(self, loop: Loop) -> LoopFusion | None: ...

    @abstractmethod
    def describe(self, stage: Stage, blocking: Blocking, is_fused: bool) -> tuple[Any, Sequence[Number]]:
        """The `code` and the `sizes` of a call."""

    def reserved_bytes(self, schedule: Schedule) -> int:
        """The bytes that the backend reserves at the start of the workspace."""
        return 0

    def scratch_start(self, kernel: Kernel) -> int:
        """The bytes of scratch memory that the kernel's stages reserve for themselves."""
        return max(stage.scratch_bytes(self.machine) for stage in kernel.stages)

    def plan(self, schedule: Schedule, given: Places, free: Place) -> list[Steps]:
        """The steps of each kernel. Inputs and outputs are at the `given` places, and temporaries from `free` on."""
        frame = self._frame(schedule, given, free)
        return [tuple(self._kernel(kernel, frame)) for kernel in schedule.kernels]

    def _frame(self, schedule: Schedule, given: Places, free: Place) -> _Frame:
        is_fused = free.slot == PRIVATE
        plain = [kernel for kernel in schedule.kernels if not kernel.stages[0].stands_alone]
        blockings = {kernel: _ONE_BLOCK if is_fused else self.blocking(kernel) for kernel in plain}
        in_blocks: dict[Tensor, Blocks] = {}
        for kernel in () if is_fused else plain:
            start, capacity = self.scratch_start(kernel), self.scratch_capacity
            assert capacity is None or start <= capacity, f"A routine needs {start} bytes of scratch, of {capacity}."
            blocks = lay_out_blocks(schedule, kernel, blockings[kernel], start, capacity, self.measure)
            in_blocks |= dict.fromkeys(blocks.places, blocks)
            self.scratch_bytes = larger(self.scratch_bytes, blocks.end)
        apart = {x: self._local(Local(hint(x.nbytes))) for x in schedule.lifetimes if is_fused and self._is_small(x)}
        places, free = lay_out(schedule, given, apart, in_blocks, free, self.measure)
        if is_fused:
            self._private_bytes = larger(self._private_bytes, free.offset)
        else:
            self.workspace_bytes = larger(self.workspace_bytes, free.offset)
        return _Frame(places, blockings, free)

    def _is_small(self, tensor: Tensor) -> bool:
        return isinstance(tensor.nbytes, int) and 0 < tensor.nbytes <= self.max_local_bytes

    def _local(self, local: Local) -> Place:
        self._locals.append(local)
        return Place(LOCALS + 1 - len(self._locals))

    def _body_frame(self, region: Region, body: Schedule, outer: _Frame) -> _Frame:
        given = {inner: outer.places[tensor] for inner, tensor in region.bound(body).items()}
        return self._frame(body, given, outer.free)

    def _body(self, region: Region, body: Schedule, outer: _Frame) -> Steps:
        return self._kernels(body.kernels, self._body_frame(region, body, outer))

    def _kernels(self, kernels: Sequence[Kernel], frame: _Frame) -> Steps:
        tiles = self.tiles_time and not self.is_trial and frame.free.slot != PRIVATE
        parts = in_sweeps(kernels, self.machine, frame.places) if tiles else kernels
        return tuple(
            chain(*([self._sweep(x, frame)] if isinstance(x, Sweep) else self._kernel(x, frame) for x in parts))
        )

    def _sweep(self, sweep: Sweep, frame: _Frame) -> Wavefront:
        calls = tuple(self._call(stage, kernel, frame) for kernel in sweep.kernels for stage in kernel.stages)
        number = self.kernels.setdefault(max(sweep.kernels, key=lambda x: hint(x.cycles)), len(self.kernels))
        return Wavefront(calls, tuple(x for x, _ in sweep.passes), sweep.extent, sweep.height, sweep.tasks, number)

    def _kernel(self, kernel: Kernel, frame: _Frame) -> Iterable[Step]:
        stage, places = kernel.stages[0], frame.places
        number = self.kernels.setdefault(kernel, len(self.kernels))
        if isinstance(stage, Host):
            self.workspace_bytes = larger(self.workspace_bytes, 1)  # it may name an empty temporary
            yield OnHost(tuple(places[tensor] for tensor, _ in stage.accesses), number)
        elif isinstance(stage, Branch):
            yield Choose(places[stage.reads[0].tensor], tuple(self._body(stage, x, frame) for x in stage.bodies))
        elif isinstance(stage, Loop):
            fusion = None if frame.free.slot == PRIVATE else self.fusion(stage)
            yield self._repeat(stage, frame) if fusion is None else self._fused(stage, frame, fusion.tasks, number)
        elif stages := [stage for stage in kernel.stages if not _is_idle(stage, places)]:
            calls = () if self.is_trial else tuple(self._call(stage, kernel, frame) for stage in stages)
            yield Launch(frame.blockings[kernel], calls, number)

    def _call(self, stage: Stage, kernel: Kernel, frame: _Frame) -> Call:
        measure, is_fused = self.measure, frame.free.slot == PRIVATE
        code, sizes = self.describe(stage, frame.blockings[kernel], is_fused)
        operands = [frame.places[x].plus(measure(at.offset) * x.dtype.itemsize) for x, at in stage.accesses]
        operands += [Place(FAULTS, FAULT_BYTES * self.checks.setdefault(x, len(self.checks))) for x in stage.checked]
        scale = quotient(measure(stage.rows), 1 if is_fused else measure(kernel.rows))
        return Call(code, tuple(sizes), tuple(operands), scale)

    def _repeat(self, loop: Loop, outer: _Frame) -> Repeat:
        (body,), node = loop.bodies, loop.nodes[0]
        flag, frame = outer.places[loop.target], self._body_frame(loop, loop.bodies[0], outer)
        large = {old: new for old, new in body.copied_back.items() if hint(new.nbytes) > self.machine.l2_bytes // 16}
        if not large or not self.double_buffers or frame.free.slot == PRIVATE:
            first = node.inputs[node.attrs[1]]
            trips = None if loop.trips is None else self.measure(loop.trips)
            is_sure = first.op is constant and bool(first.attrs[0].value)
            return Repeat(flag, self._kernels(body.kernels, frame), trips, is_sure)
        # Every other step has the two buffers exchanged, so only an odd last one has to copy.
        partners = {one: other for pair in large.items() for one, other in (pair, pair[::-1])}
        exchanged = frame._replace(places={x: frame.places[partners.get(body.home_of(x), x)] for x in frame.places})
        copies = [kernel for kernel in body.kernels if kernel.stages[0].target in large]
        work = [kernel for kernel in body.kernels if kernel not in copies]
        second = Choose(flag, (self._kernels(copies, frame), self._kernels(work, exchanged)), is_boolean=True)
        return Repeat(flag, (*self._kernels(work, frame), second))

    def _fused(self, loop: Loop, outer: _Frame, tasks: Number | None, number: int) -> FusedLoop:
        self._private_bytes, self._locals = 0, []
        fused: Repeat | ForEach
        if tasks is None:
            small = dict.fromkeys(x for x, _ in loop.accesses if self._is_small(x))
            own = {x: self._local(Local(hint(x.nbytes), outer.places[x], x in loop.targets)) for x in small}
            fused = self._repeat(loop, _Frame({**outer.places, **own}, {}, Place(PRIVATE)))
            spacing = self._private_bytes
        else:
            running, counter = loop.targets[:2]
            own = {**outer.places, running: Place(PRIVATE), counter: Place(PRIVATE, 8)}
            steps = self._body(loop, loop.bodies[0], _Frame(own, {}, Place(PRIVATE, ALIGNMENT)))
            trips, spacing = self.measure(loop.trips or 0), self._private_bytes + _TASK_GAP
            worthwhile = quotient(self.machine.dispatch_cycles, self.measure(loop.step_cycles))
            chunk = larger(smaller(worthwhile, quotient(trips, tasks)), 1)
            fused = ForEach(outer.places[counter], own[counter], trips, chunk, steps)
        tasks = 1 if tasks is None else tasks
        self.workspace_bytes = larger(self.workspace_bytes, outer.free.offset + tasks * spacing)
        return FusedLoop(fused, tasks, outer.free._replace(drift=-spacing), number, tuple(self._locals))


def _is_idle(stage: Stage, places: Places) -> bool:
    """Whether the stage copies a tensor onto itself."""
    return stage.is_copy and places[stage.target] == places[stage.reads[0].tensor]
