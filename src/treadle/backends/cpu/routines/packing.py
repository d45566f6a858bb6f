"""Preparing GEMM's operands: converting and packing a matrix, and tabulating the offsets of an implicit im2col."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.shuffles import transposed, zipped
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.dot_products import load_elements, word_dtype
from treadle.compiler.routines.microkernels import Microkernel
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


def emit_pack(module: Module, kernel: Microkernel, dtype: DType, lanes: int, inner_axis: int) -> Function:
    """Copy a strided matrix of `dtype` into contiguous rows of words, padded with zeros to whole vectors.

    The elements of a word are neighbours along `inner_axis`. The target's stride counts words, and all else elements.
    """
    name = f"pack_{dtype}_{inner_axis * (kernel.depth > 1)}"
    if emitted := next((function for function in module.functions if function.name == name), None):
        return emitted
    f, given = module.helper(name, PackArguments)
    target, source = given.target.pointer(word_dtype(kernel)), given.source.pointer(dtype)
    sizes, strides = (given.rows, given.columns), (given.row_stride, given.column_stride)
    depths = [kernel.depth if axis == inner_axis else 1 for axis in (0, 1)]
    rows, columns = ((size + (depth - 1)) // depth for size, depth in zip(sizes, depths))

    def start(at: Sequence[Value]) -> Pointer:
        return source + (at[0] * depths[0] * strides[0] + at[1] * depths[1] * strides[1])

    def line(at: Sequence[Value], axis: int, *, is_ragged: bool, gathers: bool = False) -> Value:
        """A vector of words along an axis."""
        count, across, parts = lanes * depths[axis], 1 - axis, []
        for step in range(depths[across]):
            first, mask = start(at) + strides[across] * step, None
            if is_ragged:
                is_inside = at[across] * depths[across] + step < sizes[across]
                mask = is_inside.select(sizes[axis] - at[axis] * depths[axis], 0).first_lanes(count)
                # A load from an unmapped page takes hundreds of cycles, even if its mask is empty.
                first = is_inside.select(first.address(), source.address()).pointer(dtype)
            first = first + Value.lane_numbers(f, count) * strides[axis] if gathers else first
            parts.append(load_elements(kernel, first, count, mask))
        return zipped(parts).regrouped(target.dtype)

    def by_rows(gathers: bool) -> None:
        with f.loop(0, rows) as row:
            packed, whole = target + row * given.target_stride, given.columns // depths[1] & -lanes
            whole = ((row + 1) * depths[0] <= given.rows).select(whole, 0)
            with f.loop(0, whole, lanes) as column:
                start((row + _ROWS_AHEAD, column)).prefetch()
                (packed + column).store(line((row, column), 1, is_ragged=False, gathers=gathers))
            with f.loop(whole, columns, lanes) as column:
                (packed + column).store(line((row, column), 1, is_ragged=True, gathers=gathers))
        f.ret()

    def square(row: Value, column: Value, is_ragged: bool) -> None:
        lines = [line((row, column + j), 0, is_ragged=is_ragged) for j in range(lanes)]
        for i, vector in enumerate(transposed(lines)):
            (target + ((row + i) * given.target_stride + column)).store(vector)

    with f.when(given.column_stride.eq(1)):
        by_rows(gathers=False)
    with f.when(given.row_stride.ne(1)):
        by_rows(gathers=True)
    with f.loop(0, columns, lanes) as column, f.loop(0, rows, lanes) as row:
        is_whole = ((row + lanes) * depths[0] <= given.rows) & ((column + lanes) * depths[1] <= given.columns)
        f.either(is_whole, lambda: square(row, column, False), lambda: square(row, column, True))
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
