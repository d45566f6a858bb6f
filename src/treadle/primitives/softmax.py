"""Softmax of real numbers, in primitives. It is written once, so that attention can be recognised by it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.ir.graph.node import Node
from treadle.primitives.arithmetic import abs_, div, mul, sub
from treadle.primitives.elementwise import select
from treadle.primitives.logic import lt
from treadle.primitives.reductions import reduce_max, reduce_sum
from treadle.primitives.transcendental import exp
from treadle.primitives.views import stop_gradient


def softmax_terms(x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """`exp(x - peak)`, its sum, and the peak: the largest element if that is finite, as a constant."""
    largest = reduce_max(stop_gradient(x), axes)
    peak = select(lt(abs_(largest), math.inf), largest, 0)
    terms = exp(sub(x, peak))
    return terms, reduce_sum(terms, axes), peak


def normalized(terms: Node, total: Node) -> Node:
    return mul(terms, div(1, total))


def softmax(x: Node, axes: Sequence[int]) -> Node:
    terms, total, _ = softmax_terms(x, axes)
    return normalized(terms, total)
