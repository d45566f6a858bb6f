"""The routines that sort by partitioning. A long row takes a sample sort, so that threads and caches can share it:

quicksort     sorts a sample of the row, from which the splitters are taken
distribute    orders each chunk of the row by bucket
quicksort     collects each bucket from the chunks, and sorts it into its place

An argsort is a sort of words that hold a key above its position. `break_ties` makes up for the bits that did not fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.compiler.machine import Machine
from treadle.compiler.routines.parts import InParts
from treadle.compiler.routines.routine import Lowered
from treadle.ir.dtypes import SIGNED, DType, int64
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size

MAX_BUCKETS = 256
#: About what it takes to sort one key.
CYCLES_PER_KEY = 12


def record_size(chunk: Any, buckets: Any) -> Any:
    """The elements of a distributed chunk: its keys, the ends of its buckets, and a flag."""
    return chunk + buckets + 2


def cached_bytes(machine: Machine) -> int:
    """The size for a chunk or a bucket, which is worked on in two buffers."""
    return min(machine.l2_bytes, machine.scratch_bytes // 2) // 4


class Distribute(Lowered):
    """From rows and their splitters, a record for each chunk. The last splitter of a row bounds no bucket."""

    name = "distribute"
    attr_names = ("chunk", "descending")

    def infer(self, inputs: Sequence[Node], chunk: int, descending: bool) -> tuple[Shape, DType]:
        x, splitters = inputs
        chunks = (x.shape[-1] + (chunk - 1)) // chunk
        return (*x.shape[:-1], chunks, record_size(chunk, splitters.shape[-1])), SIGNED[x.dtype.itemsize]


class Quicksort(Lowered):
    """Rows of 32 or 64 bits in order. Their records and splitters may follow them.

    If it `selects`, the last operand has ranks for each row, which must be in range, and only those values are given.
    """

    name = "quicksort"
    attr_names = ("descending", "selects")

    def infer(self, inputs: Sequence[Node], descending: bool, selects: bool) -> tuple[Shape, DType]:
        return inputs[-1 if selects else 0].shape, inputs[0].dtype


class BreakTies(Lowered):
    """From sorted words and the uint64 keys that they were made of, the positions that sort the keys.

    A word's position takes as many bits as the last one needs, or 1. Keys whose words tie differ in no higher bits.
    A third operand marks the rows whose words hold all that their keys differ in.
    """

    name = "break_ties"
    attr_names = ("parts",)

    def infer(self, inputs: Sequence[Node], parts: int) -> tuple[Shape, DType]:
        return inputs[0].shape, int64


distribute, quicksort, break_ties = Distribute(), Quicksort(), BreakTies()


class Distribution(InParts):
    """Its parts are the chunks."""

    op = distribute

    @classmethod
    def parts_of(cls, node: Node) -> Size:
        return node.shape[-2]

    @property
    def cycles(self) -> Size:
        return CYCLES_PER_KEY // 3 * self.points

    def scratch_bytes(self, machine: Machine) -> int:
        return cached_bytes(machine)


class ValueSort(InParts):
    """Its parts are the buckets."""

    op = quicksort

    @classmethod
    def parts_of(cls, node: Node) -> Size:
        return node.inputs[2].shape[-1] if len(node.inputs) > 2 else 1

    @property
    def descending(self) -> bool:
        return bool(self.nodes[0].attrs[0])

    @property
    def rank_count(self) -> Size | None:
        """How many values it selects from each row, or None if it sorts."""
        node = self.nodes[0]
        return node.shape[-1] if node.attrs[1] else None

    @property
    def chunks(self) -> tuple[Size, Size]:
        """How many chunks a row was distributed in, and their size."""
        if self.parts == 1:
            return 0, 0
        count, size = self.nodes[0].inputs[1].shape[-2:]
        return count, size - record_size(0, self.parts)

    @property
    def spare_rows(self) -> int:
        return 1 if self.rank_count is None else 2

    @property
    def cycles(self) -> Size:
        return (CYCLES_PER_KEY if self.rank_count is None else CYCLES_PER_KEY // 3) * self.points

    def scratch_bytes(self, machine: Machine) -> int:
        return 0 if self.parts == 1 else 4 * cached_bytes(machine)


class TieBreak(InParts):
    op = break_ties

    @property
    def spare_rows(self) -> int:
        return 1

    @property
    def cycles(self) -> Size:
        return 2 * self.points
