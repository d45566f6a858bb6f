"""Calling a graph: what a jitted function records."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeAlias

from treadle.ir.errors import ShapeError
from treadle.ir.graph import Graph, build_graph, replay, rewrite
from treadle.ir.node import Node, Type, reapply
from treadle.ir.sizes import Size
from treadle.rewrites.batching import batch
from treadle.rewrites.derived import Linearized, scatter_by, with_tangents
from treadle.rewrites.nested import Nested, Pullback

#: Pairs of (result, operand) positions that are the new and the old value of one ref.
Updates: TypeAlias = tuple[tuple[int, int], ...]


class Call(Nested):
    name = "call"
    attr_names = ("body", "updates")

    def infer_results(self, inputs: Sequence[Node], body: Graph, updates: Updates) -> list[Type]:
        expected, given = [x.type for x in body.inputs], [x.type for x in inputs]
        if expected != given:
            raise ShapeError(f"call needs {', '.join(map(str, expected))}, but got {', '.join(map(str, given))}.")
        if any(body.outputs[new].type != given[old] for new, old in updates):
            raise ShapeError("call cannot change the shape or dtype of a ref.")
        return [x.type for x in body.outputs]

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        body, updates = node.attrs
        active = tuple(tangent is not None for tangent in tangents)
        graph, nonzero = body.derive(("jvp", active), lambda: with_tangents(body, active))
        results = self.apply([*inputs, *filter(None, tangents)], graph, updates)
        return results[: len(nonzero)], scatter_by(nonzero, results[len(nonzero) :])

    def linearize(
        self, node: Node, inputs: Sequence[Node], active: tuple[bool, ...], wanted: tuple[bool, ...]
    ) -> tuple[list[Node], Pullback]:
        body, updates = node.attrs
        linearized = body.derive(("vjp", active, wanted), lambda: Linearized(body, active, wanted))
        results = self.apply(inputs, linearized.forward, updates)
        saved = [*inputs, *results]

        def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
            backward = linearized.backward(tuple(cotangent is not None for cotangent in cotangents))
            operands = [*filter(None, cotangents), *(saved[position] for position in backward.saved)]
            return scatter_by(backward.nonzero, self.apply(operands, backward.graph, ()))

        return results[: len(body.outputs)], pullback

    def batch_results(
        self, node: Node, inputs: Sequence[Node], mapped: tuple[bool, ...], size: Size
    ) -> list[tuple[Node, bool]]:
        body, updates = node.attrs

        def derive() -> tuple[Graph, list[bool]]:
            results_mapped: list[bool] = []

            def function(arguments: list[Node]) -> list[Node]:
                results = batch(body, list(zip(arguments, mapped)), size)
                results_mapped.extend(is_mapped for _, is_mapped in results)
                return [result for result, _ in results]

            return build_graph([x.type for x in inputs], function), results_mapped

        graph, results_mapped = body.derive(("vmap", mapped, size), derive)
        kept = tuple(compress(updates, [results_mapped[new] == mapped[old] for new, old in updates]))
        return list(zip(self.apply(inputs, graph, kept), results_mapped))


call = Call()


def inline_calls(graph: Graph) -> Graph:
    """The same graph, with the body of each call in its place."""

    def rule(node: Node, inputs: list[Node]) -> Any:
        return replay(node.attrs[0], inputs, rule) if node.op is call else reapply(node, inputs)

    return rewrite(graph, rule) if any(node.op is call for node in graph.body) else graph
