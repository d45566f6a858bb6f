"""The table of GEMM's microkernels, and the sizes of the loops around them."""

from __future__ import annotations

from typing import NamedTuple

from treadle.compiler.machine import Machine
from treadle.ir.dtypes import DType, bfloat16, float32, float64, int8, int16, int32, int64, uint8

#: The width of the widest panel, and of those that dumps hold.
PANEL_BYTES = 256
#: The rows of the microkernel's tile.
MR = 6
#: Added to a packed row of the left operand, so that rows spread over the cache's sets.
ROW_PADDING = 64
#: With no more rows than this, packing the right operand would take as long as the product. So it is streamed.
FEW_ROWS = 16
OTHER_SIGN = {int8: uint8, uint8: int8}


class Microkernel(NamedTuple):
    """One way to multiply and add. A lane of the accumulator takes as many steps at once as operands fit in it."""

    #: The dtype of both operands, but x86 multiplies bytes of opposite signs. Then it is that of the left one.
    operand: DType
    accumulator: DType
    #: The dtypes that `operand` holds exactly, if there are others and it is narrower than the accumulator.
    sources: tuple[DType, ...] = ()
    #: The entry of `Machine.dot_products` that it needs.
    feature: str | None = None

    @property
    def depth(self) -> int:
        return self.accumulator.itemsize // self.operand.itemsize

    @property
    def right(self) -> DType:
        """The dtype of the right operand."""
        return OTHER_SIGN[self.operand] if self.feature in ("vnni", "pmaddubsw") else self.operand

    @property
    def swapped(self) -> Microkernel:
        """The one for the same operands in the other order."""
        return self._replace(operand=self.right)

    def takes(self, left: DType, right: DType) -> bool:
        is_as_given = left is self.operand and right is self.right
        return self.depth == 1 or is_as_given or (left in self.sources and right in self.sources)

    def __repr__(self) -> str:
        return f"{self.operand}->{self.accumulator}"


_BYTE_DOTS = Microkernel(int8, int32, feature="vnni"), Microkernel(int8, int32, feature="dotprod")
#: The fastest first.
MICROKERNELS = (
    Microkernel(bfloat16, float32, feature="bf16"),
    *_BYTE_DOTS,
    Microkernel(uint8, int32, feature="vnni"),
    Microkernel(int16, int32, (int8, uint8, int16)),
    *(Microkernel(dtype, dtype) for dtype in (float32, float64, int32, int64)),
)
#: For quantised weights. Plain AVX2 multiplies bytes into sums of 16 bits, where only 4-bit weights leave room.
_FOR_BITS = {
    8: (*_BYTE_DOTS, Microkernel(int16, int32)),
    4: (*_BYTE_DOTS, Microkernel(int8, int16, feature="pmaddubsw"), Microkernel(int16, int32)),
}


def microkernel_for(machine: Machine, accumulator: DType, left: DType, right: DType) -> Microkernel:
    """The fastest microkernel for operands that lie in memory with these dtypes."""
    return next(
        kernel
        for kernel in MICROKERNELS
        if kernel.accumulator is accumulator
        and (kernel.feature is None or kernel.feature in machine.dot_products)
        and kernel.takes(left, right)
    )


def integer_microkernel(machine: Machine, bits: int) -> Microkernel:
    """The fastest microkernel for a rounded left operand, and weights of this many bits."""
    return next(kernel for kernel in _FOR_BITS[bits] if kernel.feature in (None, *machine.dot_products))


class CacheBlocks(NamedTuple):
    """The sizes of the loops around the microkernel, by their names in BLIS."""

    #: The bytes and the vectors in a row of the tile. With `MR` rows, this leaves just enough registers for operands.
    nr_bytes: int
    nr_vectors: int
    #: The bytes of the inner axis in one pass. A shallow pass keeps its panel in L1.
    shallow_kc: int
    deep_kc: int
    #: The most rows of the left operand in one pass over the right.
    mc: int

    @classmethod
    def of(cls, machine: Machine) -> CacheBlocks:
        deep, vectors = 16 * machine.l1_budget // PANEL_BYTES, 4 if machine.vector_registers >= 32 else 2
        shallow = deep // 4 if vectors * machine.vector_bytes == PANEL_BYTES else deep // 2
        return cls(vectors * machine.vector_bytes, vectors, shallow, deep, MR * -(-4 * machine.gemm_rows // MR))

    def nr(self, accumulator: DType) -> int:
        """The columns of a panel."""
        return self.nr_bytes // accumulator.itemsize

    def lanes(self, accumulator: DType) -> int:
        return self.nr(accumulator) // self.nr_vectors

    @property
    def panel_bytes(self) -> int:
        """Room for a packed panel of the right operand. Packing writes whole squares of up to 16 rows."""
        return PANEL_BYTES * (self.deep_kc // 4 + 16)

    @property
    def scratch_bytes(self) -> int:
        return self.panel_bytes + (self.mc + 16) * (self.deep_kc + ROW_PADDING)

    @property
    def streamed_kc(self) -> int:
        """The bytes of the inner axis in one pass of dot products, whose few rows take the whole scratch memory."""
        return min(8 * self.deep_kc, (self.scratch_bytes // FEW_ROWS // ROW_PADDING - 1) * ROW_PADDING)
