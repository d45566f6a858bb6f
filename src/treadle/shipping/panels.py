"""Laying fixed weights out as products read them, so that no call has to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from treadle.compiler.stages import PANEL_BYTES
from treadle.core import evaluation
from treadle.ir.graph import Graph, replay
from treadle.ir.node import Node
from treadle.ir.scope import Scope, entered
from treadle.ir.sizes import Shape, hint, product, same
from treadle.primitives.convolution import Geometry, conv
from treadle.primitives.matmul import matmul
from treadle.primitives.views import reshape, transpose


def with_weights_in_panels(graph: Graph, values: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """The last inputs are fixed at these values. Each that only one kind of product reads becomes a view of panels."""
    kinds: defaultdict[Node, set[int | None]] = defaultdict(set, {node: {None} for node in graph.outputs})
    for node in graph.body:
        for position, operand in enumerate(node.inputs):
            kinds[operand].add(_column_axis(node) if position == 1 else None)
    fixed = dict(zip(graph.inputs[len(graph.inputs) - len(values) :], values))
    axes = {x: axis for x in fixed for axis in kinds[x] if axis is not None and len(kinds[x]) == 1 and _fits(x, axis)}

    fixed |= {x: _cut(fixed[x], axis) for x, axis in axes.items()}
    evaluation.compute(list(fixed.values()))
    inputs = [Node(x.op, (), (), *fixed.get(x, x).type, x.scope, x.origin, 0) for x in graph.inputs]
    with entered(Scope()):
        views = [_joined(new, old.shape, axes[old]) if old in axes else new for old, new in zip(graph.inputs, inputs)]
        return Graph(inputs, replay(graph, views)), list(fixed.values())


def _column_axis(node: Node) -> int | None:
    """If the node is a product of several rows, the axis of its weights that gives the result its columns."""
    if node.op is conv:
        return 0 if same(Geometry(*node.attrs).groups, 1) else None
    return 1 if node.op is matmul and len(node.shape) == 2 and not same(node.shape[0], 1) else None


def _fits(weights: Node, axis: int) -> bool:
    return hint(weights.shape[axis]) * weights.dtype.itemsize % PANEL_BYTES == 0


def _cut(weights: Node, axis: int) -> Node:
    """As (panel, inner, column)."""
    width, columns = PANEL_BYTES // weights.dtype.itemsize, weights.shape[axis]
    inner = product(weights.shape) // columns
    if axis:
        return transpose(reshape(weights, (inner, columns // width, width)), [1, 0, 2])
    return transpose(reshape(weights, (columns // width, width, inner)), [0, 2, 1])


def _joined(panels: Node, shape: Shape, axis: int) -> Node:
    return reshape(transpose(panels, [1, 0, 2] if axis else [0, 2, 1]), shape)
