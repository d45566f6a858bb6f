"""The elementwise functions that a GPU leaves to the host: the rarer ones of complex numbers."""

from __future__ import annotations

from typing import Any

from treadle.backends.gpu.terms import ON_COMPLEX
from treadle.ir.dtypes import is_complex
from treadle.ir.graph.graph import Graph, map_bodies, rewrite
from treadle.ir.graph.node import Node, reapply_with
from treadle.primitives import transcendental
from treadle.primitives.elementwise import Elementwise, select
from treadle.primitives.host import hosted

_FUNCTIONS = {op for op in vars(transcendental).values() if isinstance(op, Elementwise)} - {select}


def _falls_back(node: Node) -> bool:
    return is_complex(node.dtype) and node.op.name not in ON_COMPLEX and node.op in _FUNCTIONS


def with_host_fallbacks(graph: Graph) -> Graph:
    """The graph with those functions as host steps. The result cannot be transformed further."""

    def rule(node: Node, inputs: list[Node]) -> Any:
        if isinstance(node.op, Elementwise) and _falls_back(node):
            return hosted(node.op).bind(inputs)
        return reapply_with(node.op, inputs, map_bodies(node.attrs, with_host_fallbacks))

    return rewrite(graph, rule) if any(map(_falls_back, graph.nodes())) else graph
