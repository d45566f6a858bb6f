"""Tracing the rules of nested custom functions a few times each.

Rules are traced with their function, and so are the rules of whatever custom functions they call. If each function
calls the next both itself and in its rules, the traces multiply with every level. So within the outermost call, a
call that a rule makes takes the rules of an earlier one that is like it.

Python state can make two calls of one function differ. So the function itself is traced again, and must give the same
graph, and the nth call that a rule makes of it stands only for the nth of another.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from treadle.ir.graph.graph import Graph, map_bodies, reachable
from treadle.ir.graph.node import Node, next_serial
from treadle.ir.trace import Cell, Closure
from treadle.rewrites.inlining import inline_calls
from treadle.transforms.transformed import Transformed

#: The traced rules, or else why there are none.
Traced = list[Closure] | Exception


class _Entry(NamedTuple):
    identity: object
    #: How many rules were running. The fewer, the more orders of derivative these serve.
    depth: int
    traced: Traced


class RuleCache:
    def __init__(self) -> None:
        self._start = next_serial()
        self._entries: dict[Hashable, list[_Entry]] = {}
        #: The calls so far, of the rule that is running or else of the outermost function.
        self._calls: Counter[Hashable] = Counter()
        self._is_in_rule = False

    def rules(
        self, key: Hashable, identity: object, primal: Closure, depth: int, trace: Callable[[], Traced]
    ) -> Traced:
        """What `trace` gives, or gave for a call with an equal key, an `alike` identity and the same primal graph."""
        key = key, self._computation(primal)
        self._calls[key] += 1
        entries = self._entries.setdefault((key, self._calls[key]), [])
        for entry in entries if self._is_in_rule else ():
            holds = isinstance(entry.traced, Exception) or all(map(still_holds, entry.traced))
            if entry.depth <= depth and holds and alike(entry.identity, identity):
                return entry.traced
        traced = trace()
        if isinstance(traced, Exception) or all(self._outlasts_traces(x) for rule in traced for x in rule.needs):
            entries.append(_Entry(identity, depth, traced))
        return traced

    def _computation(self, primal: Closure) -> Hashable:
        """A key that is equal for traces with the same graph and captures, ignoring what only nested rules capture."""
        graph = inline_calls(primal.graph)
        count, used = len(graph.inputs) - len(primal.needs), set(reachable(graph.outputs, lambda node: True))
        needs = {node: x for node, x in zip(graph.inputs[count:], primal.needs) if node in used}
        outline = _outline(Graph([*graph.inputs[:count], *needs], graph.outputs))
        return outline, *(x if self._is_old(x) else None for x in needs.values())

    def _is_old(self, captured: Cell | Node) -> bool:
        return captured.serial < self._start

    def _outlasts_traces(self, captured: Cell | Node) -> bool:
        """Whether a captured value outlives the traces: it is a constant array, or is older than this cache."""
        is_constant = isinstance(captured, Node) and captured.data is not None and not captured.inputs
        return is_constant or self._is_old(captured)

    @contextmanager
    def running_rule(self) -> Iterator[None]:
        outer = self._calls, self._is_in_rule
        try:
            self._calls, self._is_in_rule = Counter(), True
            yield
        finally:
            self._calls, self._is_in_rule = outer


_current: ContextVar[RuleCache | None] = ContextVar("treadle_rule_cache", default=None)


@contextmanager
def rule_cache() -> Iterator[tuple[RuleCache, bool]]:
    """The cache of the outermost call, and whether this is that call."""
    outer = _current.get()
    cache = outer or RuleCache()
    try:
        _current.set(cache)
        yield cache, outer is None
    finally:
        _current.set(outer)


def still_holds(closure: Closure) -> bool:
    """Whether the closure's settings are unchanged. Reading them makes enclosing traces depend on them too."""
    return all(setting.read() == value for setting, value in closure.guards)


def alike(first: object, second: object) -> bool:
    """Whether two objects are identical, or built alike from the same parts, as a local function is each time."""
    pending, seen = [(first, second)], {}
    while pending:
        a, b = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = pair  # held, so that the ids stay theirs
        if type(a) is not type(b):
            return False
        if type(a) in (int, float, complex, str):
            if repr(a) != repr(b):
                return False
        elif (left := _parts(a)) is None or (right := _parts(b)) is None or len(left) != len(right):
            return False
        else:
            pending += zip(left, right)
    return True


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What a function or a tuple is made of. None for anything else."""
    if isinstance(value, FunctionType):
        options = tuple((value.__kwdefaults__ or {}).items())
        return value.__code__, value.__globals__, value.__defaults__, options, value.__closure__
    if isinstance(value, CellType):
        return None if value == CellType() else (value.cell_contents,)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, Transformed):
        return tuple(value.__getstate__().items())
    return value if isinstance(value, tuple) else None


def _outline(graph: Graph) -> Any:
    """Something hashable that is equal for graphs that do the same."""
    numbers = {node: number for number, node in enumerate((*graph.inputs, *graph.body))}
    steps = [(x.op, map_bodies(x.attrs, _outline), x.type, *map(numbers.get, x.inputs)) for x in numbers]
    return *steps, *map(numbers.get, graph.outputs)
