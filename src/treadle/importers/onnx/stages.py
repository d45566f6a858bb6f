"""Running a graph as a few compiled programs, between which come the steps whose shapes depend on values.

A stage traces every step that it can. A step that it cannot is *stuck*: it runs on the stage's results, as lazy code
does, and whatever follows from it is the next stage. Most graphs are one stage.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import treadle as td
from treadle.importers.common import inside
from treadle.importers.onnx.graphs import Graph, Step, free_names
from treadle.importers.onnx.values import as_array, is_known

#: Of each value, the axes whose sizes can change from call to call, and their names. If it is not there, all can.
OpenAxes = Mapping[str, Mapping[int, str | None]]
_DRAWS = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(eq=False)
class _Cut:
    """Where a trace ended: the names of its results, the steps that were stuck, and the rest."""

    results: tuple[str, ...]
    stuck: Graph
    rest: Stage | None


class Stage:
    def __init__(self, graph: Graph, open_axes: OpenAxes, weights: Callable[[], Mapping[str, Any]]) -> None:
        self._graph, self._open_axes, self._weights = graph, open_axes, weights
        #: By the ranks of the inputs.
        self._programs: dict[tuple[int, ...], Any] = {}
        #: By the steps that were done and those that were stuck, so that traces share what follows them.
        self._cuts: dict[tuple[frozenset[Step], frozenset[Step]], _Cut] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        stage, values = self, dict(zip(self._graph.inputs, inputs, strict=True))
        while True:
            ((cut, results),) = stage._run([values[name] for name in stage._graph.inputs]).items()
            values.update(zip(cut.results, results))
            if (stuck := cut.stuck).steps:
                values.update(zip(stuck.outputs, as_array(stuck.run(self._weights(), *map(values.get, stuck.inputs)))))
            if cut.rest is None:
                return [values.get(name) for name in self._graph.outputs]
            stage, values = cut.rest, {name: values[name] for name in cut.rest._graph.inputs}

    def _run(self, inputs: list[Any]) -> dict[_Cut, list[Any]]:
        ranks = tuple([getattr(x, "ndim", 0) for x in inputs])
        if ranks not in self._programs:
            dynamic = {
                position: [axis for axis in range(rank) if axis in self._open_axes.get(name, [axis])]
                for position, (name, rank) in enumerate(zip(self._graph.inputs, ranks))
            }
            self._programs[ranks] = td.jit(self._traced, dynamic=dynamic)
        return self._programs[ranks](*inputs)

    def _traced(self, *inputs: Any) -> dict[_Cut, list[Any]]:
        """A step that only works on shapes and weights is never done: each stage repeats it, and so knows its value."""
        graph, done, stuck = self._graph, set[Step](), set[Step]()
        values, varying = {**graph.constants, **self._weights(), **dict(zip(graph.inputs, inputs))}, set(graph.inputs)
        self._equate_sizes(values)
        for step in graph.steps:
            if not values.keys() >= (uses := _uses(step)):
                continue
            try:
                with inside(step.name.strip("/"), step.name, step.op):
                    results = step.run(values)
            except Exception:  # if it fails on values too, that raises, with the real sizes
                stuck.add(step)
                continue
            values.update(zip(step.outputs, results))
            may_draw = step.op.startswith(_DRAWS) or step.body or step.subgraphs
            if (may_draw or not varying.isdisjoint(uses)) and not all(map(is_known, results)):
                done.add(step)
                varying.update(step.outputs)
        if (key := (frozenset(done), frozenset(stuck))) not in self._cuts:
            self._cuts[key] = self._cut(*key, {name: values[name] for name in varying if name in values})
        return {(cut := self._cuts[key]): [as_array(values[name]) for name in cut.results]}

    def _equate_sizes(self, values: Mapping[str, Any]) -> None:
        """Sizes of one name become one size, by the guard that comparing them leaves."""
        named: dict[str, Any] = {}
        for name, axes in self._open_axes.items():
            for axis, size in enumerate(getattr(values[name], "shape", ())):
                if label := axes.get(axis):
                    bool(named.setdefault(label, size) == size)

    def _cut(self, done: frozenset[Step], stuck: frozenset[Step], varying: dict[str, Any]) -> _Cut:
        graph = self._graph
        left = [step for step in graph.steps if step not in done]
        freed = tuple(name for step in left if step in stuck for name in step.outputs if name)
        first = _part(graph, left, varying, freed)
        rest = _part(graph, [step for step in left if step not in stuck], {*varying, *freed}, graph.outputs)
        is_last = not stuck or set(graph.outputs) <= {*varying, *freed}
        wanted = [*first.inputs, *(graph.outputs if is_last else rest.inputs)]
        results = tuple(name for name in dict.fromkeys(wanted) if name not in ("", *graph.inputs, *freed))
        open_axes = {name: _open_axes(varying[name]) for name in rest.inputs if name in varying}
        return _Cut(results, first, None if is_last else Stage(rest, open_axes, self._weights))


def _uses(step: Step) -> set[str]:
    return {*step.inputs, *free_names(step)} - {""}


def _part(graph: Graph, steps: Sequence[Step], given: Collection[str], outputs: Iterable[str]) -> Graph:
    """Those of the steps that the outputs need, as a function of those of the given values that they need."""
    kept, needed = [], set(outputs := tuple(outputs)) - {""}
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed |= _uses(step)
    return Graph(tuple(sorted(needed.intersection(given))), kept[::-1], outputs, graph.constants)


def _open_axes(value: Any) -> dict[int, str | None]:
    sizes = value._node.shape if isinstance(value, td.Array) else ()
    return {axis: str(size) for axis, size in enumerate(sizes) if not isinstance(size, int)}
