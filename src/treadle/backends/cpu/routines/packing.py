"""Preparing GEMM's operands: packing a strided matrix, and tabulating the offsets of an implicit im2col."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.values import Pointer, Value, transposed
from treadle.ir.dtypes import DType, int64

#: Rows that are far apart defeat the hardware's prefetcher.
_ROWS_AHEAD = 16


class PackArguments(NamedTuple):
    target: Any
    target_stride: Any
    source: Any
    row_stride: Any
    column_stride: Any
    rows: Any
    columns: Any


class TabulateArguments(NamedTuple):
    table: Any
    #: The extent and the stride of each loop, innermost first.
    loops: Any
    loop_count: Any
    first_step: Any
    steps: Any


def emit_pack(module: Module, dtype: DType, lanes: int) -> Function:
    """Copy a strided matrix into contiguous rows, padded with zeros to whole vectors."""
    f, (target, stride, source, row_stride, column_stride, rows, columns) = module.helper("pack", PackArguments)
    target, source = target.pointer(dtype), source.pointer(dtype)

    def by_rows(load: Callable[[Pointer, Value | None], Value]) -> None:
        whole = columns - (columns & (lanes - 1))
        with f.loop(0, rows) as row:
            line, packed = source + row * row_stride, target + row * stride
            with f.loop(0, whole, lanes) as column:
                (line + (column * column_stride + row_stride * _ROWS_AHEAD)).prefetch()
                (packed + column).store(load(line + column * column_stride, None))
            with f.when(whole < columns):
                (packed + whole).store(load(line + whole * column_stride, (columns - whole).first_lanes(lanes)))
        f.ret()

    def square(row: Value, column: Value, ragged: bool) -> None:
        lines = []
        for j in range(lanes):
            mask = (column + j < columns).select(rows - row, 0).first_lanes(lanes) if ragged else None
            lines.append((source + (row + (column + j) * column_stride)).load(lanes, mask))
        for i, line in enumerate(transposed(lines)):
            (target + ((row + i) * stride + column)).store(line)

    with f.when(column_stride.eq(1)):
        by_rows(lambda first, mask: first.load(lanes, mask))
    with f.when(row_stride.ne(1)):
        by_rows(lambda first, mask: (first + Value.lane_numbers(f, lanes) * column_stride).load(lanes, mask))
    with f.loop(0, columns, lanes) as column, f.loop(0, rows, lanes) as row:
        whole = (row + lanes <= rows) & (column + lanes <= columns)
        f.either(whole, lambda: square(row, column, False), lambda: square(row, column, True))
    return f


def emit_tabulate(module: Module) -> Function:
    """Write the offsets of some steps of nested loops."""
    f, (table, loops, loop_count, first, count) = module.helper("tabulate", TabulateArguments)
    table, loops = table.pointer(int64), loops.pointer(int64)
    length, stride = loops[0], loops[1]
    with f.loop(first // length, (first + count + length - 1) // length) as run:
        rest, offset = Variable(run), Variable(f.constant(0))
        with f.loop(2, loop_count * 2, 2) as outer:
            offset.set(offset.get() + rest.get() % loops[outer] * loops[outer + 1])
            rest.set(rest.get() // loops[outer])
        skipped = first - run * length
        with f.loop(skipped.at_least(0), (skipped + count).at_most(length)) as step:
            table[step - skipped] = offset.get() + step * stride
    return f
