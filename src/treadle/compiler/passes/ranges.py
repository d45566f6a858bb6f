"""Range analysis: an interval for each integer in a graph, through its branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import count

from treadle.compiler.passes.intervals import (
    ZERO,
    Interval,
    hull,
    intersection,
    interval_of,
    is_integral,
    repeated_sum,
    unless_wrapped,
    whole_range,
)
from treadle.ir.dtypes import bool_
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Node, result
from treadle.ir.shapes.sizes import Size, at_most
from treadle.primitives.arithmetic import sub
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.logic import and_, ge, gt, le, lt, not_, or_
from treadle.rewrites.cond import cond
from treadle.rewrites.while_loop import While

#: Stands for a value that is not an integer. It fits no dtype, so nothing follows from it.
_UNKNOWN = Interval(-(2**64), 2**64)
#: The rounds in which a carry's interval may grow by itself, before it is widened.
_ROUNDS_BEFORE_WIDENING = 2
#: How deep to look into a condition, or into the expression that advances a counter.
_MAX_DEPTH = 4


class Ranges:
    """The intervals of a graph's nodes, given those of its inputs. `inner` has the same for each nested graph."""

    def __init__(self, graph: Graph, inputs: Sequence[Interval] = (), *, enters_bodies: bool = True) -> None:
        self.graph = graph
        self.inner: dict[Node, list[Ranges]] = {}
        self._intervals = dict(zip(graph.inputs, inputs))
        results: dict[Node, list[Interval]] = {}
        for node in graph.body:
            if enters_bodies and isinstance(node.op, While):
                results[node] = self._loop(node)
            elif enters_bodies and node.op is cond:
                results[node] = self._branches(node)
            elif node.op is result and node.inputs[0] in results:
                self._intervals[node] = results[node.inputs[0]][node.attrs[0]]
            elif node.op is select and is_integral(node):
                self._intervals[node] = self._selection(*node.inputs)
            elif is_integral(node):
                self._intervals[node] = interval_of(node, [self[x] for x in node.inputs])

    def __getitem__(self, node: Node) -> Interval:
        return self._intervals.get(node) or _anything(node)

    def given(self, condition: Node, holds: bool, nodes: Sequence[Node]) -> list[Interval]:
        """The intervals of these nodes, for the elements at which the condition has this value."""
        facts: dict[Node, Interval] = {}
        self._learn(condition, holds, facts, _MAX_DEPTH)

        def narrowed(node: Node) -> Interval:
            known = facts.get(node) or self[node]
            if isinstance(node.op, Elementwise) and is_integral(node) and not facts.keys().isdisjoint(node.inputs):
                return intersection(known, interval_of(node, [facts.get(x) or self[x] for x in node.inputs]))
            return known

        return list(map(narrowed, nodes))

    def _learn(self, condition: Node, holds: bool, facts: dict[Node, Interval], depth: int) -> None:
        op = condition.op
        if depth and (op is not_ or op is (and_ if holds else or_)):
            for operand in condition.inputs:
                self._learn(operand, holds != (op is not_), facts, depth - 1)
        elif op in (lt, le, gt, ge) and is_integral(condition.inputs[0]):
            small, large = condition.inputs if (op in (lt, le)) == holds else condition.inputs[::-1]
            gap = int((op in (lt, gt)) == holds)
            below, above = (facts.get(x) or self[x] for x in (small, large))
            facts[small] = intersection(below, Interval(below.low, above.high - gap))
            facts[large] = intersection(above, Interval(below.low + gap, above.high))

    def _selection(self, condition: Node, x: Node, y: Node) -> Interval:
        return hull(*self.given(condition, True, [x]), *self.given(condition, False, [y]))

    def _branches(self, node: Node) -> list[Interval]:
        (index, *operands), branches = node.inputs, node.attrs[0]
        if len(branches) == 2 and index.op is cast and index.inputs[0].dtype is bool_:
            inputs = [self.given(index.inputs[0], holds, operands) for holds in (False, True)]
        else:
            inputs = [[self[x] for x in operands]] * len(branches)
        inner = self.inner[node] = list(map(Ranges, branches, inputs))
        outputs = ([ranges[y] for y in ranges.graph.outputs] for ranges in inner)
        return [reduce(hull, choices) for choices in zip(*outputs)]

    def _loop(self, node: Node) -> list[Interval]:
        body, constants, _, trips = node.attrs
        fixed, starts = [self[x] for x in node.inputs[:constants]], node.inputs[constants:]
        carries = _loop_invariant(body, fixed, self.given(starts[0], True, starts), trips)
        ranges = Ranges(body, [*fixed, *carries])
        self.inner[node] = [ranges]
        return [hull(self[x], ranges[y]) for x, y in zip(starts, body.outputs)]


def _anything(node: Node) -> Interval:
    return whole_range(node.dtype) if is_integral(node) else _UNKNOWN


def _loop_invariant(body: Graph, fixed: list[Interval], first: list[Interval], trips: Size | None) -> list[Interval]:
    """Intervals that hold the carries at the start of every step, given those at the start of the `first`.

    They grow from `first` until a step keeps them. One that goes on growing is widened to a limit that is known to
    hold: from the number of steps, from the loop's condition, or else from the dtype.
    """
    carries = body.inputs[len(fixed) :]

    def analysed(intervals: list[Interval]) -> Ranges:
        return Ranges(body, [*fixed, *intervals], enters_bodies=False)  # or the cost would be exponential in depth

    def following(ranges: Ranges) -> list[Interval]:
        return ranges.given(body.outputs[0], True, body.outputs)

    loosest = analysed(list(map(_anything, carries)))
    limits, current = list(map(hull, first, following(loosest))), list(first)
    for position, (old, new) in enumerate(zip(carries, body.outputs)):
        if trips is not None and is_integral(old) and (step := _increment(old, new, loosest, _MAX_DEPTH)):
            start, travel = first[position], repeated_sum(step, trips - 1)
            reached = unless_wrapped(Interval(start.low + travel.low, start.high + travel.high), old.dtype)
            current[position] = limits[position] = intersection(reached, limits[position])

    def grown(old: Interval, new: Interval, limit: Interval, widens: bool) -> Interval:
        wider = limit if widens else hull(old, new)
        keeps_low = at_most(old.low, new.low) or at_most(old.low, limit.low)
        keeps_high = at_most(new.high, old.high) or at_most(limit.high, old.high)
        if keeps_low and keeps_high:
            return old
        return Interval(old.low if keeps_low else wider.low, old.high if keeps_high else wider.high)

    for round_ in count():
        widens = round_ >= _ROUNDS_BEFORE_WIDENING
        previous, current = current, [grown(*x, widens) for x in zip(current, following(analysed(current)), limits)]
        if all(old is new for old, new in zip(previous, current)):
            break
    return current


def _increment(old: Node, new: Node, ranges: Ranges, depth: int) -> Interval | None:
    """The interval of `new - old`, if a counter advances as simply as `old + 1` or `select(c, old - 2, old)`."""
    if new is old:
        return ZERO
    if not depth or new.dtype is bool_:
        return None
    if new.op is select:
        first, second = (_increment(old, arm, ranges, depth - 1) for arm in new.inputs[1:])
        return first and second and hull(first, second)
    if new.op in (add, sub):
        for counter, term in (new.inputs, new.inputs[::-1]) if new.op is add else (new.inputs,):
            if before := _increment(old, counter, ranges, depth - 1):
                low, high = ranges[term] if new.op is add else (-ranges[term].high, -ranges[term].low)
                return Interval(before.low + low, before.high + high)
    return None
