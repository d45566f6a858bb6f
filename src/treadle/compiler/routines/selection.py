"""Selecting the largest keys of each row."""

from __future__ import annotations

from treadle.compiler.routines.routine import Routine
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, product
from treadle.rewrites.selection import selection


class Selection(Routine):
    """A selection. The loops are (rows, length), and the accesses are the positions and the keys."""

    op = selection

    @classmethod
    def domain(cls, node: Node) -> Shape:
        *batch, length = node.inputs[0].shape
        return product(batch), length

    @property
    def k(self) -> Size:
        k: Size = self.nodes[0].attrs[0]
        return k

    @property
    def cycles(self) -> Size:
        return self.points + self.rows * (200 + 10 * self.k)
