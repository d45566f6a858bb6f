"""Batching: the graph of a function, applied to many lanes at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.graph import Graph, replay
from treadle.ir.node import Node, reapply
from treadle.ir.sizes import Size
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
            return node.op.batch(node, inputs, mapped, size), True
        return reapply(node, inputs), False

    return replay(graph, arguments, rule, transform)
