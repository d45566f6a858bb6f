"""The compiler's passes in order, from a graph to a schedule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.fusion import choose_stored
from treadle.compiler.lowering.lowering import Lowering, PlanBody
from treadle.compiler.machine import Machine
from treadle.compiler.memory.buffers import Timeline, propose_overwrites, share_buffers
from treadle.compiler.passes.algorithms import choose_algorithms
from treadle.compiler.passes.byte_products import with_byte_products
from treadle.compiler.passes.gemm_operands import with_gemm_operands
from treadle.compiler.passes.prologue import Prologue, split_prologues
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.unrolling import with_unrolled_loops
from treadle.compiler.schedule.components import with_components_as_scalars
from treadle.compiler.schedule.grouping import group_stages, order_stages
from treadle.compiler.schedule.joining import scalarized
from treadle.compiler.schedule.loops import MAX_RESULTS, schedule_nest, with_walk
from treadle.compiler.schedule.prefetching import prefetch_next_blocks
from treadle.compiler.schedule.siblings import join_siblings
from treadle.compiler.stages.kernel import SMALL_BYTES, Kernel, Schedule
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Access, Index, Stage, Tensor
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.sizes import hint
from treadle.primitives.elementwise import add
from treadle.primitives.views import broadcast, reshape
from treadle.rewrites.nested import Pairs


def draft_of(
    graph: Graph,
    updates: Pairs,
    donatable: Collection[int],
    atomic: bool,
    backend: Capabilities,
    constants: Collection[int] = (),
    finish_body: Callable[[Draft], Schedule] = lambda body: body.finished(),
) -> Draft:
    """Begin to plan a graph, whose `donatable` inputs the caller may have no further use for.

    Its `constants` are the inputs that should be the same in the next call. The caller must run their prologues.
    """
    graph = with_byte_products(choose_algorithms(simplify(graph), backend), backend)
    graph = with_gemm_operands(graph, backend, constants)
    graph = with_unrolled_loops(graph, backend.machine)
    graph, prologues = split_prologues(graph, constants)
    plan_body = _BodyPlanner(backend, finish_body)
    # If a failed check must fail every output, no output may alias an input.
    forwards = not (atomic and graph.can_fail)
    return Draft(graph, updates, donatable, plan_body, backend, prologues=prologues, forwards=forwards)


@dataclass(frozen=True)
class _BodyPlanner:
    """The `PlanBody` for loops and branches."""

    backend: Capabilities
    finish: Callable[[Draft], Schedule]

    def __call__(self, body: Graph, updates: Pairs) -> Schedule:
        schedule = self.finish(Draft(body, updates, (), self, self.backend, is_nested=True))
        return _with_updates_in_place(schedule, updates, self.backend.machine)


def _with_updates_in_place(schedule: Schedule, updates: Pairs, machine: Machine) -> Schedule:
    """The schedule of a loop's or a branch's body, with each update made to end in the buffer of its input."""
    end = len(schedule.kernels)
    for new, old in updates:
        slot, carried = schedule.results[new] - len(schedule.inputs), schedule.inputs[old]
        tensor = schedule.outputs[slot]
        if slot in schedule.donors or tensor.size == 0:
            schedule.homes[tensor] = carried
        else:
            ends = (Access(end, Index((1,))) for end in (carried, tensor))
            stage = Nest.copying(schedule.graph.outputs[new], (tensor.size,), *ends)
            if isinstance(tensor.size, int) and tensor.size <= MAX_RESULTS and not machine.is_simt:
                stage = scalarized(stage, 0, tensor.size)
            stage = with_walk(stage, machine)
            schedule.kernels.append(Kernel(stage.rows, [stage]))
            schedule.lifetimes[tensor] = (0, end + len(updates))
            schedule.copied_back[carried] = tensor
    return schedule


class Draft:
    """A simplified graph as stages in order, which are yet to be grouped and given memory."""

    def __init__(
        self,
        graph: Graph,
        updates: Pairs,
        donatable: Collection[int],
        plan_body: PlanBody,
        backend: Capabilities,
        *,
        prologues: Sequence[Prologue] = (),
        forwards: bool = False,
        is_nested: bool = False,
    ) -> None:
        """With `forwards`, an output that is an input needs no buffer of its own."""
        exclusive = {new for new, _ in updates} if forwards else range(len(graph.outputs))
        values = _output_values(graph, exclusive, _counters(graph, updates))
        tensors = {node: Tensor.for_node(node) for node in (*graph.inputs, *values)}
        computed = list(tensors)[len(graph.inputs) :]
        self.graph, self.backend, self.prologues, self.is_nested = graph, backend, prologues, is_nested
        self.inputs, self.outputs = [tensors[node] for node in graph.inputs], [tensors[node] for node in computed]
        self.external = {*self.inputs, *self.outputs}
        self.returned = [tensors[node] for node in values]
        #: Maps the new value of each ref to its old one.
        self.refs = {self.returned[new]: self.inputs[old] for new, old in updates}
        reserved = {*self.returned, *self.refs.values()}
        self.spare = [self.inputs[position] for position in donatable if self.inputs[position] not in reserved]

        routines = {op: routine.lower for op, routine in backend.routines.items()}
        stored = choose_stored(Graph(graph.inputs, values), computed)
        lowered = Lowering(stored, tensors, routines, plan_body).run()
        if not backend.machine.is_simt:  # where a short axis wastes no lanes
            _, overwrites, late = self._overwrites(lowered)
            late = set() if is_nested else late  # which must follow every check
            lowered = with_components_as_scalars(lowered, self.external, overwrites, late, in_loop=is_nested)
        stages: list[Stage] = []
        passes = Counter(x.tensor for stage in lowered for x in stage.reads if not x.at.loaded)
        read_once = {tensor for tensor in self.inputs if passes[tensor] == 1}
        for stage in lowered:
            stages += schedule_nest(stage, backend.machine, read_once) if isinstance(stage, Nest) else [stage]
        self._wishes = _, overwrites, late = self._overwrites(stages)
        self.stages = order_stages(stages, overwrites, late, backend.machine)

    def _overwrites(self, stages: Sequence[Stage]) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor], set[Tensor]]:
        """The proposed reuses of buffers, the same plus the refs' updates, and the tensors that end up in refs."""
        returned = set(self.returned)
        refs_in_place = {new: old for new, old in self.refs.items() if old not in returned}
        kept = returned.union(self.inputs).difference(self.spare, refs_in_place.values())
        proposed = propose_overwrites(stages, returned.difference(self.refs), kept, set(self.spare))
        return proposed, refs_in_place | proposed, _chains(refs_in_place | proposed, self.refs)

    def finished(self, chosen: Sequence[Stage] | None = None) -> Schedule:
        """Group the stages and plan their memory. `chosen` stages replace the draft's, and keep their exact order."""
        stages, inputs, outputs, refs = chosen or self.stages, self.inputs, self.outputs, self.refs
        proposed, overwrites, late = self._overwrites(stages) if chosen else self._wishes
        kernels = group_stages(stages, overwrites, late, self.backend.should_fuse, keeps_order=bool(chosen))
        timeline = Timeline(kernels)
        homes, donors = share_buffers(timeline, proposed, set(inputs), outputs, refs, self.spare)

        places = {tensor: place for place, tensor in enumerate((*inputs, *outputs))}
        lifetimes = {tensor: timeline.span(tensor) for tensor in timeline.touches}
        for tensor, home in homes.items():
            lifetimes[home] = (min(lifetimes[home][0], lifetimes.pop(tensor)[0]), lifetimes[home][1])
        temporaries = {tensor: span for tensor, span in lifetimes.items() if tensor not in places}
        local = {x for x, (first, last) in temporaries.items() if first == last and kernels[first].divides(x)}
        copies = {homes.get(s.target, s.target) for s in stages if s.is_copy}
        patched = {new for new in refs if new in copies and hint(new.nbytes) > SMALL_BYTES}
        returned = set(self.returned)
        schedule = Schedule(
            self.graph,
            kernels,
            inputs,
            outputs,
            [places[tensor] for tensor in self.returned],
            homes,
            {places[new] - len(inputs): places[old] for new, old in donors.items() if old not in returned},
            temporaries,
            local.difference(homes.values()),
            [lifetimes.get(tensor, (len(kernels), -1)) for tensor in outputs],
            {places[new] - len(inputs) for new in refs if new not in patched},
            self.prologues,
        )
        checks = [number for number, kernel in enumerate(kernels) if kernel.can_fail]
        if checks and not self.is_nested:
            schedule.protect_refs(before=checks[-1] + 1)
        if not self.backend.machine.is_simt:
            join_siblings(schedule, self.backend.machine)
            for kernel in kernels:
                prefetch_next_blocks(kernel, self.backend.machine)
        return schedule


def _counters(graph: Graph, updates: Pairs) -> list[Node]:
    """The updates of the form `i + 1`. A stage that read both `i` and `i + 1` would prevent an update in place."""
    pairs = ((graph.outputs[new], graph.inputs[old]) for new, old in updates)
    return [x for x, old in pairs if x.op is add and not x.shape and x.inputs[0] is old and x.inputs[1].op is constant]


def _output_values(graph: Graph, exclusive: Collection[int], apart: Collection[Node]) -> list[Node]:
    """The node whose buffer each output is. Each `exclusive` one gets a buffer to itself.

    The other readers of the nodes that are `apart` do not use that buffer.
    """
    values = [node.inputs[0] if node.op is reshape else node for node in graph.outputs]
    taken = {*graph.inputs, *apart, *(node for position, node in enumerate(values) if position not in exclusive)}
    for position in sorted(exclusive):
        node = values[position]
        if node in taken:
            with entered(Scope(node.scope.names, source=node.origin)):
                values[position] = broadcast.bind([node], node.shape)
        taken.add(node)
    return values


def _chains(overwrites: dict[Tensor, Tensor], ends: Iterable[Tensor]) -> set[Tensor]:
    """The `ends`, and every tensor that they would be written over, however indirectly."""
    found: set[Tensor] = set()
    for end in ends:
        tensor: Tensor | None = end
        while tensor is not None and tensor not in found:
            found.add(tensor)
            tensor = overwrites.get(tensor)
    return found
