"""Recognising attention that is written by hand.

    matmul(softmax(matmul(q, k.mT) / scale + mask), v)   becomes   attention[div, add](q, k, v, scale, mask)

The node decomposes into the very operations that were written, so it gives the same numbers. A product is tried as it
is recorded, which is before differentiation, and again by the compiler, which sees across calls.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from treadle.ir.graph.graph import Graph, map_bodies, replay, rewrite
from treadle.ir.graph.node import Bundle, Node, edges_lock, reapply, reapply_with
from treadle.ir.shapes.sizes import same_shape
from treadle.primitives.arithmetic import mul, sub
from treadle.primitives.matmul import matmul, transposed
from treadle.primitives.softmax import softmax
from treadle.primitives.transcendental import exp
from treadle.primitives.views import stop_gradient
from treadle.rewrites.attention import MODIFIERS, Form, Modifiers, attention, attention_backward

_MAX_MODIFIERS = 8


class _Scores(NamedTuple):
    product: Node
    modifiers: Modifiers
    arguments: tuple[Node, ...]


def as_attention(product: Node) -> Node:
    """An attention node in place of a matmul that has just been recorded, if it matches. Otherwise the matmul.

    Outside any transform it is left to the compiler, which knows by then whether the user still holds the weights.
    """
    scope = product.scope
    if product.op is not matmul or scope.trace is None or product.inputs[0].op is not mul:
        return product

    def is_local(node: Node) -> bool:
        """Whether the node may join the match: it is unevaluated, and in the product's trace and stream."""
        return node.data is None and node.scope.trace is scope.trace and node.scope.stream is scope.stream

    with edges_lock:
        weights, v = product.inputs
        if not (scores := _scores_of(weights, is_local)):
            return product
        output = _recorded(scores, v)
        cast(Bundle, output.inputs[0]).byproducts = [weakref.ref(weights)]
        return output


def match_attention(graph: Graph) -> Graph:
    """Match the attention that is left in a simplified graph, and undo the matches whose scores have other uses."""

    def is_concerned(node: Node) -> bool:
        return _is_literal(node) or (node.op is matmul and _scores_of(node.inputs[0]) is not None)

    def rule(node: Node, inputs: list[Node]) -> Any:
        scores = _scores_of(inputs[0]) if node.op is matmul else None
        if scores:
            return _recorded(scores, inputs[1])
        return reapply_with(node.op, inputs, map_bodies(node.attrs, match_attention))

    return _without_repeated_scores(rewrite(graph, rule)) if any(map(is_concerned, graph.nodes())) else graph


def _without_repeated_scores(graph: Graph) -> Graph:
    """Where `q @ k.mT` is computed anyway, attention is decomposed, so that CSE gives it those scores."""
    products = {(node.inputs[0], _viewed(node.inputs[1])) for node in graph.body if node.op is matmul}
    repeated = {x for x in graph.body if _is_literal(x) and (x.inputs[0], _viewed(x.inputs[1])) in products}

    def rule(node: Node, inputs: list[Node]) -> Any:
        op: Any = node.op
        return replay(op.decomposition(node), inputs) if node in repeated else reapply(node, inputs)

    return rewrite(graph, rule) if repeated else graph


def _is_literal(node: Node) -> bool:
    return node.op in (attention, attention_backward) and Form(*node.attrs[: len(Form._fields)]).is_literal


def _viewed(node: Node) -> Node:
    while node.op.is_view:
        node = node.inputs[0]
    return node


def _recorded(scores: _Scores, v: Node) -> Node:
    q, keys = scores.product.inputs
    return attention.apply([q, transposed(keys), v, *scores.arguments], *Form(scores.modifiers, is_literal=True))[0]


def _scores_of(weights: Node, is_local: Callable[[Node], bool] = lambda node: True) -> _Scores | None:
    """The scores, if the weights are the softmax over the last axis of a matmul, perhaps modified."""
    x = weights
    for op in (mul, exp, sub):
        if x.op is not op or not is_local(x):
            return None
        x = x.inputs[0]
    scores = _traced_back(x, is_local, _MAX_MODIFIERS)
    return scores if scores and _is_like(weights, softmax(x, [len(x.shape) - 1]), x) else None


def _traced_back(x: Node, is_local: Callable[[Node], bool], steps: int) -> _Scores | None:
    if not is_local(x):
        return None
    if x.op is matmul:
        return _Scores(x, (), ())
    if steps and MODIFIERS.get(x.op.name) is x.op:
        for position, operand in enumerate(x.inputs):
            if same_shape(operand.shape, x.shape) and (found := _traced_back(operand, is_local, steps - 1)):
                arguments = (*found.arguments, *x.inputs[:position], *x.inputs[position + 1 :])
                return _Scores(found.product, (*found.modifiers, (x.op.name, position)), arguments)
    return None


def _is_like(node: Node, pattern: Node, x: Node) -> bool:
    """Whether node and pattern apply the same operations to `x`. The node may have lost a `stop_gradient` to
    `simplify`."""
    if pattern is x:
        return node is x
    if pattern.op is stop_gradient and node.op is not stop_gradient:
        return _is_like(node, pattern.inputs[0], x)
    is_alike = node.op is pattern.op and node.attrs == pattern.attrs and len(node.inputs) == len(pattern.inputs)
    return is_alike and all(_is_like(own, other, x) for own, other in zip(node.inputs, pattern.inputs))
