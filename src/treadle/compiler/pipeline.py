"""The compiler's passes in order, and the schedule that they produce."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from treadle.compiler.fusion import choose_stored
from treadle.compiler.lowering.lowering import PlanBody, lower, tensor_for
from treadle.compiler.lowering.nests import copy_nest
from treadle.compiler.memory.buffers import Timeline, propose_overwrites, share_buffers
from treadle.compiler.passes.conv_lowering import has_convolutions, without_convolutions
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.schedule.grouping import Grouping, Kernel, group_stages, order_stages
from treadle.compiler.stages.stage import Nest, Stage, Tensor
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Node
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.sizes import hint
from treadle.primitives.views import broadcast, reshape
from treadle.rewrites.nested import Pairs

#: A buffer no larger than this is as good as free to copy.
SMALL_BYTES = 64 << 10


@dataclass(eq=False)
class Schedule:
    """Kernels to run in order, and where their tensors live. It names no backend."""

    graph: Graph  # as simplified
    kernels: list[Kernel]
    inputs: list[Tensor]
    outputs: list[Tensor]  # the buffers that a call fills
    results: list[int]  # for each output of the graph, its place among `inputs` and then `outputs`
    homes: dict[Tensor, Tensor]  # tensors that live in the memory of another
    donors: dict[int, int]  # for some outputs, an input whose buffer they may be given
    lifetimes: dict[Tensor, tuple[int, int]]  # the first and last kernel of each temporary that has no home
    local: set[Tensor]  # the temporaries of which a kernel needs only one block at a time
    spans: list[tuple[int, int]]  # the first and last kernel to touch each output
    #: The outputs that are refs which a donor saves no copying, or next to none.
    replaceable: set[int]
    #: In a loop's body, the carries that cannot be updated in place, each with the output that holds its new value.
    #: The last kernels copy them back, which a backend can spare by exchanging the two on every other step.
    copied_back: dict[Tensor, Tensor] = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        return [stage for kernel in self.kernels for stage in kernel.stages]

    def home_of(self, tensor: Tensor) -> Tensor:
        while tensor in self.homes:
            tensor = self.homes[tensor]
        return tensor

    def protect_refs(self, before: int) -> None:
        """Keep the old values of the refs that are written before this kernel, where that is cheap."""
        for slot in self.replaceable:
            if self.spans[slot][0] < before:
                self.donors.pop(slot, None)


def draft_of(
    graph: Graph,
    updates: Pairs,
    donatable: Collection[int],
    atomic: bool,
    grouping: Grouping,
    finish_body: Callable[[Draft], Schedule] = lambda body: body.finished(),
) -> Draft:
    """Begin to plan a graph, whose `donatable` inputs the caller may have no further use for."""
    graph = simplify(graph)
    if has_convolutions(graph):
        graph = simplify(without_convolutions(graph))

    def plan_body(body: Graph, updates: Pairs) -> Schedule:
        return _with_updates_in_place(
            finish_body(Draft(body, updates, (), plan_body, grouping, is_nested=True)), updates
        )

    # Where a failure spoils every output, none of them may simply be an input.
    return Draft(graph, updates, donatable, plan_body, grouping, forwards=not (atomic and graph.can_fail))


def _with_updates_in_place(schedule: Schedule, updates: Pairs) -> Schedule:
    """In the body of a loop or a branch, each update must end up in the memory of its input."""
    end = len(schedule.kernels)
    for new, old in updates:
        slot, carried = schedule.results[new] - len(schedule.inputs), schedule.inputs[old]
        tensor = schedule.outputs[slot]
        if slot in schedule.donors or tensor.size == 0:
            schedule.homes[tensor] = carried
        else:
            stage = copy_nest(schedule.graph.outputs[new], carried, tensor)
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
        grouping: Grouping,
        *,
        forwards: bool = False,
        is_nested: bool = False,
    ) -> None:
        """If it `forwards`, an output that is an input needs no buffer of its own."""
        values = _output_values(graph, {new for new, _ in updates} if forwards else range(len(graph.outputs)))
        tensors = {node: tensor_for(node) for node in (*graph.inputs, *values)}
        computed = list(tensors)[len(graph.inputs) :]
        self.graph, self.grouping, self.is_nested = graph, grouping, is_nested
        self.inputs, self.outputs = [tensors[node] for node in graph.inputs], [tensors[node] for node in computed]
        self.external = {*self.inputs, *self.outputs}
        self.returned = [tensors[node] for node in values]
        #: From the new value of each ref to its old one.
        self.refs = {self.returned[new]: self.inputs[old] for new, old in updates}
        reserved = {*self.returned, *self.refs.values()}
        self.spare = [self.inputs[position] for position in donatable if self.inputs[position] not in reserved]

        stages = lower(choose_stored(Graph(graph.inputs, values), computed), tensors, plan_body)
        self._wishes = _, overwrites, late = self._overwrites(stages)
        self.stages = order_stages(stages, overwrites, late)

    def _overwrites(self, stages: Sequence[Stage]) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor], set[Tensor]]:
        """What tensors would best be written over, the same with the refs, and the tensors that end up in refs."""
        returned = set(self.returned)
        refs_in_place = {new: old for new, old in self.refs.items() if old not in returned}
        kept = returned.union(self.inputs).difference(self.spare, refs_in_place.values())
        proposed = propose_overwrites(stages, returned.difference(self.refs), kept, set(self.spare))
        return proposed, refs_in_place | proposed, _chains(refs_in_place | proposed, self.refs)

    def finished(self, chosen: Sequence[Stage] | None = None) -> Schedule:
        """Stages that were `chosen` in place of the draft's own are kept strictly in their order."""
        stages, inputs, outputs, refs = chosen or self.stages, self.inputs, self.outputs, self.refs
        proposed, overwrites, late = self._overwrites(stages) if chosen else self._wishes
        kernels = group_stages(stages, overwrites, late, self.grouping, keeps_order=bool(chosen))
        timeline = Timeline(kernels)
        homes, donors = share_buffers(timeline, proposed, set(inputs), outputs, refs, self.spare)

        places = {tensor: place for place, tensor in enumerate((*inputs, *outputs))}
        lifetimes = {tensor: timeline.span(tensor) for tensor in timeline.touches}
        for tensor, home in homes.items():
            lifetimes[home] = (min(lifetimes[home][0], lifetimes.pop(tensor)[0]), lifetimes[home][1])
        temporaries = {tensor: span for tensor, span in lifetimes.items() if tensor not in places}
        local = {tensor for tensor, (first, last) in temporaries.items() if first == last}
        copies = {homes.get(s.target, s.target) for s in stages if isinstance(s, Nest) and s.is_copy}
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
        )
        checks = [number for number, kernel in enumerate(kernels) if any(stage.can_fail for stage in kernel.stages)]
        if checks and not self.is_nested:
            schedule.protect_refs(before=checks[-1] + 1)
        return schedule


def _output_values(graph: Graph, exclusive: Collection[int]) -> list[Node]:
    """The node whose buffer each output is. Each `exclusive` one gets a buffer to itself."""
    values = [node.inputs[0] if node.op is reshape else node for node in graph.outputs]
    taken = {*graph.inputs, *(node for position, node in enumerate(values) if position not in exclusive)}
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
