"""What the CPU decides as a schedule becomes steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from treadle.backends.cpu import routines  # noqa: F401 (by name, so that an import which Ctrl-C cut short is finished)
from treadle.backends.cpu.code import Code
from treadle.backends.cpu.loops.nest_code import describe_nest
from treadle.backends.cpu.routines.registry import ROUTINES
from treadle.backends.cpu.runtime.records import MAX_OPERANDS
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking, Routine
from treadle.compiler.schedule.components import MAX_COMPONENTS
from treadle.compiler.schedule.grouping import shares_cache
from treadle.compiler.stages.counts import Measure, Number, smaller, typical
from treadle.compiler.stages.kernel import Kernel, Schedule
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.regions import Host, Loop, within
from treadle.compiler.stages.stage import Stage
from treadle.compiler.steps.blocking import choose_blocking
from treadle.compiler.steps.layout import Places
from treadle.compiler.steps.planner import LoopFusion, Planner
from treadle.compiler.steps.steps import Place, Steps
from treadle.ir.shapes.sizes import hint

#: The most stages to compile into one loop function.
_MAX_FUSED = 200
#: The share of a program's cycles that is not worth specialising for.
_MINOR_SHARE = 0.03


def capabilities(machine: Machine) -> Capabilities:
    return Capabilities(machine, {routine.op: routine for routine in ROUTINES}, partial(shares_cache, machine))


class CpuPlanner(Planner):
    tiles_time = True
    max_local_bytes = 8 * MAX_COMPONENTS

    def __init__(self, machine: Machine, measure: Measure, *, specialize: bool = True, is_trial: bool = False) -> None:
        """With `specialize`, sizes that are known are built into the code."""
        super().__init__(machine, measure, is_trial=is_trial)
        self.specialize = specialize
        self._minor: set[Stage] = set()

    def plan(self, schedule: Schedule, given: Places, free: Place) -> list[Steps]:
        """The nests that take the least time keep their sizes out of their code, so that they share it."""
        if self.specialize and not self.is_trial:
            cycles = {stage: hint(stage.cycles) for stage in schedule.stages}
            nests = sorted((stage for stage in cycles if isinstance(stage, Nest)), key=cycles.__getitem__)
            budget, spent = _MINOR_SHARE * sum(cycles.values()), accumulate(map(cycles.__getitem__, nests))
            self._minor = {nest for nest, total in zip(nests, spent) if total <= budget}
        return super().plan(schedule, given, free)

    def blocking(self, kernel: Kernel) -> Blocking:
        return choose_blocking(kernel, self.machine, self.measure)

    def fusion(self, loop: Loop) -> LoopFusion | None:
        """Fuse a loop over small tensors, where calling each stage would cost more than the stage does.

        Also fuse one whose steps are independent, of which each thread then runs some from start to end.
        """
        stages = list(within(loop.bodies[0].stages))
        if len(stages) > _MAX_FUSED or len(loop.accesses) >= MAX_OPERANDS - 3:
            return None
        if any(isinstance(stage, Host) for stage in stages):
            return None
        threads, small = self.machine.threads, self.machine.dispatch_cycles
        trips, step_cycles = (typical(self.measure(size)) for size in (loop.trips or 0, loop.step_cycles))
        # With fewer steps than threads, a large step runs faster with all the threads working on it.
        has_enough = trips >= threads or step_cycles <= trips * small
        if loop.is_parallel and has_enough and trips * step_cycles > small:
            return LoopFusion(smaller(self.measure(loop.trips or 0), threads))
        return LoopFusion() if step_cycles <= small else None

    def describe(self, stage: Stage, blocking: Blocking, is_fused: bool) -> tuple[Code, Sequence[Number]]:
        if isinstance(stage, Routine):
            return ROUTINES[type(stage)].describe(stage, self.machine, blocking, self.measure)
        assert isinstance(stage, Nest), f"The CPU has no code for {stage.kind}."
        code, sizes = describe_nest(stage, is_fused or (self.specialize and stage not in self._minor))
        if code.walk.row_axes and not is_fused:  # a call is told which rows to run
            code = code._replace(extents=(None, *code.extents[1:]))
        return code, list(map(self.measure, sizes))
