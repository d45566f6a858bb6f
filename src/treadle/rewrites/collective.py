"""What the rewrites must know of an operation that other processes take part in.

Every process must run the same ones in the same order. So whatever repeats, drops or moves work asks first
whether it holds one.
"""

from __future__ import annotations

from collections.abc import Iterable

from treadle.ir.graph.graph import Graph, bodies
from treadle.ir.graph.node import Bundle, Node
from treadle.rewrites.nested import Nested


class Collective(Nested):
    has_effect = True

    def complete(self, nodes: Iterable[Node | None]) -> None:
        """Evaluate these nodes now, after every collective that came before."""
        raise NotImplementedError(self.name)


def collective_of(node: Node) -> Collective | None:
    """The node's primitive if that is a collective, or else one that its graphs or its rules hold."""
    if not isinstance(node, Bundle):
        return None
    if isinstance(node.op, Collective):
        return node.op
    return _first(map(collective_in, (*bodies(node.attrs), *node.op.rule_graphs(node.attrs))))


def collective_in(graph: Graph) -> Collective | None:
    if not graph.has_effect:
        return None
    return graph.derive("collective", lambda: [_first(map(collective_of, graph.body))])[0]


def _first(found: Iterable[Collective | None]) -> Collective | None:
    return next(filter(None, found), None)
