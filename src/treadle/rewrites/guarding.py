"""Rewrites of what a graph does besides computing its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.graph import Graph, build_graph, has_effect, map_bodies, replay, rewrite
from treadle.ir.node import Node, reapply, reapply_with
from treadle.primitives.effects import debug_print


def guarded(graph: Graph, arguments: Sequence[Node], active: Node) -> list[Node]:
    """Inline a graph so that, unless `active`, it cannot fail, print or loop. Its results then mean nothing.

    This is how `vmap` runs a branch or a loop body for the lanes that should not take it.
    """

    def rule(node: Node, inputs: list[Node]) -> Any:
        return node.op.guarded(node, inputs, active) if has_effect(node) else reapply(node, inputs)

    return replay(graph, arguments, rule)


def with_guard(graph: Graph, active: Node) -> Graph:
    """The guarded graph, which takes the condition as a new first input."""
    types = [x.type for x in (active, *graph.inputs)]
    return graph.derive("guarded", lambda: build_graph(types, lambda xs: guarded(graph, xs[1:], xs[0])))


def muted(graph: Graph) -> Graph:
    """The graph without its prints, for a second run of it."""

    def rule(node: Node, inputs: list[Node]) -> Any:
        return inputs[0] if node.op is debug_print else reapply_with(node.op, inputs, map_bodies(node.attrs, muted))

    prints = graph.has_effect and any(node.op is debug_print for node in graph.nodes())
    return graph.derive("muted", lambda: rewrite(graph, rule)) if prints else graph
