"""Fusion: choosing which values are stored. Every other one is computed where it is read."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from treadle.ir.dtypes import int64
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Bundle, Node
from treadle.ir.shapes.sizes import hint, product, same
from treadle.primitives.checks import Clamp, in_range
from treadle.primitives.effects import checked
from treadle.primitives.elementwise import Elementwise, add, cast
from treadle.primitives.indexing import Scatter, ScatterCombine, gather
from treadle.primitives.reductions import Reduction
from treadle.primitives.views import broadcast, iota, pad, reshape, size_value, slice_, transpose

#: The most work worth repeating for another reader, and for each element of a broadcast.
_REPEATABLE_COST = 8
_STRETCHABLE_COST = 3
#: The most nodes in one nest, which bounds both compile time and the depth of lowering. Storing a
#: view saves nothing and may cost much, so a run of views may go over.
_NEST_SIZE = 48
_NEST_SIZE_WITH_VIEWS = 80
#: The most readers that a cheap value is computed again for. A lone conversion has no such limit.
_MAX_READERS = 6

_AFFINE = (iota, constant, size_value, add, reshape, broadcast, slice_)

#: A nest that reads a value, and a number that identifies the index mapping through which it does.
_Reader = tuple[Node, int]


def choose_stored(graph: Graph, required: Iterable[Node]) -> set[Node]:
    """The nodes of the body to store, which include the `required` ones."""
    stored = {*required, *_reads_before_updates(graph)}
    free = _coordinate_changes(graph)
    cones = _estimate_cones(graph, stored, free)
    readers: defaultdict[Node, set[_Reader]] = defaultdict(set)
    stretched: set[Node] = set()  # read through a broadcast, so each element is read many times
    reread: set[Node] = set()  # read by a primitive that wants it in memory
    multiplied: set[Node] = set()  # read by an unrolled reduction, so its code is repeated
    unsuited: set[Node] = set()  # read in such a way that a check cannot be made there
    sizes: Counter[Node] = Counter()
    paths: dict[Hashable, int] = {}

    def should_store(node: Node, nests: set[_Reader]) -> bool:
        if not node.inputs and node.op.is_fusible:
            return False
        largest = max(sizes[nest] for nest, _ in nests)
        if node in free:
            return largest >= _NEST_SIZE_WITH_VIEWS
        if node.op.unrolls(node) and node in multiplied:  # or else the code would grow exponentially
            return True
        if node.op is in_range and node.shape:  # it joins the access that it guards
            return len(nests) > 1 or node in unsuited or node in reread or largest >= _NEST_SIZE
        if not _fuses(node) or node in reread or largest >= _NEST_SIZE:
            return True
        cone = cones[node]
        if len(nests) > _MAX_READERS and not (node.op is cast and cone.cost <= cast.cost):
            return True
        if node in stretched and cone.cost > _STRETCHABLE_COST:
            return True
        return len(nests) > 1 and not cone.is_cheap

    for node in reversed(graph.body):
        nests = readers.pop(node, set())
        if node in stored or should_store(node, nests):
            stored.add(node)
            nests = {(node, 0)}
        elif node.inputs:
            sizes.update(nest for nest, _ in nests)
        inlined = node not in stored
        for position, operand in enumerate(node.inputs):
            if isinstance(node.op, Elementwise) and operand.shape == node.shape:
                readers[operand] |= nests
            else:
                step = operand.shape if isinstance(node.op, Elementwise) else (node, position)
                readers[operand] |= {(n, paths.setdefault((path, step), len(paths) + 1)) for n, path in nests}
            if node.op.needs_stored(node, position) or (inlined and node in reread):
                reread.add(operand)
            if not _can_check(node, position) or (inlined and node in unsuited):
                unsuited.add(operand)
            if node.op.unrolls(node) or (inlined and node in multiplied):
                multiplied.add(operand)
            grows = node.op.is_fusible and node.op is not pad and _elements(operand) < _elements(node)
            if _elements(operand) > 1 and (grows or (inlined and node in stretched)):
                stretched.add(operand)
    return stored


def _can_check(node: Node, position: int) -> bool:
    """Whether the node reads every element of an operand, so that a bounds check fused there finds every bad index.

    An update in place must not begin before its checks have passed, so only one of a fresh array can.
    """
    if isinstance(node.op, Scatter):
        return position > 0 and node.inputs[0].op is broadcast
    if node.op is gather:
        return position > 0
    return isinstance(node.op, Elementwise | Reduction | Clamp) or node.op in (reshape, transpose, broadcast)


def _coordinate_changes(graph: Graph) -> set[Node]:
    """The nodes that are free once fused: views, affine indices, and gathers at those, as in `x[ds(start, size)]`."""
    affine: set[Node] = set()
    free: set[Node] = set()
    for node in graph.body:
        is_bounded = isinstance(node.op, Clamp) and not node.shape
        if is_bounded or (node.op in _AFFINE and node.dtype is int64 and affine.issuperset(node.inputs)):
            affine.add(node)
        is_slice = node.op is gather and not node.attrs[0] and affine.issuperset(node.inputs[1:])
        if node.op.is_view or node.op is checked or is_slice or (node.op is add and node in affine):
            free.add(node)
    return free


def _reads_before_updates(graph: Graph) -> list[Node]:
    """Small reads of arrays that may be updated in place. Left for later, one would force a copy.

    That cannot happen to a gather that is sure to be made before the update, as part of a reduction.
    """
    updated: dict[Node, int] = {}  # the serial number of each array's first update
    deadlines: dict[Node, float] = dict.fromkeys(graph.outputs, math.inf)  # that of the last nest to read each value
    for node in reversed(graph.body):
        operands = node.inputs[:1] if isinstance(node.op, Scatter) else node.inputs if isinstance(node, Bundle) else ()
        updated.update(dict.fromkeys(operands, node.serial))
        deadline = deadlines.get(node, math.inf) if _fuses(node) else node.serial if _reduces(node) else math.inf
        for operand in node.inputs:
            deadlines[operand] = max(deadline, deadlines.get(operand, 0))
    return [
        node
        for node in graph.body
        if node.op in (gather, slice_)
        and (source := node.inputs[0]) in updated
        and not source.op.is_fusible
        and 2 * _elements(node) <= _elements(source)
        and (node.op is slice_ or deadlines.get(node, math.inf) >= updated[source])
    ]


def _reduces(node: Node) -> bool:
    """Whether the node is a reduction, along axes or into the segments of a fresh array."""
    return isinstance(node.op, Reduction) or (isinstance(node.op, ScatterCombine) and node.inputs[0].op is broadcast)


class _Cone(NamedTuple):
    """The cost of computing one element of a value inline, with all that is fused into it."""

    cost: int
    loads: frozenset[Hashable]  # of arrays as large as the value

    @property
    def is_cheap(self) -> bool:
        """Whether recomputing the value costs no more than loading it."""
        return self.cost <= _REPEATABLE_COST and len(self.loads) <= 1


def _estimate_cones(graph: Graph, stored: set[Node], free: set[Node]) -> dict[Node, _Cone]:
    """Each fusible node's cone, assuming that expensive values with several uses will be stored."""
    uses = Counter(operand for node in graph.body for operand in set(node.inputs))
    cones: dict[Node, _Cone] = {}
    for node in graph.body:
        if not _fuses(node):
            continue
        cost = 0 if node in free or _moves_whole_rows(node) else node.op.cost
        loads: set[Hashable] = set()
        for operand in set(node.inputs[:1] if node in free else node.inputs):
            cone = cones.get(operand)
            smaller = _elements(operand) < _elements(node)
            if (
                cone is None
                or operand in stored
                or (uses[operand] > 1 and not cone.is_cheap)
                or (smaller and cone.cost > _STRETCHABLE_COST)
            ):
                cone = _Cone(0, frozenset([operand]))
            cost += cone.cost
            if not smaller and len(loads) < 2:
                loads |= cone.loads if isinstance(node.op, Elementwise) else {(node, x) for x in range(len(cone.loads))}
        cones[node] = _Cone(cost * (3 if node.op.unrolls(node) else 1), frozenset(loads))
    return cones


def _moves_whole_rows(node: Node) -> bool:
    """Whether the node is padding or a gather that takes one test or one index for a row, and none for each vector."""
    if node.op is gather:
        return bool(node.shape) and not any(index.shape for index in node.inputs[1:])
    return node.op is pad and same(node.shape[-1], node.inputs[0].shape[-1])


def _fuses(node: Node) -> bool:
    return node.op.is_fusible or node.op.unrolls(node)


def _elements(node: Node) -> int:
    return hint(product(node.shape))
