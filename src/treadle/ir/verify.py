"""The rules that every graph keeps."""

from __future__ import annotations

from treadle.ir.errors import GraphError
from treadle.ir.graph import Graph, bodies
from treadle.ir.leaves import Leaf
from treadle.ir.node import Bundle, Compound, Node, Type, result


def verify(graph: Graph) -> None:
    """Raise GraphError unless the graph is closed, ordered and typed as its primitives demand."""
    defined: set[Node] = set()
    for node in graph.inputs:
        if not isinstance(node.op, Leaf) or node in defined:
            raise GraphError(f"The inputs of a graph must be distinct leaves, but one is {node!r}.")
        defined.add(node)
    for node in graph.body:
        if isinstance(node.op, Leaf):
            raise GraphError(f"{node!r} is used, but is not an input of the graph.")
        for operand in node.inputs:
            if operand not in defined:
                raise GraphError(f"{node!r} uses {operand!r} before it is defined.")
            if isinstance(operand, Bundle) and node.op is not result:
                raise GraphError(f"{node!r} uses {operand!r} whole, where it needs one of its results.")
        _verify_type(node)
        for body in bodies(node.attrs):
            verify(body)
        defined.add(node)
    if any(isinstance(node, Bundle) for node in graph.outputs):
        raise GraphError("The outputs of a graph must be arrays.")


def _verify_type(node: Node) -> None:
    try:
        if isinstance(node, Bundle) and isinstance(node.op, Compound):
            claimed, inferred = list(node.types), list(node.op.infer_results(node.inputs, *node.attrs))
        else:
            claimed, inferred = [node.type], [Type(*node.op.infer(node.inputs, *node.attrs))]
    except (TypeError, ValueError, IndexError) as error:
        raise GraphError(f"{node!r} is malformed: {error}") from error
    if claimed != inferred:
        raise GraphError(f"{node!r} should have the type {', '.join(map(str, inferred))}.")
