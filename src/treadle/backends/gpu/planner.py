"""What the GPU decides as a schedule becomes steps. A call's `code` is its stage, which `assembler.py` writes as C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.grouping import MAX_TENSORS, shares_launch
from treadle.backends.gpu.nests import nest_work
from treadle.backends.gpu.routines import ROUTINES
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.memory.arena import ALIGNMENT
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Number, rounded_up, typical
from treadle.compiler.stages.kernel import Kernel, Schedule
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.regions import Host, Loop, within
from treadle.compiler.stages.stage import Stage
from treadle.compiler.steps.planner import LoopFusion, Planner
from treadle.compiler.steps.steps import FAULT_BYTES
from treadle.ir.shapes.sizes import product

#: Its scratch memory is the shared memory for the values that pass between the stages of a kernel.
MACHINE = Machine(is_simt=True, scratch_bytes=16 << 10)
#: The points that one work-group computes of the largest stage in a kernel of several.
_BLOCK_POINTS = 4 * GROUP
#: The most stages in a loop that stays on the device.
_MAX_RESIDENT = 64
#: Drivers count the work-groups of a launch, or even its threads, in 31 bits.
_MAX_GROUPS = (1 << 31) // GROUP - 1


def capabilities() -> Capabilities:
    return Capabilities(MACHINE, {routine.op: routine for routine in ROUTINES}, shares_launch)


def in_blocks(rows: int, wanted: int) -> Blocking:
    """A blocking with at least `wanted` rows for each work-group."""
    return Blocking(rows, max(wanted, -(-rows // _MAX_GROUPS), 1), 1)


class GpuPlanner(Planner):
    """The GPU's planner. Its `measure` must give ints, since the code itself depends on the sizes."""

    double_buffers = False  # the host would have to read the flag at every other step

    def __init__(self, driver: Driver, measure: Any, *, is_trial: bool = False) -> None:
        super().__init__(MACHINE, measure, is_trial=is_trial)
        self.driver, self.value = driver, measure

    def reserved_bytes(self, schedule: Schedule) -> int:
        """A flag and a culprit for each check."""
        checks = sum(len(stage.checked) for stage in within(schedule.stages))
        return typical(rounded_up(FAULT_BYTES * checks, ALIGNMENT))

    def scratch_start(self, kernel: Kernel) -> int:
        return 0  # a routine declares its own shared memory

    def blocking(self, kernel: Kernel) -> Blocking:
        value, nests = self.value, [stage for stage in kernel.stages if isinstance(stage, Nest)]
        if not nests or (len(nests) > 1 and any(nest.collides for nest in nests)):
            return in_blocks(1, 1)
        if len(nests) == 1:
            work = nest_work(nests[0], value, self.driver.threads, is_alone=True)
            return in_blocks(value(work.items), work.share)
        rows, points = value(kernel.rows), max(value(product(nest.extents)) for nest in nests)
        return in_blocks(rows, rows if points <= _BLOCK_POINTS else _BLOCK_POINTS * rows // points)

    def fusion(self, loop: Loop) -> LoopFusion | None:
        """A loop stays on the device if its steps are small, or are independent and enough to go round."""
        stages = list(within(loop.bodies[0].stages))
        if len(stages) > _MAX_RESIDENT or len(loop.accesses) >= MAX_TENSORS:
            return None
        if any(isinstance(stage, Host) for stage in stages):
            return None
        trips, step_cycles, small = self.value(loop.trips or 0), self.value(loop.step_cycles), MACHINE.dispatch_cycles
        if loop.is_parallel and trips and (2 * trips >= self.driver.units or step_cycles <= trips * small):
            return LoopFusion(min(trips, self.driver.groups))
        return LoopFusion() if step_cycles <= small else None

    def describe(self, stage: Stage, blocking: Blocking, is_fused: bool) -> tuple[Stage, Sequence[Number]]:
        return stage, ()
