"""Graphs as text, one node a line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import count

from treadle.ir.graph.graph import Graph, bodies
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Bundle, Node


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


def format_dot(graph: Graph) -> str:
    return "\n".join(["digraph {", "  node [shape=box, fontname=monospace];", *_dot_lines(graph, count(), "  "), "}"])


def _dot_lines(graph: Graph, numbers: Iterator[int], indent: str) -> Iterator[str]:
    names: dict[Node, str] = {}
    for node in (*graph.inputs, *graph.body):
        name = names[node] = f"n{next(numbers)}"
        value = f" = {node.attrs[0]}" if node.op is constant else ""
        shown = "" if isinstance(node, Bundle) else f"{value}\n{node.type}"
        style = ", shape=ellipse" * (node in graph.inputs) + ", peripheries=2" * (node in graph.outputs)
        tooltip = _quoted(f"{node.op_name} ({node.source})")
        yield f"{indent}{name} [label={_quoted(node.op_type + shown)}, tooltip={tooltip}{style}];"
        yield from (f"{indent}{names[operand]} -> {name};" for operand in node.inputs)
        for number, body in enumerate(bodies(node.attrs)):
            yield f"{indent}subgraph cluster_{name}_{number} {{"
            yield f"{indent}  label={_quoted(f'graph {number} of {node.op_name}')};"
            yield from _dot_lines(body, numbers, indent + "  ")
            yield f"{indent}}}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
