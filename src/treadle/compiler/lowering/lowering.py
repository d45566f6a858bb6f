"""Turning each stored node into stages."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from treadle.compiler.lowering.borders import with_border_copies
from treadle.compiler.lowering.coordinates import NeedsSplit
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.lowering.nests import finish_nest
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.stages.regions import Branch, Host, Loop
from treadle.compiler.stages.stage import Access, Index, Stage, Tensor
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Bundle, Node, Primitive, result
from treadle.ir.loops.language import ZERO, Affine, Counter, NestBuilder
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, same
from treadle.primitives.effects import checked
from treadle.primitives.views import empty, reshape
from treadle.rewrites.cond import cond
from treadle.rewrites.nested import Pairs

PlanBody = Callable[[Graph, Pairs], Schedule]
#: For each primitive that is a routine on the backend, the function that lowers a node to its stage.
Routines = Mapping[Primitive, Callable[["Lowering", Node], Stage]]


class Split(NamedTuple):
    """A loop over an axis of the domain, which several loops may share."""

    axis: int
    extent: Size


class Lowering:
    """Implements `StageBuilder`. It works backwards, since a reader may find that it needs more stored."""

    def __init__(
        self, stored: Iterable[Node], tensors: Mapping[Node, Tensor], routines: Routines, plan_body: PlanBody
    ) -> None:
        """`tensors` has the tensors already assigned: to the graph's inputs, and to some of the `stored` nodes."""
        self.routines, self.plan_body = routines, plan_body
        self.tensors = dict(tensors)
        self.waiting: list[tuple[int, Node]] = []
        self.stages: list[Stage] = []
        for node in stored:
            self._store(node)

    def _store(self, node: Node) -> None:
        self.tensors.setdefault(node, Tensor.for_node(node))
        heapq.heappush(self.waiting, (-node.serial, node))

    def run(self) -> list[Stage]:
        """The stages that write the stored nodes, in a valid order."""
        backwards: list[Stage] = []
        while self.waiting:
            _, node = heapq.heappop(self.waiting)
            if 0 in node.shape:
                continue
            if lower := self.routines.get(node.op):
                self.stages.append(lower(self, node))
            else:
                node.op.lower(self, node)
            backwards += reversed(with_border_copies(self.stages))
            self.stages = []
        return backwards[::-1]

    def build(
        self, node: Node, domain: Shape, body: Callable[[Builder, list[Affine]], None]
    ) -> tuple[Builder, list[Split]]:
        """Run `body` until it succeeds, giving it the loops and the stored operands that it asks for."""
        # An axis that is 1 only by the guards keeps its loop, since a reduction along it has not been simplified away.
        loops = [Split(axis, extent) for axis, extent in enumerate(domain) if not same(extent, 1)]
        while True:
            at = [ZERO] * len(domain)
            for position, (axis, extent) in enumerate(loops):
                at[axis] = at[axis] * extent + Affine({Counter(position, extent): 1})
            builder = Builder(node, self.tensors.get)
            try:
                body(builder, at)
            except NeedsSplit as request:
                position = request.counter.position
                axis, extent = loops[position]
                outer = exact_quotient(extent, request.inner)
                assert outer is not None
                loops[position : position + 1] = [Split(axis, outer), Split(axis, request.inner)]
            except NeedsMemory as request:
                self._store(request.node)
            else:
                return builder, loops

    def nest(self, node: Node, domain: Shape, body: Callable[[NestBuilder, list[Affine]], None]) -> None:
        builder, loops = self.build(node, domain, body)
        self.stages.append(finish_nest(builder, self.tensors[node], [loop.extent for loop in loops]))

    def host(self, node: Node) -> None:
        results, reads = self.results_of(node), list(map(self.in_memory, node.inputs))
        self.stages.append(Host((node,), (), _whole(results + reads), len(results)))

    def loop(self, node: Node, body: Graph, constants: int, trips: Size | None, independent: bool) -> None:
        updates = tuple((position, constants + position) for position in range(len(body.outputs)))
        results, operands, reads = self.in_place(node, node.inputs, updates)
        bodies = [self.plan_body(body, updates)]
        loop = Loop((node,), (), _whole(results + reads), len(results), bodies, operands, trips)
        loop.is_parallel = independent and loop.only_updates(set(results[2:]))
        self.stages.append(loop)

    def branch(self, node: Node, branches: Sequence[Graph]) -> None:
        updates = tuple((new, old - 1) for new, old in cond.carried(node).items())
        results, operands, reads = self.in_place(node, node.inputs[1:], updates)
        bodies = [self.plan_body(branch, updates) for branch in branches]
        accesses = _whole([*results, self.in_memory(node.inputs[0]), *reads])
        self.stages.append(Branch((node,), (), accesses, len(results), bodies, operands))

    def in_place(
        self, bundle: Node, inputs: Sequence[Node], updates: Pairs
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The tensors of the results, of the operands, and of those that are only read.

        An operand that is updated is first copied into its result, which in place costs nothing.
        """
        nodes = _result_nodes(bundle)
        results = [self.tensors.setdefault(node, Tensor.for_node(node)) for node in nodes]
        updated = {old: results[new] for new, old in updates}
        for new, old in updates:
            if inputs[old].op is not empty and 0 not in inputs[old].shape:
                self.nest(nodes[new], nodes[new].shape, partial(_copy, inputs[old]))
        operands = [updated.get(position) or self.in_memory(x) for position, x in enumerate(inputs)]
        return results, operands, [tensor for position, tensor in enumerate(operands) if position not in updated]

    def results_of(self, node: Node) -> list[Tensor]:
        """The tensors that a stored node writes. A bundle writes even those that nothing reads."""
        return [self.tensors.setdefault(x, Tensor.for_node(x)) for x in _result_nodes(node)]

    def in_memory(self, node: Node) -> Tensor:
        """The tensor that holds the node's value, row-major. This forces the node to be stored."""
        while node.op is reshape or (node.op is checked and node not in self.tensors):
            node = node.inputs[0]
        if node not in self.tensors:
            self._store(node)
        return self.tensors[node]


def _result_nodes(node: Node) -> list[Node]:
    if not isinstance(node, Bundle):
        return [node]
    return [reference() or result.bind([node], position) for position, reference in enumerate(node.results)]


def _copy(source: Node, nest: NestBuilder, at: list[Affine]) -> None:
    nest.store(at, nest.read(source, at))


def _whole(tensors: Iterable[Tensor]) -> tuple[Access, ...]:
    return tuple(Access(tensor, Index(())) for tensor in tensors)
