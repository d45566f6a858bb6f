"""Graphs as text, one node a line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from treadle.ir.node import Bundle, Node

if TYPE_CHECKING:
    from treadle.ir.graph import Graph


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, ""))


def _lines(graph: Graph, names: dict[Node, str], indent: str) -> Iterator[str]:
    for node in (*graph.inputs, *graph.body):
        name = names.setdefault(node, f"%{len(names)}")
        attrs = dict(zip(node.op.attr_names, node.attrs, strict=True))
        bodies = {key: value for key, value in attrs.items() if isinstance(value, type(graph))}
        arguments = [names[operand] for operand in node.inputs]
        arguments += [f"{key}={value}" for key, value in attrs.items() if key not in bodies]
        shown = f"({', '.join(map(str, node.types))})" if isinstance(node, Bundle) else node.type
        yield (
            f"{indent}{name}: {shown} = {node.op_type}({', '.join(arguments)})"
            f'  op_type="{node.op_type}" op_name="{node.op_name}" source="{node.source}"'
        )
        for key, body in bodies.items():
            yield f"{indent}  {key}:"
            yield from _lines(body, names, indent + "    ")
    yield f"{indent}return {', '.join(names[node] for node in graph.outputs)}"
