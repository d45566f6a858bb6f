"""The derivatives of a closed graph, as closed graphs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple, TypeVar

from treadle.ir.dtypes import accumulator, int64
from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.leaves import constant, placeholder
from treadle.ir.graph.node import Bundle, Node, Type, next_serial
from treadle.ir.scope import RECOMPUTED, closed_scope, current, entered
from treadle.ir.shapes.sizes import hint, product
from treadle.ir.trace import extract
from treadle.primitives.views import is_differentiable, zeros_like
from treadle.rewrites.collective import collective_in
from treadle.rewrites.cotangents import widened
from treadle.rewrites.differentiation import Tape, linearize, push_forward
from treadle.rewrites.guarding import muted
from treadle.rewrites.predication import with_predicated_updates

T = TypeVar("T")


def scatter_by(mask: Sequence[bool], items: Iterable[T]) -> list[T | None]:
    """The inverse of `compress`: the items where the mask is true, and None elsewhere."""
    remaining = iter(items)
    return [next(remaining) if present else None for present in mask]


def _like(nodes: Iterable[Node]) -> list[Node]:
    return [placeholder(*node.type) for node in nodes]


def types_of(nodes: Iterable[Node]) -> list[Type]:
    return [node.type for node in nodes]


def union(*masks: Sequence[bool]) -> tuple[bool, ...]:
    return tuple(map(any, zip(*masks, strict=True)))


def or_zeros(derivatives: Sequence[Node | None], values: Sequence[Node], mask: Sequence[bool]) -> list[Node]:
    """The derivatives that the mask picks, with zeros like the value for each that is None."""
    return [derivative or zeros_like(x) for derivative, x in compress(zip(derivatives, values), mask)]


def with_tangents(
    graph: Graph, active: tuple[bool, ...], forced: tuple[bool, ...] = ()
) -> tuple[Graph, tuple[bool, ...]]:
    """A graph that also takes the tangents of the active inputs, and a mask of the outputs whose tangents it returns.

    They are the ones that are not zero, and the `forced` ones.
    """

    def derive() -> tuple[Graph, tuple[bool, ...]]:
        with entered(closed_scope()):
            inputs, tangents = _like(graph.inputs), _like(compress(graph.inputs, active))
            start = next_serial()
            tape = Tape(list(compress(inputs, active)), replay(with_predicated_updates(graph), inputs), start)
            outputs, derivatives = push_forward(tape, tangents)
            nonzero = union([x is not None for x in derivatives], forced or [False] * len(outputs))
            return Graph([*inputs, *tangents], [*outputs, *or_zeros(derivatives, outputs, nonzero)]), nonzero

    return graph.derive(("jvp", active, forced), derive)


def dependents(graph: Graph, active: tuple[bool, ...]) -> list[bool]:
    """Which outputs may have derivatives with respect to the active inputs."""
    reached = set(compress(graph.inputs, active))
    for node in graph.body:
        if (isinstance(node, Bundle) or is_differentiable(node)) and not reached.isdisjoint(node.inputs):
            reached.add(node)
    return [node in reached for node in graph.outputs]


class Backward(NamedTuple):
    """A backward graph. It takes the given cotangents, wide, and then the `saved` values, and returns the `nonzero`
    cotangents."""

    graph: Graph
    saved: list[int]  # positions among the forward graph's inputs and then its outputs
    nonzero: list[bool]  # for each input of the forward graph


class Linearized:
    """A graph split for reverse mode. `forward` returns its outputs, and then what `backward` needs."""

    def __init__(self, graph: Graph, active: tuple[bool, ...], wanted: tuple[bool, ...]) -> None:
        self._active, self._wanted = active, wanted
        with entered(closed_scope()):
            inputs = _like(graph.inputs)
            start = next_serial()
            outputs = replay(with_predicated_updates(graph), inputs)
            tape = Tape(list(compress(inputs, active)), [*compress(outputs, wanted), *outputs], start)
            values, self._pullback = linearize(tape, sum(wanted))
        self._outputs = values[sum(wanted) :]
        known = {*inputs, *self._outputs}
        residuals = [node for node in self._transpose(wanted)[1] if node not in known]
        self.forward = Graph(inputs, [*self._outputs, *residuals])

    @classmethod
    def of(cls, graph: Graph, active: tuple[bool, ...], wanted: tuple[bool, ...]) -> Linearized:
        return graph.derive(("vjp", active, wanted), lambda: cls(graph, active, wanted))

    def backward(self, given: tuple[bool, ...]) -> Backward:
        """The backward pass from the outputs whose cotangents are `given`, all of them wanted."""

        def derive() -> Backward:
            graph, used, nonzero = self._transpose(given)
            positions = {node: i for i, node in enumerate((*self.forward.inputs, *self.forward.outputs))}
            return Backward(graph, [positions[node] for node in used], nonzero)

        return self.forward.derive(("backward", given), derive)

    def again(self, inputs: Sequence[Node], cotangents: Sequence[Node], given: tuple[bool, ...]) -> list[Node]:
        """Record the backward pass, after recomputing as much of the forward pass as it needs, without its prints."""
        backward, values = self.backward(given), (*self.forward.inputs, *self.forward.outputs)
        needed = Graph(self.forward.inputs, [values[position] for position in backward.saved])
        with entered(current.get().named(RECOMPUTED)):
            operands = _with_results(list(map(widened, cotangents)), muted(needed), inputs)
        return replay(backward.graph, operands)

    def _transpose(self, given: tuple[bool, ...]) -> tuple[Graph, list[Node], list[bool]]:
        with entered(closed_scope()):
            start = next_serial()
            cotangents = [placeholder(x.shape, accumulator(x.dtype)) for x in compress(self._outputs, given)]
            derivatives = self._pullback(list(compress(scatter_by(given, cotangents), self._wanted)))
        graph, used = extract(
            cotangents,
            list(filter(None, derivatives)),
            lambda node: node.serial > start or _is_free(node),
        )
        return graph, used, [node is not None for node in scatter_by(self._active, derivatives)]


def _with_results(cotangents: Sequence[Node], graph: Graph, inputs: Sequence[Node]) -> list[Node]:
    """The cotangents and the graph's results. Its collectives run after the cotangents are computed, and before they
    are used."""
    from treadle.rewrites.cond import cond  # imported late: that module imports this one

    if not collective_in(graph):
        return [*cotangents, *replay(graph, inputs)]
    operands, count = [*cotangents, *inputs], len(cotangents)
    whole = build_graph(types_of(operands), lambda xs: [*xs[:count], *replay(graph, xs[count:])])
    return cond.apply([constant(0, int64), *operands], (whole,), ())  # a cond with one branch is scheduled as a unit


def _is_free(node: Node) -> bool:
    """Whether to make a value again instead of saving it: a view is free, and a slice is the smaller to save."""
    if node.op.is_view:
        return hint(product(node.inputs[0].shape)) <= hint(product(node.shape))
    return not node.inputs
