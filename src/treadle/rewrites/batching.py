"""Batching: the graph of a function, applied to many lanes at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.node import Node, Type, reapply
from treadle.ir.shapes.sizes import Size
from treadle.primitives.views import with_batch
from treadle.rewrites.nested import Nested

#: A node, and whether its first axis is the batch. If not, every lane shares the value.
Lanes = tuple[Node, bool]


def batch(graph: Graph, arguments: Sequence[Lanes], size: Size, transform: str = "vmap") -> list[Lanes]:
    """Record the graph for a batch of `size` lanes."""

    def rule(node: Node, operands: list[Lanes]) -> Any:
        inputs = [operand for operand, _ in operands]
        mapped = tuple([is_mapped for _, is_mapped in operands])
        if isinstance(node.op, Nested):
            if any(mapped):
                return node.op.batch_results(node, inputs, mapped, size)
            return [(result, False) for result in reapply(node, inputs)]
        if any(mapped):
            return node.op.batch(node, inputs, mapped, size), node.op.keeps_lanes
        return reapply(node, inputs), False

    return replay(graph, arguments, rule, transform)


def batched_graph(
    graph: Graph, mapped: tuple[bool, ...], size: Size, forced: tuple[bool, ...] = ()
) -> tuple[Graph, tuple[bool, ...]]:
    """The graph for a batch, and which of its outputs are mapped. The `forced` ones always are."""

    def derive() -> tuple[Graph, tuple[bool, ...]]:
        outputs_mapped: list[bool] = []

        def body(arguments: list[Node]) -> list[Node]:
            outputs = batch(graph, list(zip(arguments, mapped)), size)
            outputs_mapped.extend(m or f for (_, m), f in zip(outputs, forced or [False] * len(outputs)))
            return [with_batch(x, m, size) if wanted else x for (x, m), wanted in zip(outputs, outputs_mapped)]

        types = [Type((size, *x.shape), x.dtype) if m else x.type for x, m in zip(graph.inputs, mapped, strict=True)]
        return build_graph(types, body), tuple(outputs_mapped)

    return graph.derive(("vmap", mapped, size, forced), derive)
