"""Compiled code for pending nodes, found again by their structure.

Scalars and arrays are inputs and sizes are left to run time, so a plan serves any values, and its
kernels any shapes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import compress
from operator import call
from typing import Any, NamedTuple

from treadle.core.residence import is_free, stream_of
from treadle.core.streams import default_stream
from treadle.ir.graph.graph import by_serial
from treadle.ir.graph.leaves import Leaf
from treadle.ir.graph.node import Bundle, Node
from treadle.ir.memo import Memo
from treadle.ir.trace import extract, unreadable
from treadle.rewrites.sparsity import Sparsity, row_cone
from treadle.runtime.backend import Executable, Options
from treadle.runtime.references import SOLE_REFERENCE
from treadle.runtime.state import runtime
from treadle.runtime.stream import Stream


class Plan(NamedTuple):
    """An executable for some pending nodes. `inputs` and `outputs` are positions in the walk."""

    executable: Executable
    inputs: list[int]
    outputs: list[int]
    unreachable: list[bool]  # for each input, whether it goes once the outputs have been computed


class Structure(NamedTuple):
    #: Each node's reference count if nothing outside the walk holds it.
    references: list[int]
    #: A plan for each pattern of which nodes are held.
    plans: Memo[tuple[bool, ...], Plan]


def walk(roots: list[Node], stream: Stream) -> tuple[list[Node], list[bool], tuple[Any, ...] | None]:
    """The distinct roots and all that they need, which of those are pending, and a key for the structure.

    There is no key if some of the work belongs to another stream. All that follows goes by this snapshot, since
    a signal handler may evaluate a node at any time.
    """
    nodes, is_pending = roots.copy(), []
    positions = {nodes[0]: 0} if len(nodes) == 1 else {node: position for position, node in enumerate(nodes)}
    key: list[Any] = [stream._backend, len(nodes)]
    append = key.append
    scope, is_local = None, not runtime.gpu  # with one, it is decided below
    for node in nodes:
        if node.data is not None:
            is_pending.append(False)
            append(node.shape)
            append(node.dtype)
            continue
        is_pending.append(True)
        if node.scope is not scope and node.inputs:
            scope = node.scope
            is_local = is_local and (scope.stream or default_stream()) is stream
        op = node.op
        append(op)
        if node.attrs:
            append((node.attrs, node.origin, node.scope.names) if op.can_fail else node.attrs)
        for operand in node.inputs:
            if operand in positions:
                append(positions[operand])
            else:
                positions[operand] = len(nodes)
                nodes.append(operand)
                append(None)
        if type(node) is Bundle and not op.is_opaque:  # a composite computes at once all its results that are in use
            for sibling in filter(None, map(call, (*node.results, *node.byproducts))):
                if sibling not in positions and sibling.data is None:
                    positions[sibling] = len(nodes)
                    nodes.append(sibling)
    if runtime.gpu:
        is_local = all(stream_of(x) is stream or is_free(x) for x in nodes if x.data is None and x.inputs)
    return nodes, is_pending, tuple(key) if is_local else None


def structure_of(nodes: list[Node], is_pending: list[bool], key: tuple[Any, ...]) -> Structure | None:
    """The cached `Structure` of a walk, or None if it includes a call, which runs as a program of its own."""
    structure: Structure | None = runtime.structures.get(key)
    if structure is not None:
        return structure
    pending = list(compress(nodes, is_pending))
    require_values(pending)
    if any(node.op.is_opaque for node in pending):
        return None
    uses = Counter(operand for node in pending for operand in node.inputs)
    return runtime.structures.store(key, Structure([SOLE_REFERENCE + uses[node] for node in nodes], Memo(16)))


def require_values(nodes: list[Node]) -> None:
    for node in nodes:
        if node.data is None and isinstance(node.op, Leaf):
            raise unreadable(node)


def planner(
    nodes: list[Node], is_pending: list[bool], roots: int, held: tuple[bool, ...], stream: Stream
) -> Callable[[], Plan]:
    """A function that compiles a plan from a copy of the nodes, and so needs no lock.

    The plan computes the roots, and whatever else is `held`, lest it be computed over and over.
    A held view is free to compute again, so what it views is kept instead. So it is with a sparse gradient.
    """
    pending = set(compress(nodes, is_pending))
    wanted = pending.intersection(nodes[:roots])
    reachable = {node for node, is_held in zip(nodes, held) if is_held}
    sparsity = Sparsity(sorted(pending, key=by_serial))
    for node in sorted(nodes, key=by_serial, reverse=True):
        if node in reachable and node in pending and node not in wanted:
            if node.op.is_view or isinstance(node, Bundle):
                reachable.update(node.inputs)
            elif sparsity.is_one_gradient(node):
                cone = set(row_cone(node))
                reachable.update(x for member in cone for x in member.inputs if x not in cone)
            elif node.inputs:
                wanted.add(node)
    inputs = [position for position, node in enumerate(nodes) if node not in pending]
    outputs = [position for position, node in enumerate(nodes) if node in wanted]
    unreachable = [nodes[position] not in reachable for position in inputs]
    graph, _ = extract([nodes[p] for p in inputs], [nodes[p] for p in outputs], pending.__contains__)
    donatable = [position for position, goes in enumerate(unreachable) if goes]
    options = Options(atomic=False, donatable=donatable, specialize=False)

    return lambda: Plan(stream._backend.compile(graph, options), inputs, outputs, unreachable)
