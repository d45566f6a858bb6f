"""Choosing algorithms: each composite or convolution gives way to what its chooser picks, or to its decomposition.

attention(q, k, v)   becomes   matmul, softmax and matmul: whole, in causal bands, or in a loop over blocks
conv(x, w)           becomes   an im2col GEMM or a depthwise sum, in the NHWC layout
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle.compiler.machine import Machine
from treadle.compiler.passes import attention_tiling, conv_lowering  # noqa: F401 (they register their choosers)
from treadle.compiler.passes.choosers import CHOOSERS
from treadle.compiler.passes.nhwc import propagate_nhwc
from treadle.compiler.passes.simplify import simplify_inlined
from treadle.ir.graph.graph import Graph, build_graph, map_bodies, replay, rewrite
from treadle.ir.graph.node import Node, reapply_with
from treadle.ir.scope import Scope, entered
from treadle.primitives.convolution import conv
from treadle.rewrites.attention_matching import match_attention
from treadle.rewrites.composite import Composite, DeferredTransform
from treadle.rewrites.derived import types_of
from treadle.rewrites.inlining import inline_calls


def choose_algorithms(graph: Graph, machine: Machine, keeps: Callable[[Node], bool]) -> Graph:
    """Replace a simplified graph's composites by algorithms, and simplify again. Nodes that it `keeps` stay whole."""
    chosen = _chosen(match_attention(graph), machine, keeps)
    return graph if chosen is graph else simplify_inlined(chosen)


def _chosen(graph: Graph, machine: Machine, keeps: Callable[[Node], bool]) -> Graph:
    """The graph with an algorithm for each composite and convolution. It is the same object if there are none."""

    def is_due(node: Node) -> bool:
        return (node.op in CHOOSERS or isinstance(node.op, Composite)) and not keeps(node)

    def rule(node: Node, inputs: list[Node]) -> Any:
        op = node.op
        if not is_due(node):
            made = reapply_with(op, inputs, map_bodies(node.attrs, lambda body: _chosen(body, machine, keeps)))
            return propagate_nhwc(made) if conv in due else made
        if not isinstance(op, Composite):
            return CHOOSERS[op](machine, inputs, *node.attrs)
        algorithm = build_graph(types_of(inputs), partial(_record_algorithm, machine, op, node.attrs))
        with entered(Scope()):  # inlining gives the nodes their names in full
            return replay(inline_calls(algorithm, node.scope.names), inputs)

    while due := {node.op for node in graph.nodes() if is_due(node)}:  # an algorithm may hold other composites
        graph = rewrite(graph, rule)
    return graph


def _record_algorithm(
    machine: Machine, op: Composite, attrs: tuple[Any, ...], inputs: Sequence[Node]
) -> Sequence[Node]:
    if isinstance(op, DeferredTransform):
        inner, inner_attrs, *masks = attrs
        return op.transform(partial(_record_algorithm, machine, inner, inner_attrs), inputs, *masks)
    return CHOOSERS[op](machine, inputs, *attrs) if op in CHOOSERS else op.decompose(inputs, *attrs)
