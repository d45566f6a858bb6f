"""Forward and reverse differentiation of recorded nodes.

Both modes add nodes beside those of the function and refer to them, so a value that has been
evaluated is used as it is. Only a nested graph is recorded again, since its derivative needs values
from inside it, and with it whatever uses its results.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.ir.dtypes import is_inexact
from treadle.ir.errors import TraceError
from treadle.ir.graph.graph import map_bodies, reachable
from treadle.ir.graph.node import Bundle, Node, edges_lock, next_serial, reapply, result
from treadle.ir.scope import Scope, current, entered, is_being_staged, transformed
from treadle.primitives.views import is_differentiable
from treadle.rewrites.collective import collective_of
from treadle.rewrites.cotangents import add_cotangents, rounded_for
from treadle.rewrites.guarding import muted
from treadle.rewrites.nested import Nested, Pullback

_Nested = Callable[[Node, Node, list[Node], list[Node]], list[Node]]


class Masks(Protocol):
    """What keeps stray NaN out of a pass: see `masks/masker.py`. It goes into nested graphs, so theirs need none."""

    def adopted(self, x: Node, start: int) -> Node: ...

    def applied(self, nodes: Sequence[Any], start: int) -> list[Any]: ...


def _masked(masks: Masks | None, start: int, derivatives: Sequence[Node | None], values: Sequence[Node] = ()) -> Any:
    """The derivatives, and then the values, that a rule has recorded since `start`."""
    if masks is None:
        return [*derivatives, *values]
    found = masks.applied([*derivatives, *values], start)
    return [x and masks.adopted(x, start) for x in found[: len(derivatives)]] + found[len(derivatives) :]


@dataclass(slots=True)
class _Step:
    node: Node
    inputs: list[Node]  # a copy, since evaluation may cut the node's own
    names: tuple[str, ...]  # below the scope in which the function was called


def differentiated_inputs(node: Node) -> Sequence[Node]:
    """The operands from which a derivative can pass to the node."""
    if isinstance(node, Bundle):
        return node.inputs[node.op.differentiated_operands(node)]
    return node.inputs if is_differentiable(node) else ()


class Tape:
    """The steps from `sources` to `outputs` that depend on the sources. All are newer than `start`."""

    def __init__(self, sources: Sequence[Node], outputs: Sequence[Node], start: int) -> None:
        self.sources = list(sources)
        self.outputs = list(outputs)
        self.steps: list[_Step] = []
        #: The nodes that have a derivative with respect to the sources.
        self.active = {x for x in sources if is_inexact(x.dtype)}
        #: What stands for a node once the nested graphs before it have been recorded again.
        self.replaced: dict[Node, Any] = {}
        self.first_is_used = False
        prefix = len(current.get().names)
        dependent = set(sources)
        with edges_lock:
            for node in reachable(outputs, lambda node: node.serial > start and node not in dependent):
                if dependent.isdisjoint(node.inputs):
                    continue
                dependent.add(node)
                self.steps.append(_Step(node, list(node.inputs), node.scope.names[prefix:]))
                if not self.active.isdisjoint(differentiated_inputs(node)):
                    self.active.add(node)

    def value(self, node: Node) -> Node:
        found: Node = self.replaced.get(node, node)
        return found

    def forward(self, nested: _Nested) -> Iterator[_Step]:
        """Go through the steps, each in its own scope, and yield the active ones that are not nested.

        `nested(node, a node like it, original inputs, new inputs)` records an active nested graph again.
        """
        for step in self.steps:
            if step.node.op is result and step.node.data is None:
                _keep_in_step(step.inputs[0], [step.node])
        for step in _in_scope(self.steps, "jvp"):
            node = step.node
            inputs = [self.value(operand) for operand in step.inputs]
            if isinstance(node, Bundle):
                (self._record_again if node.op.is_opaque else self._reuse)(node, step, inputs, nested)
                continue
            if node.data is None and inputs != step.inputs:
                is_result = node.op is result
                self.replaced[node] = (
                    self.replaced[step.inputs[0]][node.attrs[0]] if is_result else reapply(node, inputs)
                )
            elif node.op is not result:
                scope = node.scope
                node.scope = Scope(current.get().names, scope.stream, scope.trace)
            if node in self.active:
                yield step

    def _reuse(self, node: Bundle, step: _Step, inputs: list[Node], nested: _Nested) -> None:
        """Differentiate a composite as it was recorded, unless its operands have changed. Its rules use its results, as
        a primitive's do."""
        like: Node = node
        if inputs == step.inputs:
            node.scope = Scope(current.get().names, node.scope.stream, node.scope.trace)
        else:
            self.replaced[node] = reapply(node, inputs)
            like = self.replaced[node][0].inputs[0]
        if node in self.active:
            nested(node, like, step.inputs, inputs)

    def _record_again(self, node: Bundle, step: _Step, inputs: list[Node], nested: _Nested) -> None:
        """Record a node that holds graphs again. Only one recording prints: the first if it is in use, or else the
        second."""
        first_is_used = self.first_is_used or node.has_run
        if node not in self.active and (first_is_used or inputs == step.inputs):
            return
        if self.first_is_used and (collective := collective_of(node)):
            raise TraceError(
                f"jacfwd and hessian cannot go through {collective.name}, as they could not keep its derivative in "
                f"order with other collectives. Use jacrev, or vmap over jvp.{node.place()}"
            )
        second, quiet = copy.copy(node), map_bodies(node.attrs, muted)
        second.inputs = tuple(inputs)
        (second if first_is_used else node).attrs = quiet
        self.replaced[node] = (
            nested(node, second, step.inputs, inputs) if node in self.active else reapply(second, inputs)
        )
        _keep_in_step(node, self.replaced[node])


def _keep_in_step(node: Node, values: Sequence[Node | None]) -> None:
    """If the node holds a collective, evaluate `values` at once, unless they are being staged.

    Which recordings of it run, and when, would otherwise depend on what this process happens to read.
    """
    if not is_being_staged() and (collective := collective_of(node)):
        collective.complete(values)


def _in_scope(steps: Iterable[_Step], *transforms: str) -> Iterator[_Step]:
    """Yield each step with the current scope set to its own, as the transforms show it.

    The caller restores the scope: a generator would do that too late after an exception.
    """
    outer = current.get()
    for step in steps:
        names = step.names
        for transform in transforms:
            names = transformed(names, transform)
        stream = step.node.scope.stream or outer.stream
        current.set(Scope(outer.names + names, stream, outer.trace, step.node.origin, outer.is_closed))
        yield step


def push_forward(
    tape: Tape, tangents: Sequence[Node], again: bool = False, masks: Masks | None = None
) -> tuple[list[Node], list[Node | None]]:
    """The tape's outputs and their tangents. With `again`, the outputs as first recorded are the ones in use."""
    tape.first_is_used = again
    known: dict[Node, Any] = dict(zip(tape.sources, _masked(masks, next_serial(), tangents), strict=True))

    def nested(node: Node, like: Node, originals: list[Node], inputs: list[Node]) -> list[Node]:
        assert isinstance(node.op, Nested)
        start = next_serial()
        results, derivatives = node.op.push_forward(like, inputs, [known.get(x) for x in originals])
        found: list[Node] = _masked(masks, start, derivatives, results)
        known[node] = found[: len(derivatives)]
        return found[len(derivatives) :]

    with entered(current.get()):
        for step in tape.forward(nested):
            node, operands = step.node, [known.get(operand) for operand in step.inputs]
            if node.op is result:
                known[node] = known[step.inputs[0]][node.attrs[0]]
            elif any(operands):
                start = next_serial()
                tangent = node.op.jvp(tape.value(node), list(map(tape.value, step.inputs)), operands)
                (known[node],) = _masked(masks, start, [tangent])
    return list(map(tape.value, tape.outputs)), [known.get(node) for node in tape.outputs]


def linearize(
    tape: Tape, count: int, new_masks: Callable[[], Masks | None] = lambda: None
) -> tuple[list[Node], Pullback]:
    """The tape's outputs, and the pullback from the first `count` of them to its sources. Cotangents may be wide."""
    # A nested graph must know which of its results get a cotangent: a zero one could turn into NaN.
    needed = tape.active.intersection(tape.outputs[:count])
    wanted: dict[Node, set[int]] = {}
    steps = []
    for step in reversed(tape.steps):
        if step.node in needed:
            steps.append(step)
            needed.update(tape.active.intersection(step.inputs[step.node.op.differentiated_operands(step.node)]))
            if step.node.op is result:
                wanted.setdefault(step.inputs[0], set()).add(step.node.attrs[0])
    tape.active = needed
    pullbacks: dict[Node, Pullback] = {}

    def nested(node: Node, like: Node, originals: list[Node], inputs: list[Node]) -> list[Node]:
        assert isinstance(node.op, Nested) and isinstance(node, Bundle)
        active = tuple([operand in needed for operand in originals])
        mask = tuple([position in wanted[node] for position in range(len(node.types))])
        results, pullbacks[node] = node.op.linearize(like, inputs, active, mask)
        return results

    with entered(current.get()):
        for _ in tape.forward(nested):
            pass

    def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
        known: dict[Node, Any] = {}
        masks = new_masks()

        def accumulate(node: Node, cotangent: Node | None) -> None:
            if cotangent is not None and node in needed:
                if node in known:
                    (cotangent,) = _masked(masks, next_serial(), [add_cotangents(known[node], cotangent)])
                known[node] = cotangent

        def rounded(node: Node, operand: Node, cotangent: Node) -> Node:
            if cotangent.dtype is not node.dtype:
                (cotangent,) = _masked(masks, next_serial(), [rounded_for(node, operand, cotangent)])
            return cotangent

        for output, cotangent in zip(tape.outputs[:count], _masked(masks, next_serial(), cotangents), strict=True):
            accumulate(output, cotangent)
        with entered(current.get()):
            for step in _in_scope(steps, "jvp", "transpose"):
                node, incoming = step.node, known.pop(step.node, None)
                if incoming is None:
                    continue
                if node.op is result:
                    (bundle,) = step.inputs
                    assert isinstance(bundle, Bundle)
                    given = rounded(node, bundle, incoming)
                    known.setdefault(bundle, [None] * len(bundle.types))[node.attrs[0]] = given
                elif node in pullbacks:
                    outgoing = _masked(masks, next_serial(), pullbacks[node](incoming))
                    _keep_in_step(node, outgoing)
                    for operand, cotangent in zip(step.inputs, outgoing, strict=True):
                        accumulate(operand, cotangent)
                else:
                    out, inputs = tape.value(node), list(map(tape.value, step.inputs))
                    given = rounded(node, inputs[0], incoming)
                    for position, operand in enumerate(step.inputs):
                        if operand in needed:
                            (cotangent,) = _masked(masks, next_serial(), [node.op.vjp(out, inputs, given, position)])
                            _name_coefficients(cotangent, incoming, out)
                            accumulate(operand, cotangent)
        return [known.get(source) for source in tape.sources]

    return list(map(tape.value, tape.outputs)), pullback


def _name_coefficients(cotangent: Node | None, incoming: Node, out: Node) -> None:
    """Give `out`'s name to what a rule computed from values alone: it belongs to the forward pass."""
    scope = current.get()
    if cotangent is None or scope.names == out.scope.names:
        return
    linear = {incoming}
    for node in reachable([cotangent], lambda node: node.scope is scope):
        if linear.isdisjoint(node.inputs):
            node.scope = Scope(out.scope.names, scope.stream, scope.trace)
        else:
            linear.add(node)
