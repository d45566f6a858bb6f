"""Hoisting the packing of weights out of a call, into *prologues* whose results are kept until the weights change.

f(x, w) = matmul(x, pack(w.T))   becomes   f(x, w, panels) = matmul(x, panels)   and   prologue(w) = pack(w.T)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from treadle.compiler.routines.gemm import pack
from treadle.ir.graph.graph import Graph, has_effect, interned, replay
from treadle.ir.graph.instances import has_names
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Bundle, Node, reapply
from treadle.ir.scope import Scope, entered


class Prologue(NamedTuple):
    """A function of the input at `position`. Equal functions are the same object, so programs share their results."""

    position: int
    graph: Graph


def sole_sources(graph: Graph, constants: Collection[int]) -> dict[Node, Node]:
    """For each value of a fixed shape that follows from just one of the inputs at `constants`, that input."""
    sources = {x: x for x in map(graph.inputs.__getitem__, constants) if not has_names(x.shape)}
    literal: set[Node] = set()
    for node in graph.body if sources else ():
        found = {sources.get(x) for x in node.inputs if x not in literal}
        if None in found or len(found) > 1 or isinstance(node, Bundle):
            continue
        if has_effect(node) or has_names((node.shape, node.attrs)):
            continue
        if source := next(iter(found), None):
            sources[node] = source
        else:
            literal.add(node)
    return sources


def split_prologues(graph: Graph, constants: Collection[int]) -> tuple[Graph, list[Prologue]]:
    """The graph with one more input for each prologue, and the prologues."""
    packs = [node for node in graph.body if node.op is pack]
    sources = sole_sources(graph, constants) if packs else {}
    forms = Counter(map(sources.get, packs))
    kept = [node for node in packs if node in sources and forms[sources[node]] == 1]
    if not kept:
        return graph, []
    prologues = [Prologue(graph.inputs.index(sources[x]), _anonymous(Graph([sources[x]], [x]))) for x in kept]
    whole = Graph([*graph.inputs, *kept], graph.outputs)
    with entered(Scope()):
        inputs = [Node(x.op, (), (), *x.type, x.scope, x.origin, 0) for x in graph.inputs]
        inputs += [placeholder(*node.type) for node in kept]
        return Graph(inputs, replay(whole, inputs)), prologues


def _anonymous(graph: Graph) -> Graph:
    """The graph with no names or lines, as the one object that stands for all graphs like it."""
    with entered(Scope(source=(_anonymous.__code__, 0))):
        values = {x: placeholder(*x.type) for x in graph.inputs}
        inputs = list(values.values())
        for node in graph.body:
            values[node] = reapply(node, [values[x] for x in node.inputs])
        return interned(Graph(inputs, [values[x] for x in graph.outputs]))
