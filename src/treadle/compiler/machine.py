"""What the compiler knows of the hardware. Every size that it tunes for is here, or follows from what is."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.ir.dtypes import DType


@dataclass(frozen=True)
class Machine:
    """A target's parameters. The defaults describe an ordinary core with AVX2. Any values give right answers.

    Tests use tiny machines, on which small inputs take the blocked, packed and threaded paths.
    """

    vector_bytes: int = 32
    vector_registers: int = 16
    #: The instructions that multiply narrow elements and add up neighbours: "pmaddubsw", which every processor
    #: with AVX2 has, "vnni", "bf16" and "dotprod".
    dot_products: frozenset[str] = frozenset()
    #: Whether its lanes are a GPU's threads, each of which has an address of its own and one result to write.
    is_simt: bool = False
    #: The data caches that a core has to itself.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20
    #: How many threads to cut work for.
    threads: int = 1
    #: Work that takes no longer than this is not worth sharing among them.
    dispatch_cycles: int = 40_000
    #: Fewer rows than this do not keep the threads busy.
    enough_rows: int = 16
    #: Each thread's own memory, for packed operands and for the blocks that pass between the stages of a kernel.
    scratch_bytes: int = 4 << 20
    #: A GEMM needs this many rows to repay the packing of its right operand.
    gemm_rows: int = 128
    #: The terms of a long reduction that make one partial result. It bounds the rounding error, and the work of a task.
    reduction_chunk: int = 2048
    #: An algorithm stores a temporary of up to this many elements, which is quicker than computing it again in blocks.
    max_kept_elements: int = 1 << 25
    #: The most bytes of packed weights that one program keeps from call to call, or from step to step of its loops.
    max_packed_bytes: int = 1 << 29

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def masks_narrow(self) -> bool:
        """Whether a masked load or store of 16-bit elements is one instruction, as it is with AVX-512."""
        return self.vector_bytes >= 64

    @property
    def cached_bytes(self) -> int:
        """An operand that is larger than this is unlikely to be in any cache, as the last level is shared."""
        return 4 * self.l2_bytes

    @property
    def l1_budget(self) -> int:
        """The part of L1 to plan on. It is a power of two, so that caches of 32 and 48 KiB give the same sums."""
        return 1 << (self.l1_bytes.bit_length() - 1)
