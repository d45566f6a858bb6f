"""Choosing what each step of a loop saves for the backward pass.

A stack of saved rows is written to memory and read back, which takes as long as an exponential of each element. So
elementwise work is done again wherever its operands are fewer than its results. An LSTM then saves its four gates
and its state, rather than the fifteen values that its derivative uses.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from treadle.ir.graph.graph import Graph, reachable
from treadle.ir.graph.min_cut import latest_min_cut
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import hint, product
from treadle.primitives.elementwise import Elementwise

#: The costliest function to compute again, and the fewest elements. Fewer are saved in the cache, at next to no cost.
_MAX_COST = 36
_MIN_ELEMENTS = 64


def residuals(needed: Sequence[Node], free: Collection[Node]) -> Graph:
    """A graph that gives the `needed` values of a loop's body. It takes what to save, and some that are `free`."""
    candidates = reachable(needed, lambda node: node not in free and _is_repeatable(node))
    repeatable = set(candidates)
    met = dict.fromkeys([*needed, *(operand for node in candidates for operand in node.inputs)])
    sources = [node for node in met if node not in repeatable and node not in free]
    costs = {node: _elements(node) * node.dtype.itemsize for node in (*sources, *candidates)}
    cut = latest_min_cut(costs, sources, [node for node in needed if node in costs])
    repeated = reachable(needed, lambda node: node in repeatable and node not in cut)
    used = dict.fromkeys([*needed, *(operand for node in repeated for operand in node.inputs)])
    return Graph([node for node in used if node not in repeatable or node in cut], needed)


def _is_repeatable(node: Node) -> bool:
    is_cheap = isinstance(node.op, Elementwise) and node.op.cost <= _MAX_COST and not node.op.can_fail
    return (is_cheap or node.op.is_view) and _elements(node) >= _MIN_ELEMENTS


def _elements(node: Node) -> int:
    return hint(product(node.shape))
