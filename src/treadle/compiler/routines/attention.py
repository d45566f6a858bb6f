"""Flash attention (Dao, Fu, Ermon, Rudra and Ré, 2022): a tile of scores at a time, which never leaves the cache.

All operands have the same batch axes. Query `i` sees only the keys from `first[i]` up to `end[i]`, and a block of
queries reads no key that none of them sees. That one rule serves causal masks, windows, padding and KV caches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Self, TypeVar

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.machine import Machine
from treadle.compiler.routines.microkernels import MR, ROW_PADDING, CacheBlocks
from treadle.compiler.routines.routine import Blocking, Lowered, balanced
from treadle.compiler.routines.strided import Operand, StridedRoutine, matrix
from treadle.compiler.stages.counts import Measure, Number, less, quotient
from treadle.ir.graph.node import Bundle, Node, Type
from treadle.ir.loops.language import ZERO, Affine, flatten
from treadle.ir.shapes.sizes import Size, product
from treadle.rewrites.attention import Form
from treadle.rewrites.composite import Composite

T = TypeVar("T")


class Plan(NamedTuple):
    """The attributes of both passes."""

    form: Form
    #: The queries in a block.
    block: int
    #: Where the results have their sequence axis, among the batch axes.
    sequence_axis: int
    #: For the backward pass: which of `q`, `k` and `v` get cotangents, and how many tasks share a head's queries.
    active: tuple[bool, ...] = ()
    parts: int = 1

    def laid_out(self, batch: Sequence[T], position: T, element: T) -> tuple[T, ...]:
        """A result's axes, in the order of its memory."""
        return (*batch[: self.sequence_axis], position, *batch[self.sequence_axis :], element)


class TileSizes(NamedTuple):
    """The most queries in a tile of scores, and the bytes of its rows."""

    queries: int
    row_bytes: int

    @classmethod
    def of(cls, machine: Machine) -> TileSizes:
        return cls(MR * -(-machine.gemm_rows // 4), max(CacheBlocks.of(machine).deep_kc // 2, machine.vector_bytes))

    @property
    def nbytes(self) -> int:
        return self.queries * (self.row_bytes + ROW_PADDING)


class Flash(Lowered, Composite):
    """Takes `q, k, v`, then `first, end` and any other operands that broadcast to the scores."""

    attr_names = Plan._fields


class FlashForward(Flash):
    """Gives the output, and each query's peak and total. `k` and `v` may be narrower than `q`."""

    name = "flash_attention"

    def infer_results(self, inputs: Sequence[Node], *attrs: Any) -> list[Type]:
        (*batch, queries, _), dtype = inputs[0].type
        shape = Plan(*attrs).laid_out(batch, queries, inputs[2].shape[-1])
        return [Type(shape, dtype), Type((*batch, queries, 2), dtype)]


class FlashBackward(Flash):
    """Also takes the output's cotangent, after `v`. The cotangents of `k` and `v` have a first axis, for the parts."""

    name = "flash_attention_backward"

    def infer_results(self, inputs: Sequence[Node], *attrs: Any) -> list[Type]:
        plan = Plan(*attrs)
        q, k, v = (plan.laid_out(x.shape[:-2], *x.shape[-2:]) for x in inputs[:3])
        return [Type(x, inputs[0].dtype) for x in compress((q, (plan.parts, *k), (plan.parts, *v)), plan.active)]


flash_forward, flash_backward = FlashForward(), FlashBackward()


@dataclass(eq=False)
class _FlashRoutine(StridedRoutine):
    """The loops are `(*batch, tasks, queries, keys, width of q, width of v)`, and a row is one task."""

    core_axes = 5

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        plan, (q, k, v) = Plan(*node.attrs), node.inputs[:3]
        *batch, queries, width = q.shape
        assert isinstance(node, Bundle)

        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            *batch, task, i, j, d, e = at
            matrices, results = [(i, d), (j, d), (j, e), (i, e)], [(*plan.laid_out(batch, i, e),), (*batch, i, ZERO)]
            if plan.active:
                of_q, of_k, of_v = (plan.laid_out(batch, *axes) for axes in matrices[:3])
                results = list(compress([of_q, (task, *of_k), (task, *of_v)], plan.active))
            count = 3 + bool(plan.active)
            places = [flatten(place, shape) for place, (shape, _) in zip(results, node.types)]
            return [
                *map(Operand, lowering.results_of(node), places),
                *(_dense(builder, x, [*batch, *axes]) for x, axes in zip(node.inputs[:count], matrices)),
                *(matrix(builder, x, [*batch, i, j], by_rows=True) for x in node.inputs[count:]),
            ]

        tasks = plan.parts if plan.active else (queries + plan.block - 1) // plan.block
        return cls.over(lowering, node, (*batch, tasks, queries, k.shape[-2], width, v.shape[-1]), locate)

    @property
    def plan(self) -> Plan:
        return Plan(*self.nodes[0].attrs)

    @property
    def row_axes(self) -> int:
        return len(self.extents) - 4

    @property
    def scores(self) -> Size:
        return product((*self.extents[:-5], *self.extents[-4:-2]))

    @property
    def cycles(self) -> Size:
        """The products, the exponentials, and the reading of keys and values, which decides it for few queries."""
        read = product((*self.extents[:-5], self.extents[-3])) * sum(self.extents[-2:])
        return (self.flops + 12 * read) * self.target.dtype.itemsize // 128 + self.scores

    @property
    def is_compute_bound(self) -> bool:
        return True

    def scratch_bytes(self, machine: Machine) -> int:
        return CacheBlocks.of(machine).scratch_bytes + 2 * TileSizes.of(machine).nbytes

    def prefers_own_kernel(self, machine: Machine) -> bool:
        return True

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking:
        """Small blocks, since tasks that skip keys differ in length."""
        rows = measure(self.rows)
        block = quotient(machine.dispatch_cycles * rows, measure(self.cycles)) + 1
        return Blocking(rows, balanced(rows, block, threads), less(1, threads))


class Attention(_FlashRoutine):
    op = flash_forward

    @property
    def flops(self) -> Size:
        return 2 * self.scores * sum(self.extents[-2:])


class AttentionBackward(_FlashRoutine):
    op = flash_backward

    @property
    def flops(self) -> Size:
        return 2 * self.scores * (3 * self.extents[-2] + 2 * self.extents[-1])


def _dense(builder: Builder, node: Node, at: Sequence[Affine]) -> Operand:
    """A matrix whose rows or columns are contiguous, as it will be packed many times."""
    operand = matrix(builder, node, at)
    if not any(axis == ZERO or operand.stride(axis) == 1 for axis in at[-2:]):
        raise NeedsMemory(node)
    return operand
