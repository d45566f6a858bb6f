"""Freezing a program's parameters, and constant folding whatever depends on them alone."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from treadle.core.executables import Owner
from treadle.export.prepacking import rearranges, with_weights_in_panels
from treadle.export.roles import frozen
from treadle.ir.dtypes import is_float
from treadle.ir.graph.graph import Graph, has_effect, reachable, replay, rewrite
from treadle.ir.graph.instances import has_names
from treadle.ir.graph.min_cut import latest_min_cut
from treadle.ir.graph.node import Bundle, Node, reapply
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.sizes import hint, product, same, same_shape
from treadle.primitives.arithmetic import div, mul, neg, sub
from treadle.primitives.checks import in_range
from treadle.primitives.convolution import conv
from treadle.primitives.elementwise import Elementwise, add
from treadle.primitives.matmul import matmul, transposed
from treadle.primitives.views import broadcast, reshape, transpose
from treadle.program.parameters import is_own
from treadle.program.program import Program
from treadle.rewrites.call import call

#: A function that costs more than `_CHEAP` is stored beside its operand, if such extras add no more than this share.
_ALLOWANCE = 1 / 200
_CHEAP = 8


def for_inference(program: Program) -> Program:
    """The same function, whose only parameters are the refs that it writes. Folding a scale changes rounding."""
    closure, graph = program._closure, rewrite(program._closure.graph, _without_calls)
    first, cells = program._arrays, closure.cells
    kept = [n for n, cell in enumerate(cells) if n < program._passed or n in closure.written or is_own(cell)]
    held = dict(enumerate(program._held(), program._passed))
    fixed = {graph.inputs[first + n]: x.value for n, x in held.items() if n not in kept}

    varying = [*graph.inputs[:first], *(graph.inputs[first + n] for n in kept)]
    graph = _merged(Graph([*varying, *fixed], graph.outputs), len(varying))
    # The first round shows which weights are stored, and so can take a scale. The second stores them with it.
    graph, constants = _precomputed(graph, len(varying), list(fixed.values()))
    graph, constants = _precomputed(_Scales(graph, len(varying)).folded, len(varying), constants)
    graph, constants = with_weights_in_panels(graph, constants)

    written = tuple([kept.index(n) for n in closure.written])
    closure = replace(
        closure, graph=graph, cells=tuple([cells[n] for n in kept]), captures=(*constants,), written=written, unused=()
    )
    names = [held[n].name for n in kept[program._passed :]] + [None] * len(constants)
    owner = Owner(sublinear=program._memory_config)
    return type(program)(replace(program._traced, closure=closure, original=graph), owner, names)


def _without_calls(node: Node, inputs: list[Node]) -> Any:
    """A rule that inlines calls. Unlike `inline_calls`, it keeps functions with custom derivatives."""
    return replay(node.attrs[0], inputs, _without_calls) if node.op is call else reapply(node, inputs)


def _can_be_known(node: Node) -> bool:
    """Whether the node can be folded, given fixed operands. A fixed index that is out of range may as well fail now."""
    return (node.op is in_range or not has_effect(node)) and not has_names((node.shape, node.attrs))


def _merged(graph: Graph, varying: int) -> Graph:
    """CSE of the fixed values, so that a layer which is called twice has one `weight.T`."""
    inputs = [_leaf_like(x, x.op) for x in graph.inputs]
    fixed = set(inputs[varying:])
    recorded: dict[tuple[Any, ...], Node] = {}

    def rule(node: Node, operands: list[Node]) -> Any:
        made = reapply(node, operands)
        if isinstance(made, Node) and fixed.issuperset(operands) and _can_be_known(node):
            made = recorded.setdefault((node.op, node.attrs, *operands), made)
            fixed.add(made)
        return made

    with entered(Scope()):
        return Graph(inputs, replay(graph, inputs, rule))


class _Scales:
    """Moves a fixed scale for each channel into the weights of the product before it, and merges the shifts."""

    def __init__(self, graph: Graph, varying: int) -> None:
        """The inputs after the first `varying` are fixed."""
        self._uses = Counter([operand for node in graph.body for operand in node.inputs] + list(graph.outputs))
        inputs = [_leaf_like(x, x.op) for x in graph.inputs]
        #: In the new graph: the values that have several readers, and whether each value is fixed.
        self._shared = {new for old, new in zip(graph.inputs, inputs) if self._uses[old] > 1}
        self._known = {x: position >= varying for position, x in enumerate(inputs)}
        #: The values that the file will hold.
        self._stored = set(inputs[varying:])
        with entered(Scope()):
            self.folded = Graph(inputs, replay(graph, inputs, self._rule))

    def _rule(self, node: Node, inputs: list[Node]) -> Any:
        made = (node.op in (add, sub, mul, div) and self._absorbed(node, *inputs)) or reapply(node, inputs)
        for value in made if isinstance(made, list) else [made]:
            self._is_known(value)  # in order, so that it never has far to look
        if self._uses[node] > 1 and isinstance(made, Node):
            self._shared.add(made)
        return made

    def _is_known(self, node: Node) -> bool:
        if node not in self._known:
            self._known[node] = all(map(self._is_known, node.inputs)) and _can_be_known(node)
        return self._known[node]

    def _absorbed(self, node: Node, y: Node, other: Node) -> Node | None:
        if node.op in (add, mul) and self._is_known(y):
            y, other = other, y
        is_fit = is_float(y.dtype) and same_shape(y.shape, node.shape) and not self._is_known(y)
        if not (is_fit and self._is_known(other)) or sum(size != 1 for size in other.shape) > 1:
            return None
        if node.op in (mul, div):
            return self._scaled(y, mul if node.op is mul else div, other)
        shift = other if node.op is add else neg(other)
        if self._is_shifted(y):
            return add(y.inputs[0], add(y.inputs[1], shift)) if _spans_one_axis(y.inputs[1], shift) else None
        return add(y, shift) if self._is_product(y) else None

    def _is_product(self, y: Node) -> bool:
        """Whether `y` is a product with fixed weights, perhaps with its rows rearranged, that nothing else reads."""
        if y in self._shared:
            return False
        if y.op is reshape and y.inputs[0].op is matmul:
            return bool(y.shape) and same(y.shape[-1], y.inputs[0].shape[-1]) and self._is_product(y.inputs[0])
        return y.op in (conv, matmul) and self._is_known(y.inputs[1])

    def _is_shifted(self, y: Node) -> bool:
        if y.op is not add or y in self._shared:
            return False
        z, shift = y.inputs
        return self._is_product(z) and self._is_known(shift) and same_shape(z.shape, y.shape)

    def _scaled(self, y: Node, op: Elementwise, scale: Node) -> Node | None:
        if self._is_shifted(y):
            z = self._scaled(y.inputs[0], op, scale) if _spans_one_axis(y.inputs[1], scale) else None
            return z and add(z, op(y.inputs[1], scale))
        if not self._is_product(y):
            return None
        after = len(y.shape) - 2 if y.op is conv else 0  # the axes after the channels
        count = product(scale.shape)
        if count != 1 and (len(scale.shape) <= after or scale.shape[-1 - after] != count):
            return None
        if y.op is reshape:
            inner = self._scaled(y.inputs[0], op, reshape(scale, (count,)))
            return inner and _like(y, [inner])
        x, w = y.inputs
        if not self._is_stored_alone(w):
            return None
        if y.op is matmul and w.op is transpose and w.attrs[0] == (1, 0):  # the weights keep their layout
            self._stored.add(scaled := op(w.inputs[0], reshape(scale, (count, 1))))
            return _like(y, [x, transposed(scaled)])
        trailing = len(w.shape) - 1 if y.op is conv else 0
        self._stored.add(scaled := op(w, reshape(scale, (count,) + (1,) * trailing)))
        return _like(y, [x, scaled])

    def _is_stored_alone(self, weights: Node) -> bool:
        """Whether scaled weights could take their place in the file. Not so if they are shared, or widened int8."""
        while weights not in self._shared and rearranges(weights):
            weights = weights.inputs[0]
        return weights in self._stored and weights not in self._shared


def _spans_one_axis(first: Node, second: Node) -> bool:
    """Whether they vary along the same axis alone, if any, so that combining them makes nothing larger."""
    return len({axis for x in (first, second) for axis, size in enumerate(reversed(x.shape)) if size != 1}) <= 1


def _like(node: Node, inputs: list[Node]) -> Node:
    """The same operation on other operands, under its own name and line."""
    with entered(Scope(node.scope.names, source=node.origin)):
        return node.op.bind(inputs, *node.attrs)


def _leaf_like(node: Node, op: Any) -> Node:
    return Node(op, (), (), *node.type, Scope(node.scope.names), node.origin, 0)


def _precomputed(graph: Graph, varying: int, values: list[Node]) -> tuple[Graph, list[Node]]:
    """The graph with new fixed inputs, which are computed from the old ones, and their values, not yet evaluated."""
    arguments, leaves = graph.inputs[:varying], graph.inputs[varying:]
    stored = _worth_storing(graph, leaves)
    known = dict(zip(leaves, values))
    if computed := [node for node in stored if node not in known]:
        known |= zip(computed, call.apply(values, rewrite(Graph(leaves, computed), reapply), ()))
    inputs = [*(_leaf_like(x, x.op) for x in arguments), *(_leaf_like(x, frozen) for x in stored)]
    with entered(Scope()):
        outputs = replay(Graph([*arguments, *stored], graph.outputs), inputs)
    return Graph(inputs, outputs), [known[node] for node in stored]


def _worth_storing(graph: Graph, leaves: tuple[Node, ...]) -> list[Node]:
    """The fixed values with the fewest bytes in all that can replace the leaves, and on a tie the latest.

    So `exp(w)` replaces `w`, but `int8_weights * scale` is computed on each call, from a quarter of the bytes.
    """
    costs: dict[Node, float] = {leaf: _bytes(leaf) for leaf in leaves}
    read = list(graph.outputs)  # and the operands of what must run on each call
    for node in graph.body:
        if all(operand in costs for operand in node.inputs) and _can_be_known(node):
            is_storable = not (isinstance(node, Bundle) or node.op is broadcast or rearranges(node) or 0 in node.shape)
            costs[node] = _bytes(node) if is_storable else math.inf
        else:
            read += node.inputs
    cut = latest_min_cut(costs, leaves, [node for node in read if node in costs])

    allowance = _ALLOWANCE * sum(costs[node] for node in cut)
    for node in reachable(read, lambda node: node in costs and node not in cut):
        if node.op.cost > _CHEAP and cut.issuperset(node.inputs) and costs[node] <= allowance:
            allowance -= costs[node]
            cut.add(node)
    used = {*read, *(operand for node in reachable(read, lambda node: node not in cut) for operand in node.inputs)}
    return [node for node in costs if node in cut and node in used]


def _bytes(node: Node) -> int:
    return hint(product(node.shape)) * node.dtype.itemsize
