"""Graphs with named sizes, and their instances at particular values of the names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

from treadle.ir.graph.graph import Graph, replay
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, reapply_with
from treadle.ir.memo import Memo, cached_property
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ir.shapes.sizes import Size, Symbolic, substituted


def with_sizes(value: Any, sizes: Mapping[str, Size]) -> Any:
    """A size, a graph, or an attribute that holds some, with these values for the names."""
    if isinstance(value, Symbolic):
        return substituted(value, sizes)
    if isinstance(value, Graph):
        with entered(Scope()):
            inputs = [leaf_with_sizes(x, sizes) for x in value.inputs]
            return Graph(
                inputs, replay(value, inputs, lambda x, xs: reapply_with(x.op, xs, with_sizes(x.attrs, sizes)))
            )
    if type(value) is tuple:
        return tuple([with_sizes(item, sizes) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: with_sizes(item, sizes) for name, item in vars(value).items()})
    return value


def has_names(value: Any) -> bool:
    """Whether a size, a graph, or an attribute that holds some, depends on a named size."""
    if isinstance(value, Graph):
        return any(has_names((node.shape, node.attrs)) for node in (*value.inputs, *value.body))
    return any(map(has_names, value)) if isinstance(value, tuple) else isinstance(value, Symbolic)


def shape_env_of(graph: Graph) -> ShapeEnv:
    known = (size.shape_env for x in graph.inputs for size in x.shape if isinstance(size, Symbolic))
    return next(known, None) or ShapeEnv()


def specialized(graph: Graph, fixed: Mapping[str, int], examples: Mapping[str, int]) -> Graph:
    """The graph to compile: the `fixed` names become constants, and the others take these `examples`."""
    return with_sizes(graph, shape_env_of(graph).specialized(fixed, examples))


def leaf_with_sizes(leaf: Node, sizes: Mapping[str, Size]) -> Node:
    return Node(leaf.op, (), (), with_sizes(leaf.shape, sizes), leaf.dtype, Scope(leaf.scope.names), leaf.origin, 0)


class Instance(Graph):
    """A `template` at these sizes. It runs the template's code, so its own nodes are built only when they are read.

    It is quicker to make than to look up. Once a transform or the like reads it, it is cached in `kept`.
    """

    def __init__(self, template: Graph, sizes: Mapping[str, Size], kept: Instances | None = None) -> None:
        self.template, self.sizes, self._kept = template, sizes, kept
        self.derived = Memo(64)
        self.can_fail, self.has_effect = template.can_fail, template.has_effect

    @cached_property
    def _graph(self) -> Graph:
        if self._kept is not None:
            self._kept.store(tuple(self.sizes.values()), self)
        return with_sizes(self.template, self.sizes)

    def __getattr__(self, name: str) -> Any:
        if name not in ("inputs", "outputs", "body"):
            raise AttributeError(name)
        return getattr(self._graph, name)


Instances: TypeAlias = Memo[tuple[Size, ...], Instance]


def node_with_sizes(node: Node, sizes: Mapping[str, Size]) -> Node:
    """A copy of the node at these sizes, with placeholders for its operands."""
    with entered(Scope(node.scope.names, source=node.origin)):
        made = reapply_with(
            node.op, [leaf_with_sizes(placeholder(*x.type), sizes) for x in node.inputs], with_sizes(node.attrs, sizes)
        )
    return made[0].inputs[0] if isinstance(made, list) else made
