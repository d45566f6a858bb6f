"""`opt_level=1`: identities of the real numbers that fail for zeros, infinities or NaN, or that round differently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import is_float, is_narrow
from treadle.ir.graph.graph import Graph, map_bodies, replay, rewrite
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, Primitive, reapply_with
from treadle.primitives.arithmetic import div, mul, neg, sub
from treadle.primitives.convolution import Geometry, conv, filter_gradient
from treadle.primitives.elementwise import add
from treadle.primitives.transcendental import exp, log, sqrt
from treadle.primitives.views import broadcast, identity, replaced
from treadle.rewrites.call import call
from treadle.rewrites.nested import Nested


def with_real_algebra(graph: Graph) -> Graph:
    """The graph, simplified by real algebra. Custom derivatives are kept, so the result can still be transformed."""
    recorded: dict[tuple[Any, ...], Node] = {}

    def rule(node: Node, inputs: list[Node]) -> Any:
        if node.op is call:
            return replay(node.attrs[0], inputs, rule)
        if isinstance(node.op, Nested):
            return reapply_with(node.op, inputs, map_bodies(node.attrs, with_real_algebra))
        if node.op is identity:
            return inputs[0]
        if node.op in (conv, filter_gradient):
            return node.op.bind(inputs, *replaced(node.attrs, Geometry._fields.index("is_relaxed"), True))
        key = (node.op, node.attrs, *inputs)
        if key not in recorded:
            simpler = _simpler(node.op, inputs) if is_float(node.dtype) else None
            recorded[key] = broadcast(simpler, node.shape) if simpler else node.op.bind(inputs, *node.attrs)
        return recorded[key]

    return rewrite(graph, rule)


def _number(x: Node) -> float | None:
    x = x.inputs[0] if x.op is broadcast else x
    return float(x.attrs[0].value) if x.op is constant else None


def _without(op: Primitive, x: Node, part: Node) -> Node | None:
    """The other operand, if `x` is the commutative `op` of `part` and something."""
    return x.inputs[x.inputs[0] is part] if x.op is op and part in x.inputs else None


def _scaled(x: Node, factor: float) -> Node | None:
    """`x * factor` with one multiplication in all, unless the factor would not be a normal number."""
    for position in (0, 1) if x.op is mul else ():
        if (own := _number(x.inputs[position])) is not None:
            return _scaled(x.inputs[1 - position], own * factor)
    if is_narrow(x.dtype) or not float(np.finfo(x.dtype).tiny) < abs(factor) < float(np.finfo(x.dtype).max):
        return None
    return mul(x, factor)


def _simpler(op: Primitive, inputs: Sequence[Node]) -> Node | None:
    if (op, *(x.op for x in inputs)) in ((log, exp), (exp, log), (neg, neg)):
        return inputs[0].inputs[0]
    if op not in (add, sub, mul, div):
        return None
    x, y = inputs[::-1] if op in (add, mul) and _number(inputs[0]) is not None else inputs
    number = _number(y)
    if op in (sub, div) and x is y:
        return constant(op is div, x.dtype)
    if op in (add, sub):
        undone = _without(add, x, y) if op is sub else x.inputs[0] if x.op is sub and x.inputs[1] is y else None
        return x if number == 0 else undone
    if op is div:
        return x if _number(x) == 0 else _scaled(x, 1 / number) if number else _without(mul, x, y)
    if number is not None:
        return _scaled(x, number) if number else y
    return x.inputs[0] if (x is y and x.op is sqrt) or (x.op is div and x.inputs[1] is y) else None
