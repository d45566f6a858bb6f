"""Routines that threads can share even if there is only one row."""

from __future__ import annotations

from typing import Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.routines.routine import Routine
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, product


class InParts(Routine):
    """The loops are (rows, parts, length). The parts of a row are tasks, which may each touch any of its memory."""

    @property
    def spare_rows(self) -> int:
        """How many rows of spare memory each row needs. That access follows the result."""
        return 0

    @classmethod
    def parts_of(cls, node: Node) -> Size:
        """By default, the node's first attribute."""
        return int(node.attrs[0])

    @classmethod
    def domain(cls, node: Node) -> Shape:
        *batch, length = node.inputs[0].shape
        return product(batch), cls.parts_of(node), length

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        stage = super().lower(lowering, node)
        if stage.spare_rows:
            result, *operands = stage.accesses
            stage.accesses = result, stage.by_rows(Tensor(node.dtype, stage.points * stage.spare_rows)), *operands
        return stage

    def by_rows(self, tensor: Tensor, is_shared: bool = False) -> Access:
        stride = exact_quotient(tensor.size, self.extents[0])
        assert stride is not None
        return Access(tensor, Index((stride, 0, 0)))

    @property
    def parts(self) -> Size:
        return self.extents[1]

    @property
    def length(self) -> Size:
        return self.extents[2]

    @property
    def points(self) -> Size:
        return self.extents[0] * self.length

    @property
    def is_repeatable(self) -> bool:
        """No stage writes the spare memory beforehand, so a second run would keep it live in between."""
        return not self.spare_rows
