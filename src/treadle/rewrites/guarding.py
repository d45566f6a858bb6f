"""Rewrites of a graph's effects: predicating them, and removing prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.ir.graph.graph import Graph, build_graph, has_effect, map_bodies, replay, rewrite
from treadle.ir.graph.node import Node, reapply, reapply_with
from treadle.ir.scope import current, entered
from treadle.ir.trace import extract
from treadle.primitives.effects import Print
from treadle.primitives.elementwise import select
from treadle.primitives.indexing import Scatter


def guarded(graph: Graph, arguments: Sequence[Node], active: Node) -> list[Node]:
    """Inline a graph so that, unless `active`, it cannot fail, print or loop. Its results then mean nothing.

    This is how `vmap` runs a branch or a loop body for the lanes that should not take it.
    """

    def rule(node: Node, inputs: list[Node]) -> Any:
        return node.op.guarded(node, inputs, active) if has_effect(node) else reapply(node, inputs)

    return replay(graph, arguments, rule)


def scattered_if(active: Node, x: Node, chain: Sequence[Node]) -> Node:
    """`x` with the chain's updates if `active`. Unlike a choice between whole arrays, it costs only the updates."""
    masked: dict[Node, Node] = {}
    for node in chain:
        # What read an earlier link reads the masked one instead, which is the same whenever it matters.
        graph, used = extract([], node.inputs[1:], lambda other: other.serial > chain[0].serial and other not in masked)
        with entered(replace(current.get(), names=())):
            updates, *indices = replay(graph, [masked.get(other, other) for other in used])
        assert isinstance(node.op, Scatter)
        x = masked[node] = node.op.bind(
            [x, select(active, updates, node.op.inert(x, indices, node.attrs[1])), *indices], *node.attrs
        )
    return x


def with_guard(graph: Graph, active: Node) -> Graph:
    """The guarded graph, which takes the condition as a new first input."""
    types = [x.type for x in (active, *graph.inputs)]
    return graph.derive("guarded", lambda: build_graph(types, lambda xs: guarded(graph, xs[1:], xs[0])))


def muted(graph: Graph) -> Graph:
    """The graph without its prints, for a second run of it."""

    def rule(node: Node, inputs: list[Node]) -> Any:
        return inputs[0] if isinstance(node.op, Print) else reapply_with(node.op, inputs, map_bodies(node.attrs, muted))

    prints = graph.has_effect and any(isinstance(node.op, Print) for node in graph.nodes())
    return graph.derive("muted", lambda: rewrite(graph, rule)) if prints else graph
