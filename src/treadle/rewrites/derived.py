"""The derivatives of a closed graph, as closed graphs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple, TypeVar

from treadle.ir.graph import Graph, replay
from treadle.ir.leaves import placeholder
from treadle.ir.node import Node, next_serial
from treadle.ir.scope import Scope, entered
from treadle.ir.trace import extract
from treadle.primitives.views import iota
from treadle.rewrites.differentiation import Tape, linearize, push_forward

T = TypeVar("T")


def scatter_by(mask: Sequence[bool], items: Iterable[T]) -> list[T | None]:
    """The inverse of `compress`: the items where the mask is true, and None elsewhere."""
    remaining = iter(items)
    return [next(remaining) if present else None for present in mask]


def _like(nodes: Iterable[Node]) -> list[Node]:
    return [placeholder(*node.type) for node in nodes]


def with_tangents(graph: Graph, active: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """A graph that also takes the tangents of the active inputs, and returns those that are not zero."""
    with entered(Scope()):
        inputs, tangents = _like(graph.inputs), _like(compress(graph.inputs, active))
        start = next_serial()
        tape = Tape(list(compress(inputs, active)), replay(graph, inputs), start)
        outputs, derivatives = push_forward(tape, tangents)
    nonzero = [derivative is not None for derivative in derivatives]
    return Graph([*inputs, *tangents], [*outputs, *filter(None, derivatives)]), nonzero


class Backward(NamedTuple):
    """Takes the given cotangents and then the `saved` values, and returns the `nonzero` cotangents."""

    graph: Graph
    saved: list[int]  # positions among the forward graph's inputs and then its outputs
    nonzero: list[bool]  # for each input of the forward graph


class Linearized:
    """A graph split for reverse mode. `forward` returns its outputs, and then what `backward` needs."""

    def __init__(self, graph: Graph, active: tuple[bool, ...], wanted: tuple[bool, ...]) -> None:
        self._active, self._wanted = active, wanted
        with entered(Scope()):
            inputs = _like(graph.inputs)
            start = next_serial()
            outputs = replay(graph, inputs)
            tape = Tape(list(compress(inputs, active)), [*compress(outputs, wanted), *outputs], start)
            values, self._pullback = linearize(tape, sum(wanted))
        self._outputs = values[sum(wanted) :]
        known = {*inputs, *self._outputs}
        residuals = [node for node in self._transpose(wanted)[1] if node not in known]
        self.forward = Graph(inputs, [*self._outputs, *residuals])

    def backward(self, given: tuple[bool, ...]) -> Backward:
        """The backward pass from the outputs whose cotangents are `given`, all of them wanted."""

        def derive() -> Backward:
            graph, used, nonzero = self._transpose(given)
            positions = {node: i for i, node in enumerate((*self.forward.inputs, *self.forward.outputs))}
            return Backward(graph, [positions[node] for node in used], nonzero)

        return self.forward.derive(("backward", given), derive)

    def _transpose(self, given: tuple[bool, ...]) -> tuple[Graph, list[Node], list[bool]]:
        with entered(Scope()):
            start = next_serial()
            cotangents = _like(compress(self._outputs, given))
            derivatives = self._pullback(list(compress(scatter_by(given, cotangents), self._wanted)))
        # A view is free to make again, and a broadcast is far larger than what it views.
        graph, used = extract(
            cotangents,
            list(filter(None, derivatives)),
            lambda node: node.serial > start or node.op.is_view or node.op is iota,
        )
        return graph, used, [node is not None for node in scatter_by(self._active, derivatives)]
