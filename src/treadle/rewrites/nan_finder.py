"""Interpreting a graph, and following each NaN from the node that made it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from treadle.ir.dtypes import canonical, is_inexact
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import NDArray, Node, result
from treadle.primitives.elementwise import Elementwise, select
from treadle.primitives.indexing import concatenate, gather, scatter
from treadle.primitives.reductions import Reduction
from treadle.primitives.views import pad
from treadle.rewrites.composite import Composite
from treadle.rewrites.interpreter import Interpreter

_clock = count()
#: A value's NaNs are told apart by up to this many causes.
_MAX_CAUSES = 8


@dataclass(frozen=True, order=True)
class Blame:
    """For some NaNs of a value that were not passed in: when they were made, by what, and where they may lie."""

    time: int
    error: FloatingPointError = field(compare=False)
    where: Any = field(compare=False)


class NanFinder(Interpreter):
    def __init__(self, atomic: bool) -> None:
        super().__init__(atomic)
        #: Oldest first.
        self.blame: dict[Node, list[Blame]] = {}
        #: For each nested node in progress, the blame for the results of its graphs.
        self._escaped: list[list[Blame]] = [[]]

    def __call__(self, graph: Graph, arguments: Sequence[NDArray]) -> list[NDArray]:
        results = super().__call__(graph, arguments)
        if blamed := [self.blame[x][0] for x in graph.outputs if x in self.blame]:
            self._escaped[-1] = [min(self._escaped[-1] + blamed)]
        return results

    def value(self, node: Node, operands: list[Any]) -> Any:
        self._escaped.append([])
        value = super().value(node, operands)
        inner = self._escaped.pop()
        self.blame.pop(node, None)
        if not node.inputs or not (found := _nans(value)).any():
            return value
        blamed = [(position, blame) for position, x in enumerate(node.inputs) for blame in self.blame.get(x, ())]
        reached = [(blame, found & _reach(node, operands, position, blame.where)) for position, blame in blamed]
        if inner and not isinstance(node.op, Composite):
            reached.append((inner[0], found))
        else:
            given = [
                found & _reach(node, operands, n, nans) for n, x in enumerate(operands) if (nans := _nans(x)).any()
            ]
            error = FloatingPointError(f"{node.op_type} made a NaN.{node.place()}")
            reached.append((Blame(next(_clock), error, None), found & ~np.logical_or.reduce(given)))
        kept: list[Blame] = []
        for blame in sorted(replace(blame, where=where) for blame, where in reached if where.any()):
            if kept and (blame.time == kept[-1].time or len(kept) == _MAX_CAUSES):
                blame = replace(kept[-1], where=kept.pop().where | blame.where)
            kept.append(blame)
        if kept:
            self.blame[node] = kept
        return value


def _reach(node: Node, operands: list[Any], position: int, marked: Any) -> Any:
    """Which elements of the result the marked ones of an operand can reach."""
    op = node.op
    if op is select and position:
        return marked & (operands[0] == (position == 1))
    if op is result:
        return marked[node.attrs[0]]
    if isinstance(op, Elementwise):
        return marked
    if isinstance(op, Reduction):
        return marked.any(node.attrs[0], keepdims=True)
    if op.is_view or op in (pad, concatenate, gather, scatter):
        marks = [np.zeros(x.shape, bool) if x.dtype == node.dtype else x for x in operands]
        return op.reference(node, *marks[:position], marked, *marks[position + 1 :])
    return np.True_


def _nans(value: NDArray | list[NDArray]) -> Any:
    if isinstance(value, list):
        return np.array([_nans(x).any() for x in value])
    return np.isnan(value) if is_inexact(canonical(value.dtype)) else np.zeros(value.shape, bool)
