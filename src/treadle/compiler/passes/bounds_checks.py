"""Bounds-check elimination: drop the handling of an index that its range shows to be needless.

With `i` counting up to `n - 2`, `x[i + 1]` goes from the left to the right:

    j = in_range(i + 1, -n, n - 1)
    gather(x, select(j < 0, j + n, j))          gather(x, i + 1)

Memory safety does not rest on this pass. Lowering clamps every index that it cannot itself see to be in range.
"""

from __future__ import annotations

from typing import Any

from treadle.compiler.passes.intervals import Interval, is_integral
from treadle.compiler.passes.ranges import Ranges
from treadle.ir.graph.graph import Graph, map_bodies, rewrite
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, reapply, reapply_with
from treadle.ir.shapes.sizes import at_most
from treadle.primitives.arithmetic import maximum, minimum, remainder
from treadle.primitives.checks import clamp, in_range
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import Scatter, gather
from treadle.primitives.logic import lt
from treadle.primitives.views import size_value


def without_needless_checks(graph: Graph) -> Graph:
    """A simplified graph without its redundant bounds checks. It is the same object if there are none."""
    has_indices = any(node.op in (in_range, gather) or isinstance(node.op, Scatter) for node in graph.nodes())
    return _rewritten(Ranges(graph)) if has_indices else graph


def _rewritten(ranges: Ranges) -> Graph:
    graph = ranges.graph
    bodies = {node: list(map(_rewritten, inner)) for node, inner in ranges.inner.items()}
    bodies = {node: new for node, new in bodies.items() if new != [old.graph for old in ranges.inner[node]]}
    skipped = {node: position for node in graph.body if (position := _unchanged_operand(node, ranges)) is not None}
    if not (bodies or skipped):
        return graph
    clamped = _starts_of_slices(graph)

    def rule(node: Node, inputs: list[Node]) -> Any:
        if node in bodies:
            remaining = iter(bodies[node])
            return reapply_with(node.op, inputs, map_bodies(node.attrs, lambda _: next(remaining)))
        if node in skipped and node not in clamped:
            return inputs[skipped[node]]
        if node.op is not in_range:
            return reapply(node, inputs)
        low, high, *error = node.attrs
        if ranges[node.inputs[0]].is_nonnegative and at_most(low, 0):
            low = 0  # lowering can use only a range without negative numbers
        return clamp.bind(inputs, low, high) if node in skipped else in_range.bind(inputs, low, high, *error)

    return rewrite(graph, rule)


def _unchanged_operand(node: Node, ranges: Ranges) -> int | None:
    """The position of an operand that the node always equals.

    The other operands must hold no work of their own, since a check in that would be dropped with them.
    """
    op = node.op
    if op is in_range:
        return 0 if ranges[node.inputs[0]].within(Interval(*node.attrs[:2])) else None
    if op is select and is_integral(node):
        return 2 if _wraps_negatives(*node.inputs) and ranges[node.inputs[2]].is_nonnegative else None
    if op in (minimum, maximum, remainder) and is_integral(node) and _is_literal(node.inputs[1]):
        x, limit = (ranges[operand] for operand in node.inputs)
        if op is remainder:
            return 0 if x.within(Interval(0, limit.low - 1)) else None
        return 0 if (at_most(x.high, limit.low) if op is minimum else at_most(limit.high, x.low)) else None
    return None


def _is_literal(node: Node) -> bool:
    return (node.inputs[0] if node.op is cast else node).op in (constant, size_value)


def _wraps_negatives(condition: Node, wrapped: Node, x: Node) -> bool:
    """Whether these are the operands of `select(x < 0, x + size, x)`."""
    if not (condition.op is lt and wrapped.op is add and condition.inputs[0] is wrapped.inputs[0] is x):
        return False
    zero = condition.inputs[1]
    return zero.op is constant and zero.attrs[0].value == 0 and _is_literal(wrapped.inputs[1])


def _starts_of_slices(graph: Graph) -> set[Node]:
    """The scalar checks that leave a clamp behind. Lowering stores one and knows its range, so addresses stay affine.

    That lets `x[ds(start, size)]` use plain vector loads.
    """
    starts = {x for node in graph.body if node.op is add and node.shape for x in node.inputs}
    return {node for node in starts if node.op is in_range and not node.shape}
