"""Following masks through the nodes that the rules of differentiation record.

The rules know nothing of masks. What they record is linear in the derivative that they were given, so its zeros can be
followed forward from each selection, in either mode. Each product with a partial derivative is then masked again:

    select(x > 0, t, 0) / (2 * sqrt(x))    becomes    select(x > 0, select(x > 0, t, 0) / (2 * sqrt(x)), 0)

A zero that no selection made has no mask, so its product with infinity stays NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.dtypes import is_inexact
from treadle.ir.graph.graph import reachable
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Bundle, Node, reapply, result
from treadle.ir.scope import entered
from treadle.primitives.arithmetic import div, mul
from treadle.primitives.elementwise import select
from treadle.primitives.views import identity, is_differentiable
from treadle.rewrites.cotangents import is_zero
from treadle.rewrites.masks.mask import Form, Mask, uniform
from treadle.rewrites.masks.nested import through_graphs
from treadle.rewrites.masks.rules import keeps_zero, mask_of


class Masker:
    """The masks of one pass. In one that `is_forward`, a node that holds graphs may give values beside derivatives."""

    def __init__(self, is_forward: bool) -> None:
        self.is_forward = is_forward
        #: For each node that is a derivative, or is made from one. Its serial stands for it, since to hold it would
        #: have it stored.
        self._masks: dict[int, Mask | None] = {}
        #: Whether any product has needed masking.
        self.has_masked = False

    def note(self, derivative: Node, mask: Mask | None) -> None:
        self._masks[derivative.serial] = mask

    def mask(self, x: Node) -> Mask | None:
        return self._masks[x.serial] if x.serial in self._masks else uniform(False) if is_zero(x) else None

    def form(self, x: Node) -> Form:
        return Form(x.serial in self._masks, mask.axes if (mask := self.mask(x)) else None)

    def adopted(self, x: Node, start: int) -> Node:
        """A node that counts as a derivative. One from before `start` may also be a value, and so gets another."""
        if x.serial not in self._masks:
            is_own = x.serial > start or (x.op is constant and x.data is None)
            mask, x = self.mask(x), x if is_own else identity(x)
            self.note(x, mask)
        return x

    def applied(self, nodes: Sequence[Any], start: int) -> list[Any]:
        """The nodes, with masks in all that has been recorded for them since `start`. None stays as it is."""
        changed: dict[Node, Any] = {}
        # No other thread can reach these nodes yet.
        for node in reachable(filter(None, nodes), lambda x: x.serial > start and x.data is None):
            is_changed = not changed.keys().isdisjoint(node.inputs)
            if node.op is result:
                made = changed[node.inputs[0]][node.attrs[0]] if is_changed else node
            elif is_changed or isinstance(node, Bundle):
                with entered(node.scope):
                    inputs = [changed.get(x, x) for x in node.inputs]
                    made = (
                        self._results(node, inputs) if isinstance(node, Bundle) else self._value(reapply(node, inputs))
                    )
            else:
                made = self._value(node)
            if made is not node:
                changed[node] = made
        return [changed.get(x, x) for x in nodes]

    def _value(self, node: Node) -> Node:
        op, known = node.op, self._masks
        linear = [x.serial in known for x in node.inputs]
        if not (True in linear and is_differentiable(node)):
            return node
        if (op is mul and False in linear) or (op is div and not linear[1]):
            derivative, factor = node.inputs if linear[0] else node.inputs[::-1]
            mask = known[derivative.serial]
            if mask and not keeps_zero(node, factor):
                with entered(node.scope):
                    node, self.has_masked = select(mask.value, node, 0), True
        else:
            mask = mask_of(node, list(map(self.mask, node.inputs)))
        known[node.serial] = mask
        return node

    def _results(self, node: Bundle, inputs: list[Node]) -> list[Node]:
        is_linear = not node.has_run and any(x.serial in self._masks for x in inputs)
        if is_linear and (found := through_graphs(self, node, inputs)) is not None:
            return found
        results: list[Node] = node.all_results() if node.has_run or inputs == [*node.inputs] else reapply(node, inputs)
        if is_linear and not (self.is_forward and node.op.is_opaque):
            self._masks.update({x.serial: None for x in results if is_inexact(x.dtype)})
        return results
