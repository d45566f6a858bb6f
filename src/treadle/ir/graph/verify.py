"""The rules that every graph keeps."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Sequence
from functools import cache
from types import UnionType
from typing import Any

from treadle.ir.errors import GraphError
from treadle.ir.graph.graph import Graph, bodies
from treadle.ir.graph.leaves import Leaf
from treadle.ir.graph.node import Bundle, Compound, Node, Primitive, Type, result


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


def verify_application(op: Primitive, inputs: Sequence[Node], attrs: Sequence[Any]) -> None:
    """Raise GraphError unless there are as many operands, and attributes of such types, as `infer` takes for granted.

    Both are read from the primitive's signatures. An attribute that `infer` does not annotate is a bool or a str.
    """
    if not _takes(op, len(inputs)):
        raise GraphError(f"{op.name} cannot take {len(inputs)} operands.")
    declared = _attribute_types(op)
    for position, (name, value) in enumerate(zip(op.attr_names, attrs, strict=True)):
        if not _conforms(value, declared[position] if position < len(declared) else bool | str):
            shown = "a graph" if isinstance(value, Graph) else f"{value!r:.60}"
            raise GraphError(f"{op.name} cannot have {shown} for its {name}.")


@cache
def _takes(op: Primitive, count: int) -> bool:
    if isinstance(op, Compound):
        return True  # its graphs say how many
    try:
        inspect.signature(op.reference).bind("node", *range(count))
    except TypeError:
        return False
    return True


@cache
def _attribute_types(op: Primitive) -> list[Any]:
    infer = op.infer_results if isinstance(op, Compound) else op.infer
    hints, (_, *parameters) = typing.get_type_hints(infer), inspect.signature(infer).parameters.values()
    return [hints[p.name] for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _conforms(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union):
        return any(_conforms(value, part) for part in parts)
    if origin is typing.Literal:
        return any(type(value) is type(part) and value == part for part in parts)
    if origin is tuple and type(value) is tuple:
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(parts) == len(value) and all(map(_conforms, value, parts))
    return hint is Any or (type(value) is int if hint is int else isinstance(value, origin or hint))
