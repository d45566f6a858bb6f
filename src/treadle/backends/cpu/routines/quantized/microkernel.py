"""The microkernels that read quantised weights where they lie, and unpack them in registers.

A vector holds one word of codes from each of several rows of the weights, which are the result's columns. So no sum
ever crosses lanes, and a row of the result has the same bits however many rows are computed beside it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import LINE_BYTES, Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.dot_products import multiply_add, widened_sums, word_dtype
from treadle.backends.cpu.routines.driver import Matrix
from treadle.backends.cpu.routines.streaming import BYTES_AHEAD
from treadle.compiler.routines.quantized import Encoding, TileShape
from treadle.ir.dtypes import UNSIGNED, DType, bfloat16, float32, int32, uint8, uint32
from treadle.primitives.quantized import PANEL_ROWS, shift_of

#: How many groups ahead the scales are prefetched.
_GROUPS_AHEAD = 8


class TileArguments(NamedTuple):
    """Some rows of the left operand, times panels of which the first is at the result. Strides count words."""

    result: Any
    result_stride: Any
    left: Any
    left_stride: Any
    codes: Any
    scales: Any
    inner: Any
    #: How many columns are left, and how many lie between the starts of the tile's panels.
    columns: Any
    gap: Any
    #: Where to prefetch in each panel meanwhile: the first byte, and the bytes to go on by for each word.
    ahead: Any
    pace: Any
    scratch: Any


class Weights(NamedTuple):
    """The columns of one vector."""

    codes: Pointer
    scales: Pointer
    lanes: int

    @classmethod
    def at(cls, encoding: Encoding, codes: Pointer, scales: Pointer, inner: Value, panel: Value, lanes: int) -> Weights:
        words, groups = inner // encoding.codes_per_word, inner // encoding.group_size
        return cls(codes + panel * words * PANEL_ROWS, scales + panel * groups * PANEL_ROWS, lanes)

    def moved(self, columns: Value | int) -> Weights:
        return self._replace(codes=self.codes + columns, scales=self.scales + columns)

    def words(self, number: Value) -> Value:
        return (self.codes + number * PANEL_ROWS).load(self.lanes)

    def scale(self, group: Value) -> Value:
        return (self.scales + group * PANEL_ROWS).load(self.lanes)


def decoded(encoding: Encoding, words: Value, scale: Value | None) -> Iterator[Value]:
    """The weights in a vector of words as floats, or with no scale, their signed codes."""
    signed = (words ^ _repeated(1 << (encoding.bits - 1), encoding.bits)).bitcast(int32)
    for position in range(encoding.codes_per_word):
        above = 32 - encoding.bits - shift_of(position)
        codes = (signed << above >> 32 - encoding.bits).cast(float32)
        yield codes if scale is None else _rounded(codes * scale, encoding.dtype)


def _rounded(weights: Value, dtype: DType) -> Value:
    """For bfloat16, adding a large multiple of a weight pushes its last 16 bits out, in just two instructions."""
    if dtype is not bfloat16:
        return weights.cast(dtype)
    return weights.apply("fmuladd", -(2.0**16), weights.apply("fmuladd", 2.0**16, weights))


def _planes(encoding: Encoding, words: Value) -> Iterator[Value]:
    """The codes in a vector of words, as words of an integer microkernel's operands."""
    operand = encoding.kernel.operand
    if encoding.planes == 1:
        yield words if encoding.zero_point else words ^ _repeated(128, 8)
        return
    halves, mask = words.regrouped(UNSIGNED[2]), _repeated((1 << encoding.bits) - 1, 8 * operand.itemsize) & 0xFFFF
    for plane in range(encoding.planes):
        yield ((halves >> plane * encoding.bits) & mask).regrouped(uint32)


def _repeated(field: int, width: int) -> int:
    return sum(field << shift for shift in range(0, 32, width))


def emit_tile(module: Module, encoding: Encoding, scales: DType, lanes: int, shape: TileShape) -> Function:
    f, given = module.helper(f"quantized{shape.rows}", TileArguments)
    _Tile(f, given, encoding, scales, lanes, shape).emit()
    return f


class _Tile:
    """The sums over one span are in registers. They are scaled as they join the totals, which are in scratch memory."""

    def __init__(
        self, f: Function, given: TileArguments, encoding: Encoding, scales: DType, lanes: int, shape: TileShape
    ) -> None:
        self.f, self.given, self.encoding, self.lanes = f, given, encoding, lanes
        self.rows = [given.left.pointer(uint32) + given.left_stride * row for row in range(shape.rows)]
        first, last = (given.codes.pointer(uint32), given.scales.pointer(scales)), (given.columns - 1) // PANEL_ROWS
        # A panel past the end repeats the last one, and is not stored.
        self.panels = [
            Weights.at(encoding, *first, given.inner, last.at_most(given.gap // PANEL_ROWS * n), lanes)
            for n in range(shape.panels)
        ]
        self.vectors = [panel.moved(column) for panel in self.panels for column in range(0, PANEL_ROWS, lanes)]
        self.totals = Matrix(given.scratch.pointer(float32), PANEL_ROWS * shape.panels, 1)
        self.ahead = Variable(given.ahead)

    def emit(self) -> None:
        f, given, lanes = self.f, self.given, self.lanes
        for row, column in product(range(len(self.rows)), range(0, lanes * len(self.vectors), lanes)):
            self.totals.at(row, column).start.store(f.constant(0, float32).spread(lanes))
        with f.loop(0, given.inner // self.encoding.span) as span:
            self.add_span(span)
        with f.loop(0, len(self.panels)) as panel:
            result = Matrix(given.result.pointer(float32), given.result_stride, 1).at(0, panel * given.gap)
            totals, width = self.totals.at(0, panel * PANEL_ROWS), given.columns - panel * given.gap
            with f.when(width >= PANEL_ROWS):
                for row in range(len(self.rows)):
                    result.at(row).start.store(totals.at(row).start.load(PANEL_ROWS))
            with f.loop(0, (width < PANEL_ROWS).select(width, 0)) as j, f.loop(0, len(self.rows)) as i:
                result.at(i, j).start.store(totals.at(i, j).start.load())

    def add_span(self, span: Value) -> None:
        encoding, lanes = self.encoding, self.lanes
        group = span // (encoding.group_size // encoding.span)
        rows = [row + span * encoding.span_words for row in self.rows]
        for panel in self.panels:
            (panel.scales + (group + _GROUPS_AHEAD) * PANEL_ROWS).prefetch()
        # Weights that are rounded to a narrow dtype must be scaled first. Otherwise their sums are.
        scales_first = encoding.dtype is not float32
        sums = self.sums(span, rows, [x.scale(group) if scales_first else None for x in self.vectors])
        scales = [self.f.constant(1, float32) if scales_first else x.scale(group) for x in self.vectors]
        for number, (row, row_sums) in enumerate(zip(rows, sums)):
            own = row.of(float32)[encoding.span_words - 1] if encoding.is_integer else 1
            for position, (part, scale) in enumerate(zip(row_sums, scales)):
                total, term = self.totals.at(number, position * lanes).start, widened_sums(part.get()).cast(float32)
                total.store(term.apply("fmuladd", scale * own, total.load(lanes)))

    def sums(self, span: Value, rows: Sequence[Pointer], scales: Sequence[Value | None]) -> list[list[Variable]]:
        f, encoding, kernel, lanes = self.f, self.encoding, self.encoding.kernel, self.lanes
        offsets = (row[encoding.span_words - 2] if encoding.is_integer else f.constant(0, uint32) for row in rows)
        sums = [[Variable(x.spread(lanes).regrouped(kernel.accumulator)) for _ in self.vectors] for x in offsets]
        count = encoding.span // encoding.codes_per_word
        with f.loop(0, count) as word:
            self.prefetch()
            words = [vector.words(span * count + word) for vector in self.vectors]
            unpacked = [
                _planes(encoding, x) if encoding.is_integer else decoded(encoding, x, scale)
                for x, scale in zip(words, scales)
            ]
            for plane, weights in enumerate(zip(*unpacked)):
                for row, row_sums in zip(rows, sums):
                    x = row.of(word_dtype(kernel))[word * encoding.planes + plane].spread(lanes)
                    for weight, total in zip(weights, row_sums):
                        total.set(multiply_add(kernel, x, weight, total.get()))
        return sums

    def prefetch(self) -> None:
        for panel in self.panels:
            (panel.codes.of(uint8) + self.ahead.get()).prefetch()
        self.ahead.set(self.ahead.get() + self.given.pace)


def prefetching(shape: TileShape, words: Value, turn: Value, turns: Value) -> dict[str, Value]:
    """What keeps memory busy while the tile `turn` of `turns` goes over panels of so many words.

    The tiles share out the next panels, which they will all need at once. A lone tile reads just ahead.
    """
    pace = (turns + (LINE_BYTES - 1)) // turns
    return {"ahead": turns.eq(1).select(BYTES_AHEAD // shape.panels, words * (turn * pace + LINE_BYTES)), "pace": pace}
