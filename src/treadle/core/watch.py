"""The nodes whose edges a differentiation in progress still needs, though they may be evaluated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from treadle.ir.graph.graph import by_serial
from treadle.ir.graph.node import Bundle, Node, edges_lock
from treadle.ir.scope import current
from treadle.primitives.views import identity, is_differentiable
from treadle.rewrites.differentiation import differentiated_inputs
from treadle.runtime.state import Watchers, runtime


@contextmanager
def watching() -> Iterator[Callable[[Node], Node]]:
    """Gives a function that makes a fresh, watched node for an argument."""
    own = frozenset([object()])

    def source(value: Node) -> Node:
        node = identity(value)
        with edges_lock:
            runtime.watched[node] = own
            runtime.watched_arguments.add(node)
        return node

    try:
        yield source
    finally:
        with edges_lock:
            for node, watchers in list(runtime.watched.items()):
                if watchers != own:
                    runtime.watched[node] = watchers - own
                    continue
                del runtime.watched[node]
                runtime.watched_arguments.discard(node)
                if node.data is not None:
                    node.inputs = ()


def watchers_of(nodes: Iterable[Node]) -> dict[Node, Watchers]:
    """The differentiations that need each node's edges, for the nodes that have any."""
    found: dict[Node, Watchers] = {}
    for node in sorted(nodes, key=by_serial):
        watchers = runtime.watched.get(node, frozenset())
        if node.data is None and _passes_derivatives(node):
            watchers = watchers.union(*(found.get(x) or runtime.watched.get(x, ()) for x in node.inputs))
        if watchers:
            found[node] = watchers
    return found


def is_differentiated(nodes: Sequence[Node], apart_from: Collection[Node] = ()) -> bool:
    """Whether a differentiation around the caller reaches any of the nodes, other than through `apart_from`."""
    if not runtime.watched or current.get().trace is None:
        return False
    pending, seen = list(nodes), set(apart_from)
    with edges_lock:
        while pending:
            if (node := pending.pop()) not in seen:
                if node in runtime.watched_arguments:
                    return True
                seen.add(node)
                pending += differentiated_inputs(node)
    return False


def _passes_derivatives(node: Node) -> bool:
    return isinstance(node, Bundle) or is_differentiable(node)
