"""Closed graphs, and the one loop that every pass over them shares."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Type, reapply, result
from treadle.ir.memo import Memo, cached_property
from treadle.ir.scope import Scope, closed_scope, current, entered, transformed

T = TypeVar("T")

by_serial = attrgetter("serial")


def reachable(roots: Iterable[Node], inside: Callable[[Node], bool]) -> list[Node]:
    """The nodes that `roots` reach by way of nodes that are `inside`, in topological order."""
    stack = list(roots)
    seen: set[Node] = set()
    found = []
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            if inside(node):
                found.append(node)
                stack += node.inputs
    found.sort(key=by_serial)
    return found


class Graph:
    """A pure function from `inputs` to `outputs`, whose nodes belong to it alone. Only `__all__` is public."""

    __all__ = ("inputs", "nodes", "outputs", "to_dot")

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], unused: Sequence[Node] = ()) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        arguments = set(inputs)
        self.body = reachable((*outputs, *unused), lambda node: node not in arguments)
        self.derived: Memo[Hashable, Any] = Memo(64)

    def nodes(self) -> Iterator[Node]:
        """Every node, in order, with those of nested graphs after the node that holds them."""
        for node in (*self.inputs, *self.body):
            yield node
            for body in bodies(node.attrs):
                yield from body.nodes()

    def graphs(self) -> Iterator[Graph]:
        """This graph, and every graph nested in it."""
        yield self
        for node in self.body:
            for body in bodies(node.attrs):
                yield from body.graphs()

    @cached_property
    def can_fail(self) -> bool:
        return any(map(can_fail, self.body))

    @cached_property
    def has_effect(self) -> bool:
        return any(map(has_effect, self.body))

    @cached_property
    def calls_back(self) -> bool:
        return any(x.op.calls_back or any(body.calls_back for body in bodies(x.attrs)) for x in self.body)

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make()`, cached on this graph under `key`."""
        found: T | None = self.derived.get(key)
        if found is None:
            found = self.derived.store(key, make())
        return found

    def __str__(self) -> str:
        from treadle.ir.graph.printer import format_graph  # imported late: the printer imports this module

        return format_graph(self)

    def to_dot(self) -> str:
        """The source of a drawing, for Graphviz."""
        from treadle.ir.graph.printer import format_dot

        return format_dot(self)


def can_fail(node: Node) -> bool:
    """Whether the node, or one in a graph that it holds, can fail when it runs."""
    return node.op.can_fail or any(body.can_fail for body in bodies(node.attrs))


def has_effect(node: Node) -> bool:
    graphs = (*bodies(node.attrs), *node.op.rule_graphs(node.attrs))
    return node.op.has_effect or any(graph.has_effect for graph in graphs)


def bodies(attrs: tuple[Any, ...]) -> tuple[Graph, ...]:
    """The graphs that a node holds. They are its first attribute: one graph, or a tuple."""
    first = attrs[0] if attrs else None
    if isinstance(first, Graph):
        return (first,)
    return first if isinstance(first, tuple) and first and isinstance(first[0], Graph) else ()


def map_bodies(attrs: tuple[Any, ...], change: Callable[[Graph], Graph]) -> tuple[Any, ...]:
    changed = tuple(map(change, bodies(attrs)))
    return (changed[0] if isinstance(attrs[0], Graph) else changed, *attrs[1:]) if changed else attrs


def build_graph(types: Iterable[Type], body: Callable[[list[Node]], Sequence[Node]]) -> Graph:
    """The graph of a function of nodes that captures nothing."""
    with entered(closed_scope()):
        inputs = [placeholder(*type_) for type_ in types]
        return Graph(inputs, body(list(inputs)))


def rewrite(graph: Graph, rule: Callable[[Node, list[Node]], Any], names: tuple[str, ...] = ()) -> Graph:
    """A graph with the same inputs, whose nodes are what `rule` makes of each of `graph`'s."""
    with entered(Scope(names)):
        inputs = [Node(x.op, (), (), *x.type, Scope(names + x.scope.names), x.origin, 0) for x in graph.inputs]
        return Graph(inputs, replay(graph, inputs, rule))


def replay(
    graph: Graph,
    arguments: Sequence[T],
    rule: Callable[[Node, list[Any]], Any] = reapply,
    transform: str = "",
) -> list[T]:
    """Interpret a graph: `rule` gives each node's value from its operands' (a list, for a compound).

    Nodes that the rule records take the source of the node in hand, and its name (as `transform`
    shows it) below the current one. With the default rule, this inlines the graph.
    """
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    outer = current.get()
    with entered(outer):
        for node in graph.body:
            if node.op is result:
                values[node] = values[node.inputs[0]][node.attrs[0]]
                continue
            names = outer.names + (transformed(node.scope.names, transform) if transform else node.scope.names)
            current.set(Scope(names, outer.stream, outer.trace, node.origin, outer.is_closed))
            values[node] = rule(node, [*map(values.__getitem__, node.inputs)])
    return [values[node] for node in graph.outputs]


_interned: Memo[Hashable, Graph] = Memo(256)


def interned(graph: Graph) -> Graph:
    """A recently seen graph with the same structure, if any, so that its `derive` cache is shared."""
    numbers = {node: number for number, node in enumerate((*graph.inputs, *graph.body))}
    steps = (
        (x.op, map_bodies(x.attrs, interned), x.type, x.origin, x.scope.names, *map(numbers.get, x.inputs))
        for x in numbers
    )
    key = (len(graph.inputs), *steps, *map(numbers.get, graph.outputs))
    return _interned.get(key) or _interned.store(key, graph)
