"""Sorting rows of 32-bit keys."""

from __future__ import annotations

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.routines.routine import Routine
from treadle.compiler.stages.stage import Tensor
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, product
from treadle.primitives.sorting import order


class Sort(Routine):
    """A sort. The loops are (rows, length), and the accesses are the positions, the uint32 keys and spare memory."""

    op = order

    @classmethod
    def domain(cls, node: Node) -> Shape:
        return product(node.shape[:-1]), node.shape[-1]

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Sort:
        stage = super().lower(lowering, node)
        stage.accesses += (stage.by_rows(Tensor.for_node(node)),)
        return stage

    @property
    def cycles(self) -> Size:
        return 20 * self.points

    @property
    def is_repeatable(self) -> bool:
        """False: no stage writes the spare memory beforehand, so a second run would keep it live in between."""
        return False
