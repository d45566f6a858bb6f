"""The product of a few rows with a matrix whose rows are contiguous. That is read once, converted in registers.

It suits a narrow matrix, which the microkernel could read only after packing, and the values of attention.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import LINE_BYTES
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.streaming import BYTES_AHEAD
from treadle.compiler.routines.microkernels import CacheBlocks
from treadle.ir.dtypes import DType

#: The rows of the matrix in one pass. They are read side by side, which a prefetcher can follow.
SWEPT_ROWS = 16
#: The vectors in a row of the tile.
_VECTORS = 4


class SweepArguments(NamedTuple):
    result: Any
    result_stride: Any
    left: Any
    left_row_stride: Any
    left_inner_stride: Any
    right: Any
    right_stride: Any
    rows: Any
    columns: Any
    inner: Any
    accumulates: Any


def emit_sweeping(module: Module, dtype: DType, left: DType, right: DType, blocks: CacheBlocks) -> Function:
    f, given = module.helper("sweeping", SweepArguments)
    lanes, tallest = blocks.lanes(dtype), 3 * blocks.nr_vectors // 2  # which fills the registers
    row_bytes = abs(given.right_stride) * right.itemsize
    # Short rows are prefetched some rows ahead, and long ones along themselves.
    is_short = row_bytes <= BYTES_AHEAD // 4
    ahead = is_short.select((BYTES_AHEAD + row_bytes) // row_bytes.at_least(1) * given.right_stride, 0)
    ahead = is_short.select(ahead, 4 * LINE_BYTES // right.itemsize)
    depth = is_short.select(f.constant(4 * SWEPT_ROWS), SWEPT_ROWS)

    def tile(first: Value, row: Value, column: Value, height: int, vectors: int, mask: Value | None = None) -> None:
        outputs = [given.result.pointer(dtype) + ((row + i) * given.result_stride + column) for i in range(height)]
        inputs = [given.left.pointer(left) + (row + i) * given.left_row_stride for i in range(height)]
        places = [[output + j * lanes for j in range(vectors)] for output in outputs]
        totals = [[Variable(f.constant(0, dtype).spread(lanes)) for _ in range(vectors)] for _ in outputs]
        pairs = [pair for own in zip(places, totals) for pair in zip(*own)]
        with f.loop(first, (first + depth).at_most(given.inner)) as k:
            source = given.right.pointer(right) + (k * given.right_stride + column)
            (source + ahead).prefetch(vectors * lanes)
            factors = [x[k * given.left_inner_stride].cast(dtype).spread(lanes) for x in inputs]
            for j, column_totals in enumerate(zip(*totals)):
                b = (source + j * lanes).load(lanes, mask).cast(dtype)
                for a, total in zip(factors, column_totals):
                    total.set(a.apply("fmuladd", b, total.get()))
        with f.when((first | given.accumulates).ne(0)):
            for place, total in pairs:
                total.set(place.load(lanes, mask) + total.get())
        for place, total in pairs:
            place.store(total.get(), mask)

    whole = given.columns & -(_VECTORS * lanes)
    with f.loop(0, given.inner, depth) as first:
        with f.loop(0, whole, _VECTORS * lanes) as column, f.loop(0, given.rows, tallest) as row:
            for height in range(1, tallest + 1):
                with f.when((given.rows - row).at_most(tallest).eq(height)):
                    tile(first, row, column, height, _VECTORS)
        with f.loop(whole, given.columns, lanes) as column, f.loop(0, given.rows) as row:
            tile(first, row, column, 1, 1, (given.columns - column).first_lanes(lanes))
    return f
