"""Prepacking: laying fixed weights out as matrix multiplication reads them, so that no call has to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.algorithms import choose_algorithms
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.routines.microkernels import PANEL_BYTES
from treadle.core import evaluation
from treadle.ir.graph.graph import Graph, replay
from treadle.ir.graph.node import Node
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.sizes import Shape, hint, product, same
from treadle.primitives.convolution import Geometry, conv
from treadle.primitives.matmul import matmul
from treadle.primitives.views import reshape, transpose

#: For each value, the nodes that read it and the position of the operand. None stands for the graph's caller.
_Readers = defaultdict[Node, list[tuple[Node | None, int]]]


def with_weights_in_panels(graph: Graph, values: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """Prepack each fixed input that is only ever a GEMM's right operand. `values` are those of the last inputs.

    The rest keep their layout. That goes for the weights of a product with one row, which reads each of them once.
    """
    varying = len(graph.inputs) - len(values)
    readers = _readers(graph)
    lowered = choose_algorithms(simplify(graph), Capabilities())
    lowered_readers = _readers(lowered)

    operands, stored, axes = list(graph.inputs[:varying]), [], {}
    for leaf, lowered_leaf, value in zip(graph.inputs[varying:], lowered.inputs[varying:], values):
        operand = leaf
        if _is_right_operand(lowered_leaf, lowered_readers):
            operand = _last_rearrangement(leaf, readers)
            (value,) = replay(Graph([leaf], [operand]), [value])
            axis, *others = {_column_axis(*reader) for reader in readers[operand]}
            if axis is not None and not others and _fits(operand, axis):
                value, axes[operand] = _cut(value, axis), axis
        operands.append(operand)
        stored.append(value)
    evaluation.compute(stored)

    types = [x.type for x in (*graph.inputs[:varying], *stored)]
    inputs = [Node(x.op, (), (), *type_, x.scope, x.origin, 0) for x, type_ in zip(graph.inputs, types)]
    with entered(Scope()):
        views = [_joined(new, old.shape, axes[old]) if old in axes else new for old, new in zip(operands, inputs)]
        return Graph(inputs, replay(Graph(operands, graph.outputs), views)), stored


def rearranges(node: Node) -> bool:
    """Whether the node is a view with as many elements as its operand."""
    return node.op.is_view and same(product(node.shape), product(node.inputs[0].shape))


def _readers(graph: Graph) -> _Readers:
    readers: _Readers = defaultdict(list, {node: [(None, 0)] for node in graph.outputs})
    for node in graph.body:
        for position, operand in enumerate(node.inputs):
            readers[operand].append((node, position))
    return readers


def _is_right_operand(node: Node, readers: _Readers) -> bool:
    """Whether every reader is a GEMM with this on the right. Ask it of a graph that the compiler has simplified.

    There a product with a vector is a reduction, and `(x @ w).T` is `w.T @ x.T`.
    """
    return bool(readers[node]) and all(
        reader and (_is_right_operand(reader, readers) if reader.op.is_view else reader.op is matmul and position == 1)
        for reader, position in readers[node]
    )


def _last_rearrangement(node: Node, readers: _Readers) -> Node:
    """The view of the node that every reader goes through, such as the `weight.T` of a linear layer."""
    while len(readers[node]) == 1 and (view := readers[node][0][0]) and rearranges(view):
        if not all(isinstance(size, int) for size in view.shape):
            break
        node = view
    return node


def _column_axis(reader: Node | None, position: int) -> int | None:
    """If the operand is the weights of a single matrix product, its axis that gives the result its columns."""
    if reader is None or position != 1:
        return None
    if reader.op is conv:
        return 0 if same(Geometry(*reader.attrs).groups, 1) else None
    return 1 if reader.op is matmul and len(reader.shape) == 2 else None


def _fits(weights: Node, axis: int) -> bool:
    return hint(weights.shape[axis]) * weights.dtype.itemsize % PANEL_BYTES == 0


def _cut(weights: Node, axis: int) -> Node:
    """The weights cut into panels along `axis`, with the axes (panel, inner, column)."""
    width, columns = PANEL_BYTES // weights.dtype.itemsize, weights.shape[axis]
    inner = product(weights.shape) // columns
    if axis:
        return transpose(reshape(weights, (inner, columns // width, width)), [1, 0, 2])
    return transpose(reshape(weights, (columns // width, width, inner)), [0, 2, 1])


def _joined(panels: Node, shape: Shape, axis: int) -> Node:
    return reshape(transpose(panels, [1, 0, 2] if axis else [0, 2, 1]), shape)
