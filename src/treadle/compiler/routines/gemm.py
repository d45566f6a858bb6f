"""General matrix multiplication, and the packing of a right operand ahead of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.machine import Machine
from treadle.compiler.routines.microkernels import PANEL_BYTES, CacheBlocks, Microkernel
from treadle.compiler.routines.routine import Blocking, Lowered, Routine, balanced
from treadle.compiler.routines.strided import Operand, StridedRoutine, addressed, matrix
from treadle.compiler.stages.counts import Measure, Number, ceiling, larger, less, quotient, rounded_up, select, smaller
from treadle.compiler.stages.stage import Access
from treadle.ir.dtypes import DType
from treadle.ir.graph.node import Node, Primitive
from treadle.ir.loops.language import ZERO, Affine, flatten
from treadle.ir.memo import cached_property
from treadle.ir.shapes.sizes import Shape, Size, hint, product
from treadle.primitives.matmul import matmul

#: The (extent, stride) of each loop, outermost first.
Loops = tuple[tuple[Size, Size], ...]


class Pack(Lowered):
    """`(*batch, k, n)` as `(*batch, panels, elements)`: the panels, `nr` columns wide, that a microkernel reads."""

    name = "pack"
    attr_names = ("microkernel", "nr")

    def infer(self, inputs: Sequence[Node], kernel: Microkernel, nr: int) -> tuple[Shape, DType]:
        *batch, k, n = inputs[0].shape
        return (*batch, (n + nr - 1) // nr, (k + kernel.depth - 1) // kernel.depth * kernel.depth * nr), kernel.operand


class MixedMatmul(Lowered):
    """A matmul whose operands are converted as they are read. If it is told its `columns`, the right one is packed."""

    name = "matmul"
    attr_names = ("microkernel", "columns")

    def infer(self, inputs: Sequence[Node], kernel: Microkernel, columns: Size | None) -> tuple[Shape, DType]:
        left, right = inputs
        return (*left.shape[:-1], right.shape[-1] if columns is None else columns), kernel.accumulator


pack, mixed_matmul = Pack(), MixedMatmul()


@dataclass(eq=False)
class Gemm(StridedRoutine):
    """The loops are `(*batch, m, n, k)`, and the accesses are result, left, right."""

    op: ClassVar[Primitive] = matmul
    core_axes = 3

    #: If the left operand is a view that no two strides describe, as the implicit im2col of a convolution is:
    #: the loops that its rows are made of, and those of its inner axis.
    left_loops: tuple[Loops, Loops] | None = None
    #: If the right operand lies in panels, the stride from one to the next. Unless it `is_packed`, they are a dump's.
    panel_stride: Size | None = None
    is_packed: bool = False

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        (left, right), (kernel, columns) = node.inputs, node.attrs or (_plain(node.dtype), None)
        found: dict[str, object] = {}

        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            *batch, i, j, k = at
            found.clear()
            a = addressed(builder, left, [*batch, i, k])
            if not a.is_strided(i, k):
                found["left_loops"] = _loops(a, i), _loops(a, k)
                if hint(product(left.shape)) <= hint(a.tensor.size) or not _can_tabulate(kernel, a, _loops(a, k)):
                    raise NeedsMemory(left)
            b = addressed(builder, right, [*batch, k, j] if columns is None else [*batch, ZERO, ZERO])
            if columns is not None:
                found.update(panel_stride=right.shape[-1], is_packed=True)
            elif not b.is_strided(k, j):
                found["panel_stride"] = _loops(b, j)[0][1]
                if not b.is_strided(k) or set(j.terms.values()) != {1, PANEL_BYTES // right.dtype.itemsize}:
                    raise NeedsMemory(right)
            return [Operand(lowering.results_of(node)[0], flatten([*batch, i, j], node.shape)), a, b]

        stage = cls.over(lowering, node, (*node.shape, left.shape[-1]), locate)
        vars(stage).update(found)
        return stage

    @property
    def microkernel(self) -> Microkernel:
        attrs = self.nodes[0].attrs
        return attrs[0] if attrs else _plain(self.target.dtype)

    @property
    def sizes(self) -> Shape:
        """`m`, `n` and `k`."""
        return self.extents[-self.core_axes :][:3]

    @property
    def row_axes(self) -> int:
        return len(self.extents) - self.core_axes + 1

    @cached_property
    def cycles(self) -> Size:
        """The multiply-adds, and the reading of each operand, which takes longer where the other is thin."""
        batch, (m, n, k) = self.extents[: -self.core_axes], self.sizes
        return (self.points + 8 * product(batch) * (m + n) * k) * self.target.dtype.itemsize // 96

    @property
    def flops(self) -> Size:
        return 2 * self.points

    @property
    def is_compute_bound(self) -> bool:
        return True

    def alignment(self, access: Access) -> Size:
        moved = [operand for operand, _ in self.shifts]
        if self.left_loops:
            moved.append(1)
        if self.panel_stride is not None:
            moved.append(2)
        return 1 if any(access is self.accesses[operand] for operand in moved) else Routine.alignment(self, access)

    def touched(self, access: Access) -> Size:
        return access.tensor.size if self.is_packed and access is self.accesses[2] else super().touched(access)

    def min_block(self, machine: Machine) -> int:
        return min(machine.gemm_rows, hint(self.sizes[0]))

    def best_block(self, machine: Machine) -> int:
        return machine.gemm_rows

    def scratch_bytes(self, machine: Machine) -> int:
        return CacheBlocks.of(machine).scratch_bytes

    def prefers_own_kernel(self, machine: Machine) -> bool:
        """Whether there are so few rows that threads should divide the columns instead."""
        return hint(self.rows) < min(2 * machine.gemm_rows, hint(self.sizes[1]))

    def column_unit(self, machine: Machine) -> int:
        """What the width of a task's columns must be a multiple of."""
        return CacheBlocks.of(machine).nr(self.target.dtype)

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking:
        """Cut the GEMM into tasks. `detail` is the width of a group of columns, and each group covers every row.

        Cutting the rows repeats the packing of the right operand, and cutting the columns that of the left.
        """
        rows, (m, n, k) = measure(self.rows), map(measure, self.sizes)
        nr, most = self.column_unit(machine), 4 * machine.gemm_rows
        is_parallel = less(1, threads)
        by_columns = is_parallel * less(rows, smaller(n, machine.gemm_rows * threads))
        groups = select(by_columns, smaller(ceiling(n, nr), 2 * threads), 1)
        width = rounded_up(ceiling(n, groups), nr)
        rows = rows * ceiling(n, width)
        block = balanced(rows, larger(most, quotient(24 * machine.dispatch_cycles, n * k)), threads)
        # Whole matrices, if a block is about that size anyway and there are enough to go round.
        is_whole = less(m, 2 * block) * less(threads * m, rows + 1) * larger(less(m, most + 1), less(1, groups))
        return Blocking(rows, select(is_whole, larger(quotient(block, m), 1) * m, block), is_parallel, width)


class MixedGemm(Gemm):
    op = mixed_matmul


class Packing(StridedRoutine):
    """The loops are `(*batch, panels, k, n)`, and a row is one panel."""

    op = pack
    core_axes = 3

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            *batch, panel, k, j = at
            target = Operand(lowering.results_of(node)[0], flatten([*batch, panel, ZERO], node.shape))
            return [target, matrix(builder, node.inputs[0], [*batch, k, j])]

        return cls.over(lowering, node, (*node.shape[:-1], *node.inputs[0].shape[-2:]), locate)

    @property
    def row_axes(self) -> int:
        return len(self.extents) - 2

    @property
    def cycles(self) -> Size:
        return self.target.size // 2

    def touched(self, access: Access) -> Size:
        return self.target.size

    def scratch_bytes(self, machine: Machine) -> int:
        return CacheBlocks.of(machine).panel_bytes

    def prefers_own_kernel(self, machine: Machine) -> bool:
        return True

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking:
        rows = measure(self.rows)
        return Blocking(rows, balanced(rows, rows, threads), less(1, threads))


def _plain(dtype: DType) -> Microkernel:
    return Microkernel(dtype, dtype)


def _loops(operand: Operand, axis: Affine) -> Loops:
    return tuple((counter.extent, operand.address.terms.get(counter, 0)) for counter in axis.terms)


def _can_tabulate(kernel: Microkernel, left: Operand, inner: Loops) -> bool:
    """Whether the microkernel can read the operand through tables: as it is, and a whole lane's steps at a time."""
    extent, stride = inner[-1]
    is_grouped = kernel.depth == 1 or (stride == 1 and isinstance(extent, int) and extent % kernel.depth == 0)
    return left.tensor.dtype is kernel.operand and is_grouped
