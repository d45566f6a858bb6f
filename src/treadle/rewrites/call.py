"""Calling a graph: what a jitted function records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import Graph, replay
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import is_being_staged
from treadle.ir.shapes.sizes import Size
from treadle.primitives.lookup import scatter_mark
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.cotangents import widened
from treadle.rewrites.derived import Linearized, scatter_by, with_tangents
from treadle.rewrites.guarding import guarded
from treadle.rewrites.nested import Nested, Pairs, Pullback


class Call(Nested):
    """A call of a graph. `updates` pairs the results and operands that are refs, for buffer planning and rollback."""

    name = "call"
    attr_names = ("body", "updates")
    takes_wide_cotangents = True

    def infer_results(self, inputs: Sequence[Node], body: Graph, updates: Pairs) -> list[Type]:
        expected, given = [x.type for x in body.inputs], [x.type for x in inputs]
        if expected != given:
            raise ShapeError(f"call needs {', '.join(map(str, expected))}, but got {', '.join(map(str, given))}.")
        if any(min(new, old) < 0 or body.outputs[new].type != given[old] for new, old in updates):
            raise ShapeError("call cannot change the shape or dtype of a ref.")
        return [x.type for x in body.outputs]

    def inlined(self, attrs: tuple[Any, ...]) -> Graph:
        return attrs[0]

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        return guarded(node.attrs[0], inputs, active)

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        body, updates = node.attrs
        graph, nonzero = with_tangents(body, tuple(tangent is not None for tangent in tangents))
        results = self.apply([*inputs, *filter(None, tangents)], graph, updates)
        return results[: len(nonzero)], scatter_by(nonzero, results[len(nonzero) :])

    def linearize(
        self, node: Node, inputs: Sequence[Node], active: tuple[bool, ...], wanted: tuple[bool, ...]
    ) -> tuple[list[Node], Pullback]:
        body, updates = node.attrs
        return linearized_call(inputs, body, updates, active, wanted)

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: tuple[bool, ...], size: Size) -> list[Lanes]:
        body, updates = node.attrs
        graph, results_mapped = batched_graph(body, mapped, size)
        kept = tuple((new, old) for new, old in updates if results_mapped[new] == mapped[old])
        return list(zip(self.apply(inputs, graph, kept), results_mapped))


call = Call()


def linearized_call(
    inputs: Sequence[Node], body: Graph, updates: Pairs, active: tuple[bool, ...], wanted: tuple[bool, ...]
) -> tuple[list[Node], Pullback]:
    linearized = Linearized.of(body, active, wanted)
    results = call.apply(inputs, linearized.forward, updates)
    saved = [*inputs, *results]

    def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
        backward = linearized.backward(tuple(cotangent is not None for cotangent in cotangents))
        operands = [*map(widened, filter(None, cotangents)), *(saved[position] for position in backward.saved)]
        # Inlined, its sparse cotangents show. A trace would inline it anyway, and a sparse embedding asks for that.
        if is_being_staged() or _marks_rows(backward.graph):
            return scatter_by(backward.nonzero, replay(backward.graph, operands))
        return scatter_by(backward.nonzero, call.apply(operands, backward.graph, ()))

    return results[: len(body.outputs)], pullback


def _marks_rows(graph: Graph) -> bool:
    return graph.derive("marks rows", lambda: any(node.op is scatter_mark for node in graph.body))
