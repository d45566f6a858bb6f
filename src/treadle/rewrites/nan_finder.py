"""Interpreting a graph, and following each NaN from the node that made it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from treadle.ir.dtypes import canonical, is_inexact
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import NDArray, Node
from treadle.primitives.elementwise import Elementwise, select
from treadle.rewrites.composite import Composite
from treadle.rewrites.interpreter import Interpreter


class NanFinder(Interpreter):
    """Raises if a result holds a NaN that the graph made. One that a selection drops does no harm, and is let be."""

    def __init__(self, atomic: bool) -> None:
        super().__init__(atomic)
        self._clock = count()
        #: For each value with such a NaN: when the first was made, and by which node.
        self._blame: dict[Node, tuple[int, Node]] = {}
        self._where: dict[Node, Any] = {}  # which of its elements may be such
        #: For each nested node in progress, the blame for the results of its graphs.
        self._escaped: list[list[tuple[int, Node]]] = []

    def __call__(self, graph: Graph, arguments: Sequence[NDArray]) -> list[NDArray]:
        results = super().__call__(graph, arguments)
        blamed = [self._blame[x] for x in graph.outputs if x in self._blame]
        if self._escaped:
            self._escaped[-1] += blamed
        elif blamed and not self.faults:
            _, node = min(blamed)
            raise FloatingPointError(f"{node.op_type} made a NaN.{node.place()}")
        return results

    def value(self, node: Node, operands: list[Any]) -> Any:
        self._escaped.append([])
        value = super().value(node, operands)
        inner = self._escaped.pop()
        self._blame.pop(node, None)
        if node.inputs and (found := _nans(value)).any():
            given = list(map(_nans, operands))
            old = [self._where[x] if x in self._blame else np.False_ for x in node.inputs]
            if isinstance(node.op, Elementwise):
                sides = (np.False_, operands[0], ~operands[0]) if node.op is select else [np.True_] * len(given)
                given, old = ([x & side & found for x, side in zip(each, sides)] for each in (given, old))
                new = found & ~np.logical_or.reduce(given)
                found = new | np.logical_or.reduce(old)
            else:
                new = np.bool_(not any(x.any() for x in given) and (isinstance(node.op, Composite) or not inner))
            causes = [self._blame[x] for x, own in zip(node.inputs, old) if own.any()]
            causes += [(next(self._clock), node)] if new.any() else inner
            if causes:
                self._blame[node], self._where[node] = min(causes), found
        return value


def _nans(value: NDArray | list[NDArray]) -> Any:
    if isinstance(value, list):
        return np.array([_nans(x).any() for x in value])
    return np.isnan(value) if is_inexact(canonical(value.dtype)) else np.zeros(value.shape, bool)
