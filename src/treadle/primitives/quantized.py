"""How quantised weights lie in memory, and the arithmetic that puts them there and gets them back.

A weight is `(code - 2 ** (bits - 1)) * scale`, where consecutive weights of a row form groups that share a scale. The
codes of a row fill 32-bit *words*. Rows are interleaved in *panels*, so that a vector holds one word of each:

    codes[panel, word, row]    scales[panel, group, row]

That is the order in which every microkernel reads them, on any processor, so the weights are never packed again.
Files hold it too (docs/quantization.md), and so it cannot change.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.dtypes import DType, bfloat16, float16, float32, int32, int64, is_float, uint32
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape
from treadle.primitives.arithmetic import floor_divide, mul, remainder, sub
from treadle.primitives.elementwise import add, cast
from treadle.primitives.indexing import gather
from treadle.primitives.logic import and_, shift_left, shift_right
from treadle.primitives.matmul import transposed
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.views import iota, pad, reshape, slice_

#: The rows of a panel, whose words fill a cache line. A matrix with fewer is one panel of just those.
PANEL_ROWS = 16
BITS = (8, 4)


class Layout(NamedTuple):
    """All that describes a quantised matrix, or each matrix of a stack."""

    bits: int
    group_size: int
    #: The rows and their length. A lone row has only the length.
    shape: tuple[int, ...]
    #: What the weights are rounded to when they are decoded.
    dtype: DType

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else 1

    @property
    def panel_rows(self) -> int:
        return min(self.rows, PANEL_ROWS) or 1

    @property
    def panels(self) -> int:
        return -(-self.rows // self.panel_rows)

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    @property
    def zero_point(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def codes_shape(self) -> tuple[int, int, int]:
        return self.panels, -(-self.shape[-1] // self.codes_per_word), self.panel_rows

    @property
    def scales_shape(self) -> tuple[int, int, int]:
        return self.panels, self.shape[-1] // self.group_size, self.panel_rows

    @property
    def is_possible(self) -> bool:
        if not all(type(size) is int and size >= 0 for size in (self.bits, self.group_size, *self.shape)):
            return False
        has_groups = len(self.shape) in (1, 2) and self.group_size > 0 and self.shape[-1] % self.group_size == 0
        return has_groups and self.bits in BITS and is_float(self.dtype)

    def holds(self, codes: Type, scales: Type) -> bool:
        """Whether these are the types of a stack of such matrices."""
        if not (self.is_possible and codes.dtype is uint32 and scales.dtype in (bfloat16, float16)):
            return False
        return codes.shape[-3:] == self.codes_shape and scales.shape == (*codes.shape[:-3], *self.scales_shape)


def shift_of(position: int) -> int:
    """Where a code lies in its word. The first four have a byte each, and any others the upper halves of those."""
    return 8 * (position % 4) + 4 * (position // 4)


def _shifts(layout: Layout) -> Node:
    positions = cast.to(iota(layout.codes_per_word), uint32)
    return add(shift_left(and_(positions, 3), 3), and_(positions, 4))


def as_words(values: Node, layout: Layout) -> Node:
    """Rows of signed whole numbers as rows of words."""
    rows, words, count = values.shape[:-1], layout.codes_shape[1], layout.codes_per_word
    codes = cast.to(cast.to(add(values, layout.zero_point), int32), uint32)
    codes = reshape(pad(codes, [0] * len(codes.shape), (*rows, words * count)), (*rows, words, count))
    return reshape(reduce_sum(shift_left(codes, _shifts(layout)), [len(rows) + 1]), (*rows, words))


def in_panels(x: Node, layout: Layout) -> Node:
    """`(*stack, rows, length)` as `(*stack, panels, length, rows of a panel)`. The last panel is padded with zeros."""
    *stack, _, length = x.shape
    padded = pad(x, [0] * len(x.shape), (*stack, layout.panels * layout.panel_rows, length))
    return transposed(reshape(padded, (*stack, layout.panels, layout.panel_rows, length)))


def decoded(codes: Node, scales: Node, layout: Layout) -> Node:
    """The weights, as `(*stack, rows, length)`."""
    weights = _decoded_rows(transposed(codes), transposed(scales), layout)
    *stack, panels, height, length = weights.shape
    return slice_.along(reshape(weights, (*stack, panels * height, length)), len(stack), 0, layout.rows)


def decoded_at(codes: Node, scales: Node, layout: Layout, rows: Node) -> Node:
    """These rows of one matrix."""
    rows = reshape(cast.to(rows, int64), (*rows.shape, 1))
    panel, row = floor_divide(rows, layout.panel_rows), remainder(rows, layout.panel_rows)
    words, own_scales = (gather(x, [panel, iota(x.shape[1]), row]) for x in (codes, scales))
    return _decoded_rows(words, own_scales, layout)


def _decoded_rows(words: Node, scales: Node, layout: Layout) -> Node:
    rows: Shape = words.shape[:-1]
    codes = and_(shift_right(reshape(words, (*words.shape, 1)), _shifts(layout)), (1 << layout.bits) - 1)
    values = cast.to(sub(cast.to(codes, int32), layout.zero_point), float32)
    values = reshape(values, (*rows, words.shape[-1] * layout.codes_per_word))
    groups = reshape(slice_.along(values, len(rows), 0, layout.shape[-1]), (*scales.shape, layout.group_size))
    weights = mul(groups, reshape(cast.to(scales, float32), (*scales.shape, 1)))  # which is exact
    return cast.to(reshape(weights, (*rows, layout.shape[-1])), layout.dtype)
