"""Running a graph as it was recorded, one NumPy call a node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import NDArray, Node, result
from treadle.rewrites.nested import Nested


class Stopped(Exception):
    """A check failed in an atomic run."""


class Interpreter:
    def __init__(self, atomic: bool) -> None:
        """A check that fails notes its culprit in `faults`. Unless the run is atomic, the work goes on."""
        self.atomic = atomic
        self.faults: dict[Node, int] = {}

    def __call__(self, graph: Graph, arguments: Sequence[NDArray]) -> list[NDArray]:
        values: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
        uses = Counter([operand for node in graph.body for operand in node.inputs] + list(graph.outputs))
        for node in graph.body:
            values[node] = self.value(node, [values[operand] for operand in node.inputs])
            for operand in node.inputs:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
        return [values[node] for node in graph.outputs]

    def value(self, node: Node, operands: list[Any]) -> Any:
        if isinstance(node.op, Nested):
            return node.op.reference(node, self, *operands)
        if node.op is result:
            return operands[0][node.attrs[0]]
        if node.op.can_fail and (culprit := node.op.culprit(node, *operands)) is not None:
            self.faults[node] = culprit
            if self.atomic:
                raise Stopped
        with np.errstate(all="ignore"):
            value = np.asarray(node.op.reference(node, *operands))
        assert (value.shape, value.dtype) == node.type, f"{node!r} gave {value.dtype}{value.shape}"
        return value


def run_node(node: Node, operands: Sequence[NDArray]) -> list[NDArray]:
    """The results of one node. A check that fails inside it raises."""
    interpreter = Interpreter(atomic=True)
    try:
        value = interpreter.value(node, list(operands))
    except Stopped:
        ((check, culprit),) = interpreter.faults.items()
        raise check.op.failure(check, culprit) from None
    return value if isinstance(node.op, Nested) else [value]
