"""Graphs as text, one node a line."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.ir.graph import Graph, bodies
from treadle.ir.node import Bundle, Node


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, ""))


def _lines(graph: Graph, names: dict[Node, str], indent: str) -> Iterator[str]:
    for node in (*graph.inputs, *graph.body):
        name = names.setdefault(node, f"%{len(names)}")
        nested = bodies(node.attrs)
        attrs = list(zip(node.op.attr_names, node.attrs, strict=True))[bool(nested) :]
        arguments = [names[operand] for operand in node.inputs]
        arguments += [f"{key}={value!r}" if isinstance(value, str) else f"{key}={value}" for key, value in attrs]
        shown = f"({', '.join(map(str, node.types))})" if isinstance(node, Bundle) else node.type
        yield (
            f"{indent}{name}: {shown} = {node.op_type}({', '.join(arguments)})"
            f'  op_type="{node.op_type}" op_name="{node.op_name}" source="{node.source}"'
        )
        for body in nested:
            yield from _lines(body, names, indent + "    ")
    yield f"{indent}return {', '.join(names[node] for node in graph.outputs)}"
