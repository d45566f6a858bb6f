"""Choosing which values to store and which to compute again, as a minimum cut between their sources and readers."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from treadle.ir.graph.node import Node

#: Each node is two vertices, its operands' side (False) and its readers' side (True), joined by an edge of its cost.
_Vertex = tuple[Node, bool]


def latest_min_cut(costs: Mapping[Node, float], sources: Iterable[Node], sinks: Iterable[Node]) -> set[Node]:
    """The cheapest nodes that lie across every path from `sources` to `sinks`. A tie goes to those nearest the sinks.

    `costs` has every node on those paths, and is finite for the sources. This is Ford and Fulkerson's method, with
    the flow running backwards, so that the cut which it finds first is the latest.
    """
    spare: defaultdict[_Vertex, dict[_Vertex, float]] = defaultdict(dict)  # the residual capacities
    for node, cost in costs.items():
        spare[node, True][node, False], spare[node, False][node, True] = cost, 0
        for operand in node.inputs:
            spare[node, False][operand, True], spare[operand, True][node, False] = math.inf, 0
    goals = {(node, False) for node in sources}

    # Once a vertex cannot reach a goal it never can again, so later searches pass over it.
    cut_off: set[_Vertex] = set()
    for start in ((node, True) for node in sinks):
        while start not in cut_off:
            parents: dict[_Vertex, _Vertex] = {start: start}
            queue = deque([start])
            while queue and queue[0] not in goals:
                vertex = queue.popleft()
                for neighbour, capacity in spare[vertex].items():
                    if capacity and neighbour not in parents and neighbour not in cut_off:
                        parents[neighbour] = vertex
                        queue.append(neighbour)
            if queue:
                _augment(spare, parents, queue[0])
            else:
                cut_off.update(parents)
    return {node for node in costs if (node, True) in cut_off and (node, False) not in cut_off}


def _augment(spare: Mapping[_Vertex, dict[_Vertex, float]], parents: Mapping[_Vertex, _Vertex], end: _Vertex) -> None:
    """Send as much as fits along the path that leads to `end`."""
    path = []
    while parents[end] != end:
        path.append((parents[end], end))
        end = parents[end]
    flow = min(spare[tail][head] for tail, head in path)
    for tail, head in path:
        spare[tail][head] -= flow
        spare[head][tail] += flow
