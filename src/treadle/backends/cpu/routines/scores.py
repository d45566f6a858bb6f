"""What flash attention does to each score. It is recorded as a graph of scalars, and then emitted on vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.backends.cpu.llvm.builder import Function
from treadle.backends.cpu.llvm.values import Value
from treadle.ir.graph.graph import build_graph, replay
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, Type
from treadle.primitives.arithmetic import mul, sub
from treadle.primitives.transcendental import exp
from treadle.rewrites.attention import Form, dropped, modified
from treadle.rewrites.derived import types_of, with_tangents


def modified_scores(form: Form, scores: Value, arguments: Sequence[Value]) -> Value:
    return _emitted(lambda x, *others: [modified(x, form.modifiers, others)], scores, *arguments)[0]


def kept_terms(form: Form, terms: Value, draw: Sequence[Value]) -> Value:
    """The terms after any dropout, for which `draw` has the seed, the row's counter and the keys."""
    return _emitted(lambda x, *others: [_dropped(form, x, others)], terms, *draw)[0]


def weights_and_slopes(
    form: Form,
    scores: Value,
    cotangents: Value,
    by_query: Sequence[Value],
    arguments: Sequence[Value],
    draw: Sequence[Value],
) -> list[Value]:
    """The weights, and the cotangents of the unmodified scores, given those of the weights."""

    def function(x: Node, cotangent: Node, peak: Node, share: Node, delta: Node, *others: Node) -> list[Node]:
        own, drawn = others[: len(arguments)], others[len(arguments) :]
        weight = mul(exp(sub(modified(x, form.modifiers, own), peak)), share)
        slope = mul(weight, sub(_dropped(form, cotangent, drawn), delta))
        # For a function of one element, the forward derivative is also the reverse one.
        graph = build_graph(types_of([x, *own]), lambda xs: [modified(xs[0], form.modifiers, xs[1:])])
        derivative, _ = with_tangents(graph, (True, *[False] * len(own)), (True,))
        return [_dropped(form, weight, drawn), replay(derivative, [x, *own, slope])[1]]

    return _emitted(function, scores, cotangents, *by_query, *arguments, *draw)


def _dropped(form: Form, x: Node, draw: Sequence[Node]) -> Node:
    return dropped(x, form.dropout, *draw) if draw else x


def _emitted(function: Callable[..., Sequence[Node]], *values: Value) -> list[Value]:
    f: Function = values[0].function

    def rule(node: Node, operands: list[Value]) -> Any:
        if node.op is constant:
            return f.constant(node.attrs[0].value, node.dtype)
        op: Any = node.op
        return operands[0] if op.is_view else op.scalar(*operands, *node.attrs)

    return replay(build_graph([Type((), x.dtype) for x in values], lambda xs: function(*xs)), values, rule)
