"""GEMM with a quantised right operand, and the rounding of a left operand for its integer microkernels.

The rounded operand is a list of *spans* for each row. A span is what a microkernel sums in integers before it applies
the scales. Its words are the codes, in the order that the weights unpack in, then the sum that takes away the weights'
zero point, and then the scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder
from treadle.compiler.machine import Machine
from treadle.compiler.routines.gemm import Gemm
from treadle.compiler.routines.microkernels import Microkernel
from treadle.compiler.routines.routine import Lowered, Routine
from treadle.compiler.routines.strided import Operand, image
from treadle.ir.dtypes import DType, float32, int16, uint32
from treadle.ir.graph.node import Node, Primitive
from treadle.ir.loops.language import Affine, flatten
from treadle.ir.shapes.sizes import Shape, Size, product
from treadle.primitives.quantized import PANEL_ROWS

#: Each row of a tile needs a register for its address.
_MAX_TILE_ROWS = 8
#: More streams than this come no quicker from memory.
_MAX_TILE_PANELS = 3


class Encoding(NamedTuple):
    """What a microkernel must know of the weights."""

    kernel: Microkernel
    bits: int
    group_size: int
    #: What a microkernel of floats rounds the weights to.
    dtype: DType = float32

    @property
    def is_integer(self) -> bool:
        return self.kernel.operand is not float32

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    @property
    def planes(self) -> int:
        """How many words of operands one word of codes unpacks to."""
        return 8 * self.kernel.operand.itemsize // self.bits

    @property
    def zero_point(self) -> int:
        """What an integer microkernel leaves in the weights. ARM's takes signed bytes, so there 8 bits lose theirs."""
        return 0 if self.kernel.feature == "dotprod" and self.bits == 8 else 1 << (self.bits - 1)

    @property
    def span(self) -> int:
        """A group, or as much of one as sums of 16 bits can hold."""
        return math.gcd(self.group_size, 32) if self.kernel.accumulator is int16 else self.group_size

    @property
    def span_words(self) -> int:
        """The words of the left operand in a span."""
        return self.span * self.kernel.operand.itemsize // 4 + 2 * self.is_integer


class TileShape(NamedTuple):
    """The most rows in a microkernel's tile, and its panels."""

    rows: int
    panels: int


class RoundRows(Lowered):
    """`(*rows, k)` floats as `(*rows, words)`: the left operand of an integer microkernel."""

    name = "round_rows"
    attr_names = ("encoding",)

    def infer(self, inputs: Sequence[Node], encoding: Encoding) -> tuple[Shape, DType]:
        *rows, k = inputs[0].shape
        return (*rows, k // encoding.span * encoding.span_words), uint32


class QuantizedProduct(Lowered):
    """Takes `(*batch, m, k)` floats or their rounded rows, and the codes and the scales, each matrix as one axis."""

    name = "quantized_matmul"
    attr_names = ("encoding", "columns", "inner")

    def infer(self, inputs: Sequence[Node], encoding: Encoding, columns: int, inner: int) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:-1], columns), float32


round_rows, quantized_product = RoundRows(), QuantizedProduct()


class Rounding(Routine):
    op = round_rows

    @property
    def cycles(self) -> Size:
        return self.points // 2


@dataclass(eq=False)
class QuantizedGemm(Gemm):
    """The loops are `(*batch, m, n, k)`, and then one for the last axis of each operand, which is contiguous."""

    op: ClassVar[Primitive] = quantized_product
    core_axes = 6

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        left, *weights = node.inputs

        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            *batch, i, j, _, word, code, scale = at
            return [
                Operand(lowering.results_of(node)[0], flatten([*batch, i, j], node.shape)),
                image(builder, left, [*batch, i, word], axes=2),
                *(image(builder, x, [*batch, last], axes=1) for x, last in zip(weights, (code, scale))),
            ]

        return cls.over(lowering, node, (*node.shape, node.attrs[2], *(x.shape[-1] for x in node.inputs)), locate)

    @property
    def encoding(self) -> Encoding:
        return self.nodes[0].attrs[0]

    @property
    def points(self) -> Size:
        return product(self.extents[:-3])

    def tile(self, machine: Machine) -> TileShape:
        """The sums take half of the registers."""
        m, room = self.sizes[0], max(machine.vector_registers // 2 * machine.lanes(float32) // PANEL_ROWS, 1)
        rows = min(room, _MAX_TILE_ROWS, m if isinstance(m, int) else room)
        return TileShape(rows, min(room // rows, _MAX_TILE_PANELS))

    def column_unit(self, machine: Machine) -> int:
        return math.lcm(super().column_unit(machine), PANEL_ROWS)
