"""What the backends that follow a schedule have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.explain import explain
from treadle.compiler.pipeline import draft_of
from treadle.compiler.stages.counts import Measure, typical
from treadle.compiler.stages.kernel import SMALL_BYTES, Schedule
from treadle.compiler.stages.nest import Nest
from treadle.compiler.steps.planner import Planner
from treadle.compiler.steps.steps import Place, Steps
from treadle.compiler.sublinear import plan_for_memory
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.instances import node_with_sizes
from treadle.ir.graph.node import Bundle, NDArray, Node, Type
from treadle.ir.shapes.sizes import Size, hint, resolve
from treadle.rewrites.interpreter import run_node
from treadle.runtime.backend import Backend, Executable, Options

#: About 50 ms on one core.
SHORT_CYCLES = 150_000_000


class ScheduledBackend(Backend):
    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def trial_planner(self, measure: Measure) -> Planner:
        """A planner that only lays out memory."""

    @abstractmethod
    def assemble(self, schedule: Schedule, options: Options) -> Executable: ...

    def compile(self, graph: Graph, options: Options) -> Executable:
        schedule = self.schedule(graph, options)
        executable = self.assemble(schedule, options)
        executable.prologues = [(position, self._prologue(body)) for position, body in schedule.prologues]
        return executable

    def _prologue(self, graph: Graph) -> Executable:
        return graph.derive(self, lambda: self.compile(graph, Options(specialize=False)))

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


class ScheduledExecutable(Executable):
    def __init__(self, schedule: Schedule, options: Options) -> None:
        self.schedule = schedule = replace(schedule, donors=dict(schedule.donors))
        self.graph, self.options, self.results, self.sizes = schedule.graph, options, schedule.results, options.sizes
        self.output_bytes = [self.value(tensor.nbytes) for tensor in schedule.outputs]
        self.last_phase = self._last_phase()
        schedule.protect_refs(before=self.last_phase)
        # An interrupt can make results pending again only while their inputs are intact. So donation is declined for
        # lazy work, which may hold the only copy of a model's state, and for small buffers.
        # A small ref must also outlast a check that fails.
        checked = max((number for number, kernel in enumerate(schedule.kernels) if kernel.can_fail), default=-1)
        refs = {schedule.results[new] - len(schedule.inputs) for new, _ in options.updates}
        self._donors_if_large: dict[int, int] = {}
        self._donors_always: dict[int, int] = {}
        for slot, donor in schedule.donors.items():
            first = schedule.spans[slot][0]
            if first >= self.last_phase and not (slot in refs and first <= checked):
                self._donors_always[slot] = donor
            elif options.atomic:
                self._donors_if_large[slot] = donor
        self._choose_donors()

    def _choose_donors(self) -> None:
        """Decides by the present `output_bytes`, which a dynamic call changes."""
        self.donors = self._donors_always
        if self._donors_if_large:
            sizes = self.output_bytes
            self.donors = self.donors | {x: y for x, y in self._donors_if_large.items() if sizes[x] > SMALL_BYTES}

    def value(self, size: Size) -> int:
        return resolve(size, self.sizes)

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

    def explain(self, code: str | None) -> str:
        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        summary = explain(self.schedule, self.value, self.workspace_bytes, self.peak_memory)
        return f"at {sizes}\n{summary}" if sizes else summary

    def host_types(self, node: Node) -> tuple[list[Type], list[Type]]:
        """The types of what a host step writes, and of what it reads."""
        written = node.types if isinstance(node, Bundle) else [node.type]
        first, second = (
            [Type(tuple(map(self.value, shape)), dtype) for shape, dtype in types]
            for types in (written, [x.type for x in node.inputs])
        )
        return first, second

    def host_results(self, node: Node, operands: Sequence[NDArray]) -> list[NDArray]:
        return run_node(node_with_sizes(node, self.sizes) if self.sizes else node, operands)
