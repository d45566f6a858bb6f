"""The nodes whose edges a differentiation in progress still needs, though they may be evaluated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from treadle.ir.graph import by_serial, reachable
from treadle.ir.node import Bundle, Node, edges_lock
from treadle.ir.scope import current
from treadle.primitives.views import is_differentiable

Watchers = frozenset[object]

#: The arguments of each differentiation, and the evaluated nodes that depend on them.
watched: dict[Node, Watchers] = {}


@contextmanager
def watching(sources: Iterable[Node]) -> Iterator[None]:
    own = frozenset([object()])
    try:
        with edges_lock:
            watched.update(dict.fromkeys(sources, own))
        yield
    finally:
        with edges_lock:
            for node, watchers in list(watched.items()):
                if watchers != own:
                    watched[node] = watchers - own
                    continue
                del watched[node]
                if node.data is not None:
                    node.inputs = ()


def watchers_of(nodes: Iterable[Node]) -> dict[Node, Watchers]:
    """Who needs the edges of each of these nodes, for those that anyone does."""
    found: dict[Node, Watchers] = {}
    for node in sorted(nodes, key=by_serial):
        watchers = watched.get(node, frozenset())
        if node.data is None and (isinstance(node, Bundle) or is_differentiable(node)):
            watchers = watchers.union(*(found.get(x) or watched.get(x, ()) for x in node.inputs))
        if watchers:
            found[node] = watchers
    return found


def is_differentiated(nodes: list[Node]) -> bool:
    """Whether any of the nodes has a derivative in a differentiation around the caller."""
    if not watched or current.get().trace is None:
        return False
    with edges_lock:
        return not watchers_of([*nodes, *reachable(nodes, lambda node: node.data is None)]).keys().isdisjoint(nodes)
