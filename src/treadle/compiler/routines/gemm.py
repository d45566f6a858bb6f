"""General matrix multiplication. Operands are read where they lie, if they are views that a backend can address."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.compiler.lowering.lowering import Lowering, Split
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking, Routine, balanced
from treadle.compiler.stages.counts import Measure, Number, ceiling, larger, less, quotient, rounded_up, select, smaller
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.dtypes import DType
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import ZERO, Affine, Counter, flatten
from treadle.ir.memo import cached_property
from treadle.ir.shapes.sizes import Shape, Size, hint, product
from treadle.primitives.matmul import matmul
from treadle.primitives.views import transpose

#: The width of a panel of prepacked weights. Dumps hold such panels.
PANEL_BYTES = 256
#: The rows of the microkernel's tile.
MR = 6
#: Added to a packed row of the left operand, so that rows spread over the cache's sets.
ROW_PADDING = 64

#: The (extent, stride) of each loop, outermost first.
Loops = tuple[tuple[Size, Size], ...]


class CacheBlocks(NamedTuple):
    """The sizes of the loops around the microkernel, by their names in BLIS."""

    #: The vectors in a row of the tile. With `MR` rows, this leaves just enough registers for the operands.
    nr_vectors: int
    #: The bytes of the inner axis in one pass. A shallow pass keeps its panel in L1.
    shallow_kc: int
    deep_kc: int
    #: The most rows of the left operand in one pass over the right.
    mc: int

    @classmethod
    def of(cls, machine: Machine) -> CacheBlocks:
        shallow = 4 * machine.l1_budget // PANEL_BYTES
        return cls(
            4 if machine.vector_registers >= 32 else 2, shallow, 4 * shallow, MR * -(-4 * machine.gemm_rows // MR)
        )

    def kc(self, columns: Number, dtype: DType) -> Number:
        """The depth of a pass, which fixes the order of additions.

        Each pass goes over the whole result. That costs most when its rows all fall in the same cache sets.
        """
        row_bytes = columns * dtype.itemsize
        is_unaligned = less(0, row_bytes - row_bytes // self.deep_kc * self.deep_kc)
        return select(is_unaligned, self.shallow_kc, self.deep_kc) // dtype.itemsize

    @property
    def panel_bytes(self) -> int:
        """Room for a packed panel of the right operand. Packing writes whole squares of up to 16 rows."""
        return PANEL_BYTES * (self.deep_kc // 4 + 16)

    @property
    def scratch_bytes(self) -> int:
        return self.panel_bytes + (self.mc + 16) * (self.deep_kc + ROW_PADDING)


@dataclass(eq=False)
class Gemm(Routine):
    """The loops are `(*batch, m, n, k)`, and the accesses are result, left, right."""

    op = matmul

    #: If the left operand is a view that no two strides describe, as the implicit im2col of a convolution is:
    #: the loops that its rows are made of, and those of its inner axis.
    left_loops: tuple[Loops, Loops] | None = None
    #: If the right operand lies in panels of `PANEL_BYTES` of columns, the stride from one panel to the next.
    panel_stride: Size | None = None
    #: Any further accesses are int64 scalars. For each, which operand it moves, and by what stride.
    shifts: tuple[tuple[int, Size], ...] = ()

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Gemm:
        left, right = node.inputs
        domain = (*node.shape, left.shape[-1])
        operands: list[Operand] = []

        def body(builder: Builder, at: list[Affine]) -> None:
            *batch, i, j, k = at
            operands[:] = [
                Operand(lowering.results_of(node)[0], flatten([*batch, i, j], node.shape)),
                _read_operand(builder, left, [*batch, i, k], is_left=True),
                _read_operand(builder, right, [*batch, k, j], is_left=False),
            ]

        builder, loops = lowering.build(node, domain, body)
        return _finish(tuple(builder.fused), domain, loops, operands)

    @property
    def row_axes(self) -> int:
        return len(self.extents) - 2

    @cached_property
    def cycles(self) -> Size:
        return self.points * self.target.dtype.itemsize // 96

    @property
    def flops(self) -> Size:
        return 2 * self.points

    @property
    def is_compute_bound(self) -> bool:
        return True

    def alignment(self, access: Access) -> Size:
        moved = [operand for operand, _ in self.shifts]
        moved += [1] * bool(self.left_loops) + [2] * (self.panel_stride is not None)
        return 1 if any(access is self.accesses[operand] for operand in moved) else super().alignment(access)

    def touched(self, access: Access) -> Size:
        return product(extent for extent, stride in zip(self.extents, access.at.strides) if stride != 0)

    def min_block(self, machine: Machine) -> int:
        return min(machine.gemm_rows, hint(self.extents[-3]))

    def best_block(self, machine: Machine) -> int:
        return machine.gemm_rows

    def scratch_bytes(self, machine: Machine) -> int:
        return CacheBlocks.of(machine).scratch_bytes

    def prefers_own_kernel(self, machine: Machine) -> bool:
        """Whether there are so few rows that threads should divide the columns instead."""
        return hint(self.rows) < min(2 * machine.gemm_rows, hint(self.extents[-2]))

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking:
        """Cut the GEMM into tasks. `detail` is the width of a group of columns, and each group covers every row.

        Cutting the rows repeats the packing of the right operand, and cutting the columns that of the left.
        """
        rows, (m, n, k) = measure(self.rows), map(measure, self.extents[-3:])
        nr, most = CacheBlocks.of(machine).nr_vectors * machine.lanes(self.target.dtype), 4 * machine.gemm_rows
        is_parallel = less(1, threads)
        by_columns = is_parallel * less(rows, smaller(n, machine.gemm_rows * threads))
        groups = select(by_columns, smaller(ceiling(n, nr), 2 * threads), 1)
        width = rounded_up(ceiling(n, groups), nr)
        rows = rows * ceiling(n, width)
        block = balanced(rows, larger(most, quotient(24 * machine.dispatch_cycles, n * k)), threads)
        # Whole matrices, if a block is about that size anyway and there are enough to go round.
        is_whole = less(m, 2 * block) * less(threads * m, rows + 1) * larger(less(m, most + 1), less(1, groups))
        return Blocking(rows, select(is_whole, larger(quotient(block, m), 1) * m, block), is_parallel, width)


class Operand(NamedTuple):
    tensor: Tensor
    address: Affine
    #: Whether the address moves by one fixed stride along the rows, and by one along the columns.
    is_strided: bool = True
    #: The stored scalars that the address depends on, and the stride of each.
    shifts: tuple[tuple[Tensor, Size], ...] = ()


def _read_operand(builder: Builder, node: Node, at: Sequence[Affine], is_left: bool) -> Operand:
    """Lower an operand to an address. It must be strided, except for im2col on the left and panels on the right."""
    step = builder.body[builder.read(node, at)]
    if step.kind != "load" or step.operands:
        is_turned = node.op is transpose and builder.tensor_of(node.inputs[0]) is None
        raise NeedsMemory(node.inputs[0] if is_turned else node)  # a product transposes faster than a nest
    tensor, address = step.detail
    loaded = [(builder.body[counter.position], scale) for counter, scale in address.terms.items() if counter.loaded]
    is_strided = all(_is_strided(address, axis) for axis in at[-2:])
    overlaps = hint(product(node.shape)) > hint(tensor.size)
    is_addressable = is_strided or (
        overlaps if is_left else _is_in_panels(address, at[-2], at[-1], node.dtype.itemsize)
    )
    if not is_addressable or any(x.kind != "load" or x.operands or x.detail[1] != ZERO for x, _ in loaded):
        raise NeedsMemory(node)
    return Operand(tensor, address, is_strided, tuple((x.detail[0], scale) for x, scale in loaded))


def _is_strided(address: Affine, axis: Affine) -> bool:
    stride = next(address.terms.get(counter, 0) for counter, scale in axis.terms.items() if scale == 1)
    return all(address.terms.get(counter, 0) == stride * scale for counter, scale in axis.terms.items())


def _is_in_panels(address: Affine, rows: Affine, columns: Affine, itemsize: int) -> bool:
    return _is_strided(address, rows) and set(columns.terms.values()) == {1, PANEL_BYTES // itemsize}


def _finish(nodes: tuple[Node, ...], domain: Shape, loops: Sequence[Split], operands: Sequence[Operand]) -> Gemm:
    """Build the GEMM stage. `loops` are the loops that the operands' addresses are written in."""
    counters: list[list[Counter]] = [[] for _ in domain]
    for position, (axis, extent) in enumerate(loops):
        counters[axis].append(Counter(position, extent))
    batch, (rows, columns, inner) = [counter for axis in counters[:-3] for counter in axis], counters[-3:]
    # Each matrix axis is one loop again, with the stride of the innermost that it was split into.
    kept = batch + [axis[-1] for axis in counters[-3:]]
    accesses = [
        Access(x.tensor, Index(tuple(x.address.terms.get(c, 0) for c in kept), x.address.offset)) for x in operands
    ]
    accesses += [Access(tensor, Index((0,) * len(kept))) for x in operands for tensor, _ in x.shifts]
    stage = Gemm(nodes, (*(counter.extent for counter in batch), *domain[-3:]), tuple(accesses))
    stage.shifts = tuple((number, stride) for number, x in enumerate(operands) for _, stride in x.shifts)
    if not operands[1].is_strided:
        strides = operands[1].address.terms
        row_loops, inner_loops = (tuple((c.extent, strides.get(c, 0)) for c in axis) for axis in (rows, inner))
        stage.left_loops = row_loops, inner_loops
    if not operands[2].is_strided:
        stage.panel_stride = operands[2].address.terms.get(columns[0], 0)
    return stage
