"""The routines that sort by partitioning: values alone, values at a few ranks, and positions."""

from __future__ import annotations

from typing import Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking, Routine, balanced
from treadle.compiler.stages.counts import Measure, Number, ceiling, larger, less, quotient, select, smaller
from treadle.compiler.stages.stage import Tensor
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, hint, product
from treadle.rewrites.selection import sorted_positions, sorted_values

#: The most keys that are drawn from a row to cut it into shares.
MAX_SAMPLES = 1024
#: Each share of a row reads all of it, so more shares than this would only crowd the memory.
_MAX_PARTS = 16


class _Partitioning(Routine):
    """The loops are (rows, length), and the accesses are the result, spare memory and the operands."""

    @classmethod
    def domain(cls, node: Node) -> Shape:
        *batch, length = node.inputs[0].shape
        return product(batch), length

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        stage = super().lower(lowering, node)
        result, *operands = stage.accesses
        spare = Tensor(result.tensor.dtype, stage.points * stage.spare_rows)
        stage.accesses = (result, stage.by_rows(spare), *operands)
        return stage

    @property
    def length(self) -> Size:
        return self.extents[1]

    @property
    def spare_rows(self) -> int:
        return 1

    @property
    def cycles(self) -> Size:
        return 12 * self.points

    @property
    def is_repeatable(self) -> bool:
        """False: no stage writes the spare memory beforehand, so a second run would keep it live in between."""
        return False

    @property
    def divides_rows(self) -> bool:
        """Whether threads gain by sharing one row."""
        return True

    def samples(self, measure: Measure) -> Number:
        return smaller(ceiling(measure(self.length), 32), MAX_SAMPLES)

    def prefers_own_kernel(self, machine: Machine) -> bool:
        is_heavy = hint(self.cycles) > machine.dispatch_cycles
        return self.divides_rows and is_heavy and hint(self.rows) < machine.enough_rows

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking:
        """With fewer rows than threads, each row is cut into tasks, whose number is the `detail`."""
        rows = measure(self.rows)
        parts = smaller(ceiling(threads, larger(rows, 1)), _MAX_PARTS) if self.divides_rows else 1
        cached = quotient(machine.l2_bytes // 16, larger(measure(self.length) * self.target.dtype.itemsize, 1))
        block = select(less(1, parts), 1, balanced(rows, larger(cached, 1), threads))
        return Blocking(rows * parts, block, less(1, threads) * less(1, rows * parts), parts)


class SortValues(_Partitioning):
    op = sorted_values

    @classmethod
    def accepts(cls, node: Node) -> bool:
        x, (axis, _) = node.inputs[0], node.attrs
        return x.dtype.itemsize >= 4 and axis == len(x.shape) - 1

    @property
    def descending(self) -> bool:
        return bool(self.nodes[0].attrs[1])

    @property
    def rank_count(self) -> Size | None:
        """How many values it selects from each row, or None if it sorts."""
        _, *ranks = self.nodes[0].inputs
        return ranks[0].shape[-1] if ranks else None

    @property
    def spare_rows(self) -> int:
        """A selection has no row of the result to work in."""
        return 1 if self.rank_count is None else 2

    @property
    def cycles(self) -> Size:
        return super().cycles if self.divides_rows else 4 * self.points

    @property
    def divides_rows(self) -> bool:
        """Selecting one value, or two neighbours, takes little more than reading the row."""
        return self.rank_count is None or hint(self.rank_count) > 2


class SortPositions(_Partitioning):
    op = sorted_positions
