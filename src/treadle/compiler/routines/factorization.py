"""Factorising float64 matrices of any size in blocks, and solving triangular systems. All work in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.machine import Machine
from treadle.compiler.routines.microkernels import MR, CacheBlocks
from treadle.compiler.routines.routine import LoweredBundle, Routine
from treadle.compiler.stages.stage import Access, Index
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, hint, smaller

#: The rows of a tile and the elements of a cache line both divide this.
_BLOCK_UNIT = 4 * MR


class InPlace(LoweredBundle):
    """An operation on stacks of the shape `(count, ...)`. Its results start as copies of its first operands."""

    def __init__(self, name: str, attr_names: tuple[str, ...], read_only: int = 0) -> None:
        self.name, self.attr_names, self.read_only = name, attr_names, read_only

    def infer_results(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> list[Type]:
        return [x.type for x in inputs[: len(inputs) - self.read_only]]

    def needs_stored(self, node: Node, position: int) -> bool:
        return position >= len(node.inputs) - self.read_only


#: Each of these takes a counter for each block, and one more, as its second operand. Those start at zero.
blocked_cholesky, blocked_lu, blocked_qr = (
    InPlace(f"blocked_{name}", ("workers", "block")) for name in ("cholesky", "lu", "qr")
)
#: The right-hand sides are the columns of a matrix for the first, and its rows for the second.
triangular_solve, substitution = (
    InPlace(name, ("tasks", "lower", "unit", "transposed"), 1) for name in ("triangular_solve", "substitution")
)


def block_size(machine: Machine, size: Size) -> int:
    """The width of a panel. It is one pass of GEMM, or less if that would leave too few blocks to share."""
    most = CacheBlocks.of(machine).deep_kc // 16
    return min(most // _BLOCK_UNIT, max(hint(size) // (8 * _BLOCK_UNIT), 2)) * _BLOCK_UNIT or 8


@dataclass(eq=False)
class InPlaceRoutine(Routine):
    """The loops are the stack and the tasks of one matrix, whose number is the node's first attribute."""

    op: ClassVar[InPlace]

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        count, written = node.inputs[0].shape[0], len(node.inputs) - cls.op.read_only
        results, _, reads = lowering.in_place(node, node.inputs, tuple((n, n) for n in range(written)))
        accesses = (Access(x, Index((exact_quotient(x.size, count) or 0, 0))) for x in results + reads)
        return cls((node,), (count, node.attrs[0]), tuple(accesses))

    @property
    def matrix(self) -> Shape:
        return self.nodes[0].inputs[0].shape[1:]

    @property
    def row_axes(self) -> int:
        return 2

    @property
    def is_repeatable(self) -> bool:
        return False

    @property
    def is_compute_bound(self) -> bool:
        return True

    @property
    def cycles(self) -> Size:
        return self.flops // 16 + self.target.size * 2

    def alignment(self, access: Access) -> Size:
        return self.extents[0]

    def scratch_bytes(self, machine: Machine) -> int:
        return CacheBlocks.of(machine).scratch_bytes


class BlockedCholesky(InPlaceRoutine):
    """The upper triangle becomes the factor, and the lower is spoiled."""

    op = blocked_cholesky

    @property
    def flops(self) -> Size:
        return self.target.size * self.matrix[0] // 3


class BlockedLu(InPlaceRoutine):
    """The further operands are room for the pivots, and for `STRIP` columns that are laid out one after another."""

    op = blocked_lu
    STRIP: ClassVar[int] = 8

    @property
    def flops(self) -> Size:
        return 2 * self.target.size * self.matrix[0] // 3


class BlockedQr(InPlaceRoutine):
    """Every matrix is transposed. The further operands are an identity, which becomes Q, and zeros for V and for Y."""

    op = blocked_qr

    @property
    def flops(self) -> Size:
        return 3 * self.target.size * smaller(*self.matrix)

    def scratch_bytes(self, machine: Machine) -> int:
        block: int = self.nodes[0].attrs[1]
        return super().scratch_bytes(machine) + 8 * block * block


class TriangularSolve(InPlaceRoutine):
    """Each task takes some of the columns."""

    op = triangular_solve

    @property
    def flops(self) -> Size:
        return self.target.size * self.matrix[0]


class Substitution(InPlaceRoutine):
    """Each task is one right-hand side."""

    op = substitution

    @property
    def flops(self) -> Size:
        return self.target.size * self.matrix[1]

    @property
    def cycles(self) -> Size:
        return self.flops // 4 + self.target.size * 16

    def scratch_bytes(self, machine: Machine) -> int:
        return 0
