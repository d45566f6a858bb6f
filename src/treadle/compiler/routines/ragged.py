"""Ragged products on the GEMM driver. A task is a group and a range of columns, so a group's matrix is packed once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder
from treadle.compiler.machine import Machine
from treadle.compiler.routines.microkernels import CacheBlocks
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.routines.strided import Operand, StridedRoutine, matrix
from treadle.compiler.stages.counts import Measure, Number, ceiling, less, rounded_up, smaller
from treadle.ir.dtypes import is_float
from treadle.ir.graph.node import Node, Primitive
from treadle.ir.loops.language import ZERO, Affine, flatten
from treadle.ir.shapes.sizes import Size, product, same
from treadle.rewrites.ragged import ragged_dot, ragged_outer


@dataclass(eq=False)
class RaggedGemm(StridedRoutine):
    """The loops are `(groups, m, n, k)`, and the accesses are the result and the three operands."""

    op: ClassVar[Primitive] = ragged_dot
    core_axes = 4

    @classmethod
    def accepts(cls, node: Node) -> bool:
        x, other, bounds = node.inputs
        return is_float(x.dtype) and not any(same(size, 0) for size in (*x.shape, *other.shape, bounds.shape[0] - 1))

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        x, other, bounds = node.inputs
        domain = groups, m, n, k = bounds.shape[0] - 1, x.shape[0], other.shape[-1], x.shape[1]

        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            group, i, j, inner = at
            rows, matrices = [i, j], [group, inner, j]
            place = flatten(rows, (m, n)) if cls.op is ragged_dot else flatten(matrices, (groups, k, n))
            return [
                Operand(lowering.results_of(node)[0], place),
                matrix(builder, x, [i, inner]),
                matrix(builder, other, matrices if cls.op is ragged_dot else rows, axes=3),
                Operand(lowering.in_memory(bounds), ZERO),
            ]

        return cls.over(lowering, node, domain, locate)

    @property
    def row_axes(self) -> int:
        return 1

    @property
    def flops(self) -> Size:
        return 2 * product(self.extents[1:])

    @property
    def cycles(self) -> Size:
        groups, m, n, k = self.extents
        return (m + 8 * groups) * n * k * self.target.dtype.itemsize // 96

    @property
    def is_compute_bound(self) -> bool:
        return True

    def scratch_bytes(self, machine: Machine) -> int:
        return CacheBlocks.of(machine).scratch_bytes

    def prefers_own_kernel(self, machine: Machine) -> bool:
        return True

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking:
        """`detail` is the width of a task's columns. One group may have every row, so each is cut for all threads."""
        groups, n, nr = (
            measure(self.extents[0]),
            measure(self.extents[2]),
            CacheBlocks.of(machine).nr(self.target.dtype),
        )
        width = rounded_up(ceiling(n, smaller(threads, ceiling(n, nr))), nr)
        return Blocking(groups * ceiling(n, width), 1, less(1, threads), width)


class RaggedOuterGemm(RaggedGemm):
    op = ragged_outer
