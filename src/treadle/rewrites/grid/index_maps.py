"""Which blocks an index map visits over a grid. It depends on the program ids alone, so the analysis is exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.ir.graph.graph import Graph, reachable
from treadle.ir.graph.node import NDArray
from treadle.rewrites.batching import batched_graph
from treadle.rewrites.inlining import inline_calls
from treadle.rewrites.interpreter import Interpreter


class Survey(NamedTuple):
    #: The least and the greatest block number along each axis of the array.
    ranges: list[tuple[int, int]]
    #: The axes of the grid that the block depends on, and those along which no two steps have the same block.
    used: frozenset[int]
    separating: frozenset[int]
    #: How many different blocks are visited.
    visited: int


def survey(index_map: Graph, grid: tuple[int, ...]) -> Survey:
    """Analyse which blocks the index map visits over a grid, which must not be empty."""
    return index_map.derive(("survey", grid), lambda: _surveyed(inline_calls(index_map), grid))


def _surveyed(index_map: Graph, grid: tuple[int, ...]) -> Survey:
    ranges = [(0, 0)] * len(index_map.outputs)
    used: set[int] = set()
    separating: set[int] = set()
    visited = 1
    for axes, outputs in _groups(index_map, grid):
        used.update(axes)
        if len(axes) == 1 and all(index_map.outputs[n] is index_map.inputs[axes[0]] for n in outputs):
            found, count = [(0, grid[axes[0]] - 1)] * len(outputs), grid[axes[0]]
            separating.update(axes)
        else:
            points, numbers = _tabulated(index_map, grid, axes, outputs)
            _, first, which = np.unique(numbers, axis=1, return_index=True, return_inverse=True)
            found, count = [(int(row.min()), int(row.max())) for row in numbers], len(first)
            separating.update(axis for axis, ids in zip(axes, points) if (ids[first][which.ravel()] == ids).all())
        for output, bounds in zip(outputs, found):
            ranges[output] = bounds
        visited *= count
    return Survey(ranges, frozenset(used), frozenset(separating), visited)


def _groups(index_map: Graph, grid: tuple[int, ...]) -> list[tuple[list[int], list[int]]]:
    """Sets of the grid's axes, and the outputs that depend on them and on no others."""
    groups: list[tuple[set[int], list[int]]] = []
    for number, output in enumerate(index_map.outputs):
        needed = set(reachable([output], lambda node: True))
        axes = {axis for axis, node in enumerate(index_map.inputs) if node in needed and grid[axis] > 1}
        joined = [group for group in groups if group[0] & axes]
        groups = [group for group in groups if group not in joined]
        groups.append((axes.union(*(a for a, _ in joined)), [number, *(n for _, ns in joined for n in ns)]))
    return [(sorted(axes), outputs) for axes, outputs in groups]


def _tabulated(
    index_map: Graph, grid: tuple[int, ...], axes: Sequence[int], outputs: Sequence[int]
) -> tuple[NDArray, NDArray]:
    """The ids along these axes, and these outputs, with a column for each point."""
    count = math.prod(grid[axis] for axis in axes)
    points = np.indices([grid[axis] for axis in axes], np.int64).reshape(len(axes), count)
    part = Graph(index_map.inputs, [index_map.outputs[n] for n in outputs])
    graph, _ = batched_graph(part, tuple(axis in axes for axis in range(len(grid))), count, (True,) * len(outputs))
    ids = dict(zip(axes, points))
    arguments = [ids.get(axis, np.zeros((), np.int64)) for axis in range(len(grid))]
    return points, np.stack(Interpreter(atomic=False)(inline_calls(graph), arguments))


def same_blocks(first: Graph, second: Graph, grid: tuple[int, ...]) -> bool:
    """Whether two index maps of one rank agree at every step."""
    for output in range(len(first.outputs)):
        axes = sorted(
            {a for graph in (first, second) for group, ns in _groups(graph, grid) if output in ns for a in group}
        )
        (_, numbers), (_, others) = (_tabulated(graph, grid, axes, [output]) for graph in (first, second))
        if not np.array_equal(numbers, others):
            return False
    return True
