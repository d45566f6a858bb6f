"""A stable argsort of bytes: count them in each part of a row, and then put each part's positions in their places."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.compiler.routines.parts import InParts
from treadle.compiler.routines.routine import Lowered
from treadle.ir.dtypes import DType, int64
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size

BYTE_VALUES = 256


class CountBytes(Lowered):
    name = "count_bytes"
    attr_names = ("parts",)

    def infer(self, inputs: Sequence[Node], parts: int) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:-1], parts, BYTE_VALUES), int64


class OrderBytes(Lowered):
    """From rows of uint8 and their counts, the positions that sort them."""

    name = "order_bytes"
    attr_names = ("parts",)

    def infer(self, inputs: Sequence[Node], parts: int) -> tuple[Shape, DType]:
        return inputs[0].shape, int64


count_bytes, order_bytes = CountBytes(), OrderBytes()


class ByteCount(InParts):
    op = count_bytes

    @property
    def cycles(self) -> Size:
        return 2 * self.points


class ByteOrder(InParts):
    op = order_bytes

    @property
    def cycles(self) -> Size:
        return 4 * self.points
