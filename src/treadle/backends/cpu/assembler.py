"""A schedule as the flat list of steps that the native runtime walks."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from treadle.backends.cpu import matmul, records
from treadle.backends.cpu.blocking import Blocking, choose_blocking
from treadle.backends.cpu.layout import Place, lay_out
from treadle.backends.cpu.linker import Library
from treadle.backends.cpu.nest_code import describe
from treadle.backends.cpu.records import JOB_SLOT, MOST_OPERANDS, Kind
from treadle.backends.cpu.small_loop import Address, LoopCode, Step
from treadle.backends.cpu.sort import SortCode
from treadle.compiler.control import Branch, Host, Loop, Region
from treadle.compiler.kernels import SMALL_CYCLES, Kernel
from treadle.compiler.schedule import Schedule
from treadle.compiler.stages import Nest, Product, Stage, Tensor
from treadle.ir.node import Node
from treadle.ir.sizes import Size
from treadle.runtime.memory import allocator

if TYPE_CHECKING:
    from treadle.backends.cpu.backend import CpuBackend

_Places = Mapping[Tensor, Place]

#: The most stages to compile into one loop function.
_MOST_INLINED = 200


class Assembler:
    def __init__(
        self, schedule: Schedule, commit: int, backend: CpuBackend, value: Callable[[Size], int], specialize: bool
    ) -> None:
        """The kernels before `commit` can be cancelled."""
        self.backend, self.value, self.specialize = backend, value, specialize
        self.libraries: set[Library] = set()
        self.tables: list[array[int]] = []
        self.steps: list[int] = []  # the addresses of their records
        self.checks: list[Node] = []
        #: For each step that Python must do, the node and the places of its result and its operands.
        self.hosted: dict[int, tuple[Node, list[Place]]] = {}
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

    def _lay_out(
        self, schedule: Schedule, given: _Places, free: Place, in_blocks: bool = True
    ) -> tuple[_Places, dict[Kernel, Blocking], Place]:
        blockings = {k: self._blocking(k) for k in schedule.kernels if in_blocks and not k.stages[0].stands_alone}
        places, free = lay_out(schedule, given, blockings, free, self.value)
        self.workspace_bytes = max(self.workspace_bytes, free.offset)
        allocator.require(free.offset + max((self.value(tensor.nbytes) for tensor in schedule.outputs), default=0))
        return places, blockings, free

    def _blocking(self, kernel: Kernel) -> Blocking:
        target = self.backend.target
        panel = matmul.panel_vectors(target) * target.lanes(kernel.stages[0].target.dtype)
        return choose_blocking(kernel, self.value, self.backend.spread, panel)

    def _kernel(self, kernel: Kernel, places: _Places, blockings: dict[Kernel, Blocking], free: Place) -> None:
        first = kernel.stages[0]
        if isinstance(first, Loop):
            self._loop(first, places, free)
        elif isinstance(first, Branch):
            self._branch(first, places, free)
        elif isinstance(first, Host):
            self.hosted[len(self.steps)] = (first.nodes[0], [places[tensor] for tensor, _ in first.accesses])
            self.steps.append(self._table([Kind.HOST]))
        elif stages := _with_work(kernel, places):
            blocking = blockings[kernel]
            self._launch(blocking, [self._stage(s, places, self.value(kernel.rows), blocking) for s in stages])

    def _launch(self, blocking: Blocking, stages: Sequence[int]) -> None:
        self.is_parallel |= blocking.is_parallel
        self.steps.append(self._table([Kind.LAUNCH, *blocking[:3], len(stages), *stages]))

    def _jump(self, unless: Place, mask: int, value: int) -> array[int]:
        """A jump whose target the caller fills in. It is taken unless the masked word there has the value."""
        self.steps.append(self._table([Kind.JUMP, 0, unless.slot, unless.offset, mask, value]))
        return self.tables[-1]

    def _jump_always(self) -> array[int]:
        return self._jump(Place(JOB_SLOT), 0, 1)

    def _body(self, region: Region, body: Schedule, places: _Places, free: Place) -> None:
        inner, blockings, free = self._lay_out(body, _bound(region, body, places), free)
        for kernel in body.kernels:
            self._kernel(kernel, inner, blockings, free)

    def _branch(self, branch: Branch, places: _Places, free: Place) -> None:
        exits = []
        for number, body in enumerate(branch.bodies[:-1]):
            skip = self._jump(places[branch.reads[0].tensor], -1, number)
            self._body(branch, body, places, free)
            exits.append(self._jump_always())
            skip[records.Jump.TARGET] = len(self.steps)
        self._body(branch, branch.bodies[-1], places, free)
        for jump in exits:
            jump[records.Jump.TARGET] = len(self.steps)

    def _loop(self, loop: Loop, places: _Places, free: Place) -> None:
        (body,) = loop.bodies
        stages = [stage for kernel in body.kernels for stage in kernel.stages]
        is_small = len(stages) <= _MOST_INLINED and self.value(loop.cycles_of(body)) <= SMALL_CYCLES
        is_plain = all(isinstance(stage, Nest) for stage in stages) and len(loop.accesses) < MOST_OPERANDS - 2
        if is_small and is_plain:
            self._small_loop(loop, places, free)
            return
        top = len(self.steps)
        leave = self._jump(places[loop.target], 0xFF, 1)
        self._body(loop, body, places, free)
        self._jump_always()[records.Jump.TARGET] = top
        leave[records.Jump.TARGET] = len(self.steps)

    def _small_loop(self, loop: Loop, places: _Places, free: Place) -> None:
        (body,) = loop.bodies
        inner, _, _ = self._lay_out(body, _bound(loop, body, places), free, in_blocks=False)
        slots: dict[int, int] = {}

        def address(place: Place) -> Address:
            return slots.setdefault(place.slot, len(slots)), place.offset

        steps: list[Step] = []
        sizes: list[Size] = []
        for stage in (stage for kernel in body.kernels for stage in _with_work(kernel, inner)):
            assert isinstance(stage, Nest)
            code, parameters = describe(stage, self.backend.target, True)
            steps.append(Step(code, tuple(map(address, self._operands(stage, inner))), len(sizes)))
            sizes += parameters
        running = address(places[loop.target])
        cancelled = address(Place(JOB_SLOT, 8 * records.Job.IS_CANCELLED)) if self._may_cancel else None
        library = self.backend.library(LoopCode(tuple(steps), len(slots), running, cancelled))
        self._launch(Blocking(1, 1, False), [self._call(library, 1, map(self.value, sizes), list(map(Place, slots)))])

    def _operands(self, stage: Stage, places: _Places) -> list[Place]:
        operands = [
            places[tensor]._replace(offset=places[tensor].offset + self.value(at.offset) * tensor.dtype.itemsize)
            for tensor, at in stage.accesses
        ]
        if stage.can_fail:
            operands.append(Place(JOB_SLOT, 8 * (self.faults_at + 2 * len(self.checks))))
            self.checks.append(stage.nodes[0])
        return operands

    def _stage(self, stage: Stage, places: _Places, kernel_rows: int, blocking: Blocking) -> int:
        if isinstance(stage, Nest):
            code, parameters = describe(stage, self.backend.target, self.specialize)
            library, sizes = self.backend.library(code), list(map(self.value, parameters))
        elif isinstance(stage, Product):
            library = self.backend.library(
                matmul.ProductCode(stage.target.dtype, self.backend.target, bool(stage.left_loops))
            )
            sizes = self._product_sizes(stage, blocking)
        else:
            library, sizes = self.backend.library(SortCode()), [self.value(stage.extents[1])]
        return self._call(library, self.value(stage.rows) // max(kernel_rows, 1), sizes, self._operands(stage, places))

    def _call(self, library: Library, scale: int, sizes: Iterable[int], operands: Sequence[Place]) -> int:
        assert len(operands) <= MOST_OPERANDS
        self.libraries.add(library)
        words = [word for operand in operands for word in operand]
        return self._table([library.address("stage"), scale, self._table(sizes), len(operands), *words])

    def _product_sizes(self, stage: Product, blocking: Blocking) -> list[int]:
        *batch, m, n, k = map(self.value, stage.extents)
        result, left, right = (list(map(self.value, access.at.strides)) for access in stage.accesses)
        slab, strides = matmul.slab_for(n, stage.target.dtype), (left[-3], left[-1], right[-1], right[-2])
        rows, inner = stage.left_loops or ((), ())
        if stage.left_loops:
            strides = (0, 0, *strides[2:])
        sizes = matmul.Sizes(m, n, k, slab, *strides, blocking.group_columns or n, len(batch), len(rows), len(inner))
        loops = [*reversed(list(zip(batch, result, left, right))), *rows[::-1], *inner[::-1]]
        return [*sizes, *(self.value(word) for loop in loops for word in loop)]


def _bound(region: Region, body: Schedule, places: _Places) -> _Places:
    """The places of a body's inputs and outputs, which are tensors of the schedule around it."""
    pairs = zip((*body.inputs, *body.outputs), (*region.operands, *region.targets), strict=True)
    return {inner: places[outer] for inner, outer in pairs}


def _with_work(kernel: Kernel, places: _Places) -> list[Stage]:
    """The stages, less the copies of a tensor onto itself."""
    return [
        stage
        for stage in kernel.stages
        if not (isinstance(stage, Nest) and stage.is_copy and places[stage.target] == places[stage.reads[0].tensor])
    ]
