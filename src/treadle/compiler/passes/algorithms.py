"""Choosing algorithms: each composite or convolution gives way to what its chooser picks, or to its decomposition.

attention(q, k, v)   becomes   matmul, softmax and matmul: whole, in causal bands, or in a loop over blocks
conv(x, w)           becomes   an im2col GEMM or a depthwise sum, in the NHWC layout
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes import attention_tiling, conv_lowering, factorizations, fft, quantized  # noqa: F401 (the choosers)
from treadle.compiler.passes.choosers import CHOOSERS
from treadle.compiler.passes.layouts import shared_layout, sunk
from treadle.compiler.passes.partial_sorts import shorten_sorts
from treadle.compiler.passes.simplify import simplify_inlined
from treadle.ir.graph.graph import Graph, build_graph, map_bodies, reachable, replay, rewrite
from treadle.ir.graph.node import Node, next_serial, reapply, reapply_with
from treadle.ir.scope import Scope, entered
from treadle.primitives.convolution import conv, filter_gradient
from treadle.rewrites.attention_matching import match_attention
from treadle.rewrites.composite import Composite, DeferredTransform
from treadle.rewrites.derived import types_of
from treadle.rewrites.grid.primitive import kernel
from treadle.rewrites.inlining import inline_calls


def choose_algorithms(graph: Graph, backend: Capabilities, keeps: Callable[[Node], bool] | None = None) -> Graph:
    """Replace a simplified graph's composites by algorithms, and simplify again.

    The nodes that the backend has routines for stay whole, or else those that the caller `keeps`.
    """
    chosen = _chosen(match_attention(shorten_sorts(graph)), backend, keeps or backend.keeps)
    return graph if chosen is graph else simplify_inlined(chosen)


def _chosen(graph: Graph, backend: Capabilities, keeps: Callable[[Node], bool]) -> Graph:
    """The graph with an algorithm for each composite and convolution, and its transposes sunk. Or the same object."""

    def is_due(node: Node) -> bool:
        return (node.op in CHOOSERS or isinstance(node.op, Composite)) and not keeps(node)

    def rule(node: Node, inputs: list[Node]) -> Any:
        op = node.op
        if not is_due(node):
            plain = backend._replace(routines={})  # a kernel that is left by now is interpreted, in Python
            inner = partial(_chosen, backend=plain, keeps=plain.keeps) if op is kernel else chosen_within
            attrs = map_bodies(node.attrs, inner)
            made = reapply(node, inputs) if attrs is node.attrs else reapply_with(op, inputs, attrs)
            return sunk(made, prefers_nhwc=bool(due & {conv, filter_gradient}))
        if not isinstance(op, Composite):
            return CHOOSERS[op](backend, inputs, *node.attrs)
        with entered(Scope(source=node.origin, is_closed=True)):  # the chooser may look at how its inputs were made
            first = next_serial()
            results = _record_algorithm(backend, op, node.attrs, inputs)
        # Inlining gives the nodes their names in full.
        with entered(Scope()):
            return _inlined(results, first, node.scope.names)

    chosen_within = partial(_chosen, backend=backend, keeps=keeps)
    can_sink = any(map(shared_layout, graph.nodes()))
    while (due := {node.op for node in graph.nodes() if is_due(node)}) or can_sink:  # algorithms may hold composites
        graph, can_sink = rewrite(graph, rule), False
    return graph


def _inlined(results: Sequence[Node], first: int, names: tuple[str, ...]) -> list[Node]:
    """The results of the nodes made since `first`, with no calls among them, and under these names."""
    made = reachable(results, lambda node: node.serial > first)
    used = list(dict.fromkeys(x for x in (*results, *(x for node in made for x in node.inputs)) if x.serial < first))
    algorithm = build_graph(types_of(used), partial(replay, Graph(used, results)))
    return replay(inline_calls(algorithm, names), used)


def _record_algorithm(
    backend: Capabilities, op: Composite, attrs: tuple[Any, ...], inputs: Sequence[Node]
) -> Sequence[Node]:
    if isinstance(op, DeferredTransform):  # a routine cannot be transformed
        inner, inner_attrs, *masks = attrs
        algorithm = partial(_record_algorithm, backend._replace(routines={}), inner, inner_attrs)
        return op.transform(algorithm, inputs, *masks)
    return CHOOSERS[op](backend, inputs, *attrs) if op in CHOOSERS else op.decompose(inputs, *attrs)
