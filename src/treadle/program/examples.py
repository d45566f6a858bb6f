"""`symbolic=False`: tracing with values at hand, and telling later whether Python would see the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.core import evaluation
from treadle.core.cells import effect_token
from treadle.core.convert import as_node
from treadle.ir.dtypes import bool_, is_float
from treadle.ir.graph.graph import Graph, build_graph, has_effect, map_bodies, reachable, replay
from treadle.ir.graph.instances import with_sizes
from treadle.ir.graph.leaves import Leaf, Literal, constant
from treadle.ir.graph.node import Node, edges_lock, reapply, reapply_with, result
from treadle.ir.scope import Scope, current, entered
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ir.trace import Cell, Setting, Trace, extract, unreadable
from treadle.primitives.arithmetic import copysign
from treadle.primitives.effects import Print, guard
from treadle.primitives.logic import and_, eq, ne, or_
from treadle.primitives.reductions import reduce_min
from treadle.primitives.views import reshape
from treadle.rewrites.derived import types_of
from treadle.rewrites.guarding import muted

#: A guard on this never holds.
_NEVER = Setting(False)


class Examples:
    """The example value of each traced node that is read, computed from the arguments with no prints or writes."""

    def __init__(self, trace: Trace, outer: Scope, given: dict[Node, Node], callers: dict[Cell, Cell]) -> None:
        """`given` has the argument for each placeholder, and `callers` the cell for each stand-in."""
        self.trace, self.outer, self.callers = trace, outer, callers
        self.values: dict[Node, Any] = dict(given)
        self.conditions: list[Node] = []

    def example_of(self, node: Node, is_read: bool) -> Node:
        here = current.get()
        with entered(self.outer):
            value = self._mirrored(node)
            if self.outer.trace and self.outer.trace.example_of:
                value = self.outer.trace.example_of(value, is_read)
        if is_read and value is not node:
            evaluation.compute([value])
            with entered(Scope(here.names, here.stream, self.trace)):
                self.conditions.append(_is_still(node, value.data.view(value.shape, value.dtype)))
            for inner in here.trace.ancestry() if here.trace else ():
                if inner.start > self.trace.start:  # it has seen a value, and so serves this once
                    inner.guards[_NEVER] = True
        return value

    def _mirrored(self, root: Node) -> Node:
        values, shape_env = self.values, self.trace.shape_env
        cells = {leaf: self.callers.get(cell, cell) for cell, leaf in self.trace.imported.items()}
        with edges_lock:
            nodes = reachable([root], lambda node: node not in values and self.trace.owns(node))
        for node in nodes:
            operands = [values.get(x, x) for x in node.inputs]
            if isinstance(node.op, Leaf):
                if node not in cells:
                    raise unreadable(node)
                values[node] = cells[node].read()
            elif node.op is result or isinstance(node.op, Print):
                values[node] = operands[0][node.attrs[0]] if node.op is result else operands[0]
            else:
                attrs = with_sizes(node.attrs, shape_env.examples) if shape_env else node.attrs
                with entered(Scope(node.scope.names, self.outer.stream, self.outer.trace, node.origin)):
                    values[node] = reapply_with(node.op, operands, map_bodies(attrs, muted))
        return values.get(root, root)

    def finish(self, outputs: Sequence[Node], guards: bool) -> None:
        """Raise what running the function would, and record the guards."""
        ends = [*outputs, *(self.trace.overlay[cell] for cell in self.trace.written)]
        is_concrete = not (self.outer.trace and self.outer.trace.staging)
        if is_concrete and any(map(has_effect, reachable(ends, self.trace.owns))):
            evaluation.compute([self.example_of(node, False) for node in ends])
        for holds in self.conditions if guards else ():
            with entered(Scope(holds.scope.names, None, self.trace, holds.origin)):
                effect_token.write(
                    guard(effect_token.read(), holds, "A value is not what Python saw when it was traced.")
                )


class _Pinning(dict[str, int]):
    def __init__(self, shape_env: ShapeEnv) -> None:
        self.shape_env = shape_env

    def __missing__(self, name: str) -> int:
        return int(self.shape_env.value_of(name))


def at_pinned_sizes(shape_env: ShapeEnv, outer: Scope, node: Node, is_read: bool) -> Node:
    """The node with its named sizes pinned, so that it can be read, if it depends on no argument's values."""
    graph, captures = extract([], [node], lambda x: x.data is None)
    if any(x.data is None and x.scope.trace and x.scope.trace.shape_env is shape_env for x in captures):
        return node
    graph = with_sizes(graph, _Pinning(shape_env))
    with entered(outer):
        (value,) = replay(graph, captures)
    return outer.trace.example_of(value, is_read) if outer.trace and outer.trace.example_of else value


def _is_still(node: Node, seen: Any) -> Node:
    node = reshape(node, tuple(map(int, node.shape)))
    old = as_node(seen) if seen.shape else constant.bind((), Literal(np.array(seen)))
    holds = eq(node, old)
    if is_float(node.dtype):
        holds = or_(and_(holds, eq(copysign(1, node), copysign(1, old))), and_(ne(node, node), ne(old, old)))
    return reshape(reduce_min(holds, range(len(holds.shape))), ())


def predicate_of(graph: Graph) -> Graph | None:
    """A graph of the same inputs, with no effects, that says whether this one's guards hold. None if it has none."""
    conditions = [node.inputs[1] for node in graph.body if node.op is guard]

    def body(xs: list[Node]) -> list[Node]:
        so_far = [constant(True, bool_)]
        needed = muted(Graph(graph.inputs, conditions))

        def rule(node: Node, inputs: list[Node]) -> Any:
            # Once one fails, what follows is not what Python would do, and might fail or never end.
            value = node.op.guarded(node, inputs, so_far[-1]) if has_effect(node) else reapply(node, inputs)
            if node in needed.outputs:
                so_far.append(and_(so_far[-1], value))
            return value

        for holds in replay(needed, xs, rule):
            so_far.append(and_(so_far[-1], holds))
        return so_far[-1:]

    return build_graph(types_of(graph.inputs), body) if conditions else None
