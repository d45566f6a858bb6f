"""Turning each stored node into stages."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from treadle.compiler.lowering.borders import with_border_copies
from treadle.compiler.lowering.coordinates import NeedsSplit
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.lowering.nests import finish_nest, split_reduction
from treadle.compiler.lowering.transposition import with_consecutive_reads
from treadle.compiler.routines.gemm import Operand, finish_product, read_operand
from treadle.compiler.stages.regions import Branch, Host, Loop
from treadle.compiler.stages.stage import Access, Index, Sort, Stage, Tensor
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Bundle, Node, result
from treadle.ir.loops.language import ZERO, Affine, Counter, NestBuilder, flatten
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, product
from treadle.primitives.views import empty, reshape
from treadle.rewrites.cond import cond
from treadle.rewrites.nested import Pairs

if TYPE_CHECKING:
    from treadle.compiler.pipeline import Schedule

PlanBody = Callable[[Graph, Pairs], "Schedule"]


def tensor_for(node: Node) -> Tensor:
    return Tensor(node.dtype, product(node.shape))


def lower(stored: Iterable[Node], tensors: Mapping[Node, Tensor], plan_body: PlanBody) -> list[Stage]:
    """The stages that write the `stored` nodes, in a valid order. `tensors` names some of their homes."""
    return _Lowering(stored, tensors, plan_body).run()


class _Loop(NamedTuple):
    axis: int  # of the domain, which several loops may share
    extent: Size


class _Lowering:
    """Implements `Lowering`. It works backwards, since a reader may find that it needs more stored."""

    def __init__(self, stored: Iterable[Node], tensors: Mapping[Node, Tensor], plan_body: PlanBody) -> None:
        self.plan_body = plan_body
        self.tensors = dict(tensors)
        self.waiting: list[tuple[int, Node]] = []
        self.stages: list[Stage] = []
        for node in stored:
            self._store(node)

    def _store(self, node: Node) -> None:
        self.tensors.setdefault(node, tensor_for(node))
        heapq.heappush(self.waiting, (-node.serial, node))

    def run(self) -> list[Stage]:
        backwards: list[Stage] = []
        while self.waiting:
            _, node = heapq.heappop(self.waiting)
            if 0 not in node.shape:
                node.op.lower(self, node)
            backwards += reversed(with_border_copies(self.stages))
            self.stages = []
        return backwards[::-1]

    def _build(
        self, node: Node, domain: Shape, body: Callable[[Builder, list[Affine]], None]
    ) -> tuple[Builder, list[_Loop]]:
        """Run `body` until it succeeds, giving it the loops and the stored operands that it asks for."""
        loops = [_Loop(axis, extent) for axis, extent in enumerate(domain) if extent != 1]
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
                loops[position : position + 1] = [_Loop(axis, outer), _Loop(axis, request.inner)]
            except NeedsMemory as request:
                self._store(request.node)
            else:
                return builder, loops

    def nest(self, node: Node, domain: Shape, body: Callable[[NestBuilder, list[Affine]], None]) -> None:
        builder, loops = self._build(node, domain, body)
        *copies, nest = with_consecutive_reads(finish_nest(builder, self.tensors[node], [x.extent for x in loops]))
        self.stages += [*copies, *split_reduction(nest)]

    def matmul(self, node: Node, left: Node, right: Node) -> None:
        domain = (*node.shape, left.shape[-1])
        operands: list[Operand] = []

        def body(builder: Builder, at: list[Affine]) -> None:
            *batch, i, j, k = at
            operands[:] = [
                Operand(self.tensors[node], flatten([*batch, i, j], node.shape)),
                read_operand(builder, left, [*batch, i, k], is_left=True),
                read_operand(builder, right, [*batch, k, j], is_left=False),
            ]

        builder, loops = self._build(node, domain, body)
        self.stages.append(finish_product(tuple(builder.fused), domain, loops, operands))

    def sort(self, node: Node, keys: Node) -> None:
        length = node.shape[-1]
        tensors = (self.tensors[node], self._in_memory(keys), tensor_for(node))
        accesses = tuple(Access(tensor, Index((length, 1))) for tensor in tensors)
        self.stages.append(Sort((node,), (product(node.shape[:-1]), length), accesses))

    def host(self, node: Node) -> None:
        if isinstance(node, Bundle):
            results, _, reads = self._region(node, node.inputs, ())
        else:
            results, reads = [self.tensors[node]], list(map(self._in_memory, node.inputs))
        self.stages.append(Host((node,), (), _whole(results + reads), len(results)))

    def loop(self, node: Node, body: Graph, constants: int, trips: Size | None, independent: bool) -> None:
        updates = tuple((position, constants + position) for position in range(len(body.outputs)))
        results, operands, reads = self._region(node, node.inputs, updates)
        bodies = [self.plan_body(body, updates)]
        loop = Loop((node,), (), _whole(results + reads), len(results), bodies, operands, trips)
        loop.is_parallel = independent and loop.only_updates(set(results[2:]))
        self.stages.append(loop)

    def branch(self, node: Node, branches: Sequence[Graph]) -> None:
        updates = tuple((new, old - 1) for new, old in cond.carried(node).items())
        results, operands, reads = self._region(node, node.inputs[1:], updates)
        bodies = [self.plan_body(branch, updates) for branch in branches]
        accesses = _whole([*results, self._in_memory(node.inputs[0]), *reads])
        self.stages.append(Branch((node,), (), accesses, len(results), bodies, operands))

    def _region(
        self, bundle: Node, inputs: Sequence[Node], updates: Pairs
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The tensors of the results, of the operands, and of those that are only read.

        An operand that is updated is first copied into its result, which in place costs nothing.
        """
        assert isinstance(bundle, Bundle)
        nodes = [reference() or result.bind([bundle], position) for position, reference in enumerate(bundle.results)]
        results = [self.tensors.setdefault(node, tensor_for(node)) for node in nodes]
        updated = {old: results[new] for new, old in updates}
        for new, old in updates:
            if inputs[old].op is not empty and 0 not in inputs[old].shape:
                self.nest(nodes[new], nodes[new].shape, partial(_copy, inputs[old]))
        operands = [updated.get(position) or self._in_memory(x) for position, x in enumerate(inputs)]
        return results, operands, [tensor for position, tensor in enumerate(operands) if position not in updated]

    def _in_memory(self, node: Node) -> Tensor:
        node = node.inputs[0] if node.op is reshape else node
        if node not in self.tensors:
            self._store(node)
        return self.tensors[node]


def _copy(source: Node, nest: NestBuilder, at: list[Affine]) -> None:
    nest.store(at, nest.read(source, at))


def _whole(tensors: Iterable[Tensor]) -> tuple[Access, ...]:
    return tuple(Access(tensor, Index(())) for tensor in tensors)
