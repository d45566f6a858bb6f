"""The compiler's passes in order, and the schedule that they produce."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from treadle.compiler.buffers import Timeline, propose_overwrites, share_buffers
from treadle.compiler.kernels import Kernel, group_stages, order_stages
from treadle.compiler.lowering import lower, tensor_for
from treadle.compiler.placement import choose_stored
from treadle.compiler.simplify import simplify
from treadle.compiler.stages import Nest, Tensor
from treadle.ir.graph import Graph
from treadle.ir.node import Node
from treadle.ir.scope import Scope, entered
from treadle.primitives.views import broadcast, reshape
from treadle.rewrites.call import Updates


@dataclass(frozen=True, eq=False)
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
    replaced_refs: set[int]  # the outputs that are refs written whole, for which a donor only saves memory
    spans: list[tuple[int, int]]  # the first and last kernel to touch each output


def compile_graph(graph: Graph, updates: Updates = (), donatable: Collection[int] = ()) -> Schedule:
    """Plan a graph, whose `donatable` inputs the caller may have no further use for."""
    graph = simplify(graph)
    values = _output_values(graph, updates)
    tensors = {node: tensor_for(node) for node in (*graph.inputs, *values)}
    computed = list(tensors)[len(graph.inputs) :]
    inputs = [tensors[node] for node in graph.inputs]
    outputs = [tensors[node] for node in computed]
    stages = lower(choose_stored(Graph(graph.inputs, values), computed), tensors)

    returned = {tensors[node] for node in values}
    refs = {tensors[values[new]]: inputs[old] for new, old in updates}
    reserved = returned.union(refs.values())
    spare = [inputs[position] for position in donatable if inputs[position] not in reserved]
    refs_in_place = {new: old for new, old in refs.items() if old not in returned}
    kept = returned.union(inputs).difference(spare, refs_in_place.values())
    proposed = propose_overwrites(stages, returned.difference(refs), kept, set(spare))
    overwrites = refs_in_place | proposed
    late = _chains(overwrites, refs)

    kernels = group_stages(order_stages(stages, overwrites, late), overwrites, late)
    timeline = Timeline(kernels)
    homes, donors = share_buffers(timeline, proposed, set(inputs), outputs, refs, spare)
    donors = {new: old for new, old in donors.items() if old not in returned}

    places = {tensor: place for place, tensor in enumerate((*inputs, *outputs))}
    lifetimes = {tensor: timeline.span(tensor) for tensor in timeline.touches}
    for tensor, home in homes.items():
        lifetimes[home] = (min(lifetimes[home][0], lifetimes.pop(tensor)[0]), lifetimes[home][1])
    copied = {
        homes.get(s.target, s.target)
        for s in stages
        if isinstance(s, Nest) and s.is_copy and s.reads[0].tensor in refs_in_place.values()
    }
    replaced = refs.keys() - copied
    last_check = max((k for k, kernel in enumerate(kernels) if any(s.can_fail for s in kernel.stages)), default=-1)
    donors = {
        new: old
        for new, old in donors.items()
        if new not in replaced or lifetimes.get(new, (last_check + 1,))[0] > last_check
    }
    shared = set(homes.values())
    temporaries = {tensor: span for tensor, span in lifetimes.items() if tensor not in places}
    return Schedule(
        graph,
        kernels,
        inputs,
        outputs,
        [places[tensors[node]] for node in values],
        homes,
        {places[new] - len(inputs): places[old] for new, old in donors.items()},
        temporaries,
        {tensor for tensor, (first, last) in temporaries.items() if first == last and tensor not in shared},
        {places[new] - len(inputs) for new in replaced},
        [lifetimes.get(tensor, (len(kernels), -1)) for tensor in outputs],
    )


def _output_values(graph: Graph, updates: Updates) -> list[Node]:
    """The node whose buffer each output is. The new value of a ref gets a buffer to itself."""
    values = [node.inputs[0] if node.op is reshape else node for node in graph.outputs]
    updated = {new for new, _ in updates}
    taken = {*graph.inputs, *(node for position, node in enumerate(values) if position not in updated)}
    for position in sorted(updated):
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
