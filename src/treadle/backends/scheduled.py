"""What the backends that follow a schedule have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

from treadle.backends.compiled import SHORT_CYCLES, CompiledExecutable
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.explain import explain
from treadle.compiler.memory_search import plan_for_memory
from treadle.compiler.pipeline import draft_of
from treadle.compiler.stages.counts import Measure, typical
from treadle.compiler.stages.kernel import SMALL_BYTES, Schedule
from treadle.compiler.stages.nest import Nest
from treadle.compiler.steps.planner import Planner
from treadle.compiler.steps.steps import Place, Steps
from treadle.ir.graph.graph import Graph
from treadle.ir.shapes.sizes import hint
from treadle.runtime.backend import Options


class Scheduler(ABC):
    """Makes schedules for one machine."""

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def trial_planner(self, measure: Measure) -> Planner:
        """A planner that only lays out memory."""

    def schedule(self, graph: Graph, options: Options) -> Schedule:
        backend = self.capabilities
        if options.sublinear:  # memory comes first
            backend = backend._replace(machine=replace(backend.machine, max_packed_bytes=0))
        draft = partial(
            draft_of,
            updates=options.updates,
            donatable=options.donatable,
            atomic=options.atomic,
            backend=backend,
            constants=options.constants,
        )
        if options.sublinear:
            return plan_for_memory(graph, options.sublinear, draft, partial(self._peak_memory, options))
        if options.sizes:
            return graph.derive(("schedule", self, options.updates), lambda: draft(graph).finished())
        return draft(graph).finished()

    def _peak_memory(self, options: Options, schedule: Schedule) -> int:
        trial, planner = ScheduledExecutable(schedule, options), self.trial_planner(hint)
        trial.planned(planner)
        trial.workspace_bytes = typical(planner.workspace_bytes)
        return trial.peak_memory


class ScheduledExecutable(CompiledExecutable):
    def __init__(self, schedule: Schedule, options: Options) -> None:
        self.schedule = schedule = replace(schedule, donors=dict(schedule.donors))
        self.options, self.sizes = options, options.sizes
        self.input_count, self.results = len(schedule.inputs), schedule.results
        self.output_bytes = [self.value(tensor.nbytes) for tensor in schedule.outputs]
        self.last_phase = self._last_phase()
        schedule.protect_refs(before=self.last_phase)
        # An interrupt can make results pending again only while their inputs are intact. So donation is declined for
        # lazy work, which may hold the only copy of a model's state, and for small buffers.
        # A small ref must also outlast a check that fails.
        checked = max((number for number, kernel in enumerate(schedule.kernels) if kernel.can_fail), default=-1)
        refs = {schedule.results[new] - len(schedule.inputs) for new, _ in options.updates}
        offers = []
        for slot, donor in schedule.donors.items():
            first = schedule.spans[slot][0]
            if first >= self.last_phase and not (slot in refs and first <= checked):
                offers.append((slot, donor, -1))
            elif options.atomic:
                offers.append((slot, donor, SMALL_BYTES))
        self.offers = offers
        self.choose_donors()

    def planned(self, planner: Planner) -> list[Steps]:
        """The steps of each kernel. The slots are the inputs, then the outputs, and then the workspace."""
        slots = {tensor: Place(slot) for slot, tensor in enumerate((*self.schedule.inputs, *self.schedule.outputs))}
        return planner.plan(self.schedule, slots, Place(len(slots), planner.reserved_bytes(self.schedule)))

    def _last_phase(self) -> int:
        """The first kernel of the commit phase, which does little but overwrite inputs, and so is not interrupted."""
        overwriting, remaining = {self.schedule.spans[slot][0] for slot in self.schedule.donors}, 0
        for number, kernel in reversed(list(enumerate(self.schedule.kernels))):
            if number not in overwriting or not all(isinstance(stage, Nest) for stage in kernel.stages):
                # Work of a dynamic size may turn out to be long.
                remaining += sum(x.cycles if isinstance(x.cycles, int) else SHORT_CYCLES for x in kernel.stages)
            if remaining >= SHORT_CYCLES:
                return number + 1
        return 0


def explained(schedule: Schedule, executable: CompiledExecutable) -> str:
    sizes = ", ".join(f"{name} = {size}" for name, size in executable.sizes.items())
    summary = explain(schedule, executable.value, executable.workspace_bytes, executable.peak_memory)
    return f"at {sizes}\n{summary}" if sizes else summary
