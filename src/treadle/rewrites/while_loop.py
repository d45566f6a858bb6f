"""`while`, and what it shares with `scan`: a body that takes constants and then carries, and returns carries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from treadle.ir.dtypes import bool_, is_inexact
from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import Graph, build_graph, has_effect, reachable, replay
from treadle.ir.graph.node import NDArray, Node, Type
from treadle.ir.loops.language import StageBuilder
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.sizes import Size
from treadle.ir.trace import extract
from treadle.primitives.checks import clamp
from treadle.primitives.elementwise import select
from treadle.primitives.indexing import scatter_chain
from treadle.primitives.logic import and_
from treadle.primitives.reductions import reduce_max
from treadle.primitives.views import reshape, stop_gradient, with_batch
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.derived import or_zeros, scatter_by, types_of, union, with_tangents
from treadle.rewrites.guarding import guarded, scattered_if
from treadle.rewrites.nested import Nested, Pullback, Run

Mask = tuple[bool, ...]


def spread_over_carries(marked: Mask, first: int, count: int, outputs_of: Callable[[Mask], Sequence[bool]]) -> Mask:
    """Propagate marks through the body to the `count` carries that begin at `first`, to a fixed point."""
    while True:
        carries = union(marked[first : first + count], outputs_of(marked)[:count])
        if carries == marked[first : first + count]:
            return marked
        marked = (*marked[:first], *carries, *marked[first + count :])


def interleaved_tangents(body: Graph, active: Mask, groups: Sequence[int], carries: int) -> tuple[Graph, Mask]:
    """The body with tangents, each right after its group of inputs or outputs, and which outputs have one."""
    forced = active[groups[0] : groups[0] + carries] + (False,) * (len(body.outputs) - carries)
    graph, nonzero = with_tangents(body, active, forced)
    inputs = grouped(graph.inputs[: len(active)], scatter_by(active, graph.inputs[len(active) :]), groups)
    tangents = scatter_by(nonzero, graph.outputs[len(nonzero) :])
    return Graph(inputs, grouped(graph.outputs[: len(nonzero)], tangents, [carries])), nonzero


def grouped(values: Sequence[Node], tangents: Sequence[Node | None], groups: Sequence[int]) -> list[Node]:
    """Each group of values followed by its tangents. `groups` has their sizes, and the rest form a last group."""
    nodes, start = [], 0
    for size in (*groups, len(values) - sum(groups)):
        nodes += [*values[start : start + size], *filter(None, tangents[start : start + size])]
        start += size
    return nodes


def ungrouped(results: Sequence[Node], nonzero: Mask, carries: int) -> tuple[list[Node], list[Node | None]]:
    """The values and the tangents among a loop's results."""
    second = carries + sum(nonzero[:carries])
    third = second + len(nonzero) - carries
    values, tangents = [*results[:carries], *results[second:third]], [*results[carries:second], *results[third:]]
    return values, scatter_by(nonzero, tangents)


def invariants(body: Graph, constants: int) -> set[Node]:
    """The values that are the same in every step, and can be computed outside the loop."""
    found = set(body.inputs[:constants])
    for node in body.body:
        if found.issuperset(node.inputs) and not has_effect(node) and node.op is not clamp:  # whose range must be seen
            found.add(node)
    return found


def hoisted(body: Graph, inputs: Sequence[Node], constants: int) -> tuple[Graph, list[Node], int]:
    """Record, outside the loop, the work that is the same in every step. Its results become constants."""
    invariant, from_data = invariants(body, constants), set(body.inputs[:constants])
    for node in body.body:
        if not from_data.isdisjoint(node.inputs):
            from_data.add(node)
    # Views, and what is made of literals alone, cost nothing where they are.
    worthwhile = {node for node in invariant & from_data if not node.op.is_view}
    varying = body.inputs[constants:]
    inner, outer = extract(varying, body.outputs, lambda node: node not in worthwhile)
    moved = Graph(body.inputs[:constants], outer)
    graph = Graph([*inner.inputs[len(varying) :], *inner.inputs[: len(varying)]], inner.outputs)
    with entered(Scope()):  # the compiler's graphs have their names in full
        return graph, [*replay(moved, inputs[:constants]), *inputs[constants:]], len(outer)


class While(Nested):
    """Runs the body for as long as the first carry, a boolean, is true.

    The `shared` carries do not split by lane under `vmap`. `trips` is the number of steps, if it is known.
    """

    attr_names = ("body", "constants", "shared", "trips")
    has_effect = True  # it may never end
    takes_wide_cotangents = True

    def __init__(self, name: str) -> None:
        self.name = name

    def infer_results(
        self, inputs: Sequence[Node], body: Graph, constants: int, shared: tuple[int, ...], trips: Size | None
    ) -> list[Type]:
        carries = types_of(inputs[constants:])
        if not 0 <= constants < len(inputs) or not all(0 < position < len(carries) for position in shared):
            raise ShapeError(f"while cannot find {constants} constants and the carries {shared} among its operands.")
        if types_of(body.inputs) != types_of(inputs) or types_of(body.outputs) != carries or carries[0] != ((), bool_):
            raise ShapeError("while needs a body that takes its operands and returns its carries, a boolean first.")
        return carries

    def reference(self, node: Node, run: Run, *operands: NDArray) -> list[NDArray]:
        body, constants, *_ = node.attrs
        carries = list(operands[constants:])
        while carries[0]:
            carries = run(body, [*operands[:constants], *carries])
        return carries

    def body_names(self, number: int) -> tuple[str, ...]:
        return ("while",)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        first = node.attrs[1]
        return self.apply([*inputs[:first], and_(inputs[first], active), *inputs[first + 1 :]], *node.attrs)

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        body, constants, shared, trips = node.attrs
        carries, given = len(inputs) - constants, tuple(tangent is not None for tangent in tangents)
        active = spread_over_carries(given, constants, carries, lambda mask: with_tangents(body, mask)[1])
        graph, nonzero = interleaved_tangents(body, active, [constants], carries)
        operands = grouped(inputs, scatter_by(active, or_zeros(tangents, inputs, active)), [constants])
        results = self.apply(operands, graph, constants + sum(active[:constants]), shared, trips)
        return ungrouped(results, nonzero, carries)

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        from treadle.rewrites.revolve import Revolve  # imported late: that module imports this one

        reversal = Revolve(node, inputs, active, wanted)
        return reversal.results, reversal.pullback

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        body, constants, shared, trips = node.attrs
        carries = len(inputs) - constants

        def settle(graph: Graph) -> Mask:
            return spread_over_carries(mapped, constants, carries, lambda mask: batched_graph(graph, mask, size)[1])

        lanes_differ = settle(body)[constants]
        if lanes_differ:
            body = build_graph(types_of(body.inputs), lambda xs: _step_if_running(node, xs))
        settled = settle(body)
        operands = [with_batch(x, m, size) if s else x for x, m, s in zip(inputs, mapped, settled)]
        graph = batched_graph(body, settled, size, settled[constants:])[0]
        if not lanes_differ:
            return list(zip(self.apply(operands, graph, constants, shared, trips), settled[constants:]))

        def until_all_stop(xs: list[Node]) -> list[Node]:
            results = replay(graph, [*xs[:constants], *xs[constants + 1 :]])
            return [_any(results[0]), *results]

        operands.insert(constants, _any(operands[constants]))
        outer = build_graph(types_of(operands), until_all_stop)
        results = self.apply(operands, outer, constants, tuple(position + 1 for position in shared), None)
        return list(zip(results[1:], settled[constants:]))

    def carried(self, node: Node) -> dict[int, int]:
        return dict(enumerate(range(node.attrs[1], len(node.inputs))))

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        body, constants, _, trips = attrs

        def needed(mask: Mask) -> list[bool]:
            found = set(reachable(compress(body.outputs, mask), lambda node: True))
            return [carry in found for carry in body.inputs[constants:]]

        live = spread_over_carries((True, *used[1:]), 0, len(used), needed)
        kept = (True,) * constants + live
        graph = Graph(list(compress(body.inputs, kept)), list(compress(body.outputs, live)))
        graph, operands, constants = hoisted(graph, list(compress(inputs, kept)), constants)
        return scatter_by(live, self.apply(operands, graph, constants, (), trips))

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        body, constants, _, trips = node.attrs
        lowering.loop(node, body, constants, trips, self is independent_steps)


while_ = While("while")
#: For the compiler alone: a loop whose second carry counts steps that may run in any order.
independent_steps = While("grid")


def _step_if_running(loop: Node, operands: list[Node]) -> list[Node]:
    """One lane's step, which changes nothing once that lane has stopped."""
    body, constants, shared, _ = loop.attrs
    running = operands[constants]

    # The step that a stopped lane does not take may have derivatives of NaN, which must not reach its carries.
    shielded = [
        select(running, x, stop_gradient(x)) if is_inexact(x.dtype) and position not in shared else x
        for position, x in enumerate(operands[constants:])
    ]

    def chosen(new: Node, seen: Node, old: Node) -> Node:
        base, chain = scatter_chain(new)
        return scattered_if(running, old, chain) if base is seen else select(running, new, old)

    steps = enumerate(zip(guarded(body, [*operands[:constants], *shielded], running), shielded, operands[constants:]))
    return [values[0] if position in shared else chosen(*values) for position, values in steps]


def _any(flags: Node) -> Node:
    return reshape(reduce_max(flags, [0]), ())
