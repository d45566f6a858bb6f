"""Inlining calls."""

from __future__ import annotations

from itertools import count
from typing import Any

from treadle.ir.graph.graph import Graph, map_bodies, replay, rewrite
from treadle.ir.graph.node import Node, reapply, reapply_with
from treadle.ir.scope import current
from treadle.rewrites.nested import Nested


def inline_calls(graph: Graph, names: tuple[str, ...] = ()) -> Graph:
    """The graph with no calls at any depth, and with each node's name in full, starting with `names`.

    A custom function is a call too, so the result is for running and reading, not for differentiating.
    """

    def rule(node: Node, inputs: list[Node]) -> Any:
        op = node.op
        if not isinstance(op, Nested):
            return reapply(node, inputs)
        if (body := op.inlined(node.attrs)) is not None:
            return replay(body, inputs, rule)
        numbers, outer = count(), current.get().names
        attrs = map_bodies(node.attrs, lambda body: inline_calls(body, outer + op.body_names(next(numbers))))
        return reapply_with(op, inputs, attrs)

    return rewrite(graph, rule, names) if names or any(isinstance(node.op, Nested) for node in graph.body) else graph
