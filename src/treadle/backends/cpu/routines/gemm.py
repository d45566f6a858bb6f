"""Matrix products: one function for each dtype, which serves every size and layout.

For each slab of the inner axis, the right operand is copied a panel at a time into contiguous memory.
A tile of the result then stays in registers while a few rows of the left operand pass over the panel.
What follows the product in its kernel, such as a bias and an activation, finds the block still in cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.llvm.values import Pointer, Value, transposed
from treadle.compiler.stages.stage import PANEL_BYTES, Gemm
from treadle.ir.dtypes import DType, int64
from treadle.ir.shapes.sizes import Size

#: The bytes in a row of a slab. A thin one keeps its panel in the L1 cache.
_THIN_SLAB, _THICK_SLAB = 512, 2048
#: The most rows of the left operand in one pass over the right.
_BAND = 516
#: Rows that are far apart defeat the hardware's prefetcher.
_ROWS_AHEAD = 16
#: The steps in one turn of the inner loop, where a tile is so narrow that counting them would cost.
_UNROLLED_STEPS = 4
#: Added to a packed row, so that rows spread over the cache's sets.
_ROW_PADDING = 64
_PACKED_BYTES = 64 * _THICK_SLAB + 4096
SCRATCH_BYTES = _PACKED_BYTES + (_BAND + 16) * (_THICK_SLAB + _ROW_PADDING)


def slab_for(columns: int, dtype: DType) -> int:
    """The depth of a slab, which fixes the order of additions.

    Each slab is a pass over the result. That costs most when its rows all fall in the same cache sets.
    """
    return (_THICK_SLAB if columns * dtype.itemsize % 2048 == 0 else _THIN_SLAB) // dtype.itemsize


class Sizes(NamedTuple):
    """The function's sizes. The extent and the three strides of each batch axis follow, innermost first.

    For a left operand of windows, the extent and the stride of each of its loops then follow likewise.
    Last, for each operand after the third, which of those three its value moves, and by what stride.
    """

    rows: Size
    columns: Size
    inner: Size
    slab: Size
    left_row_stride: Size
    left_inner_stride: Size
    right_inner_stride: Size
    right_column_stride: Size
    right_panel_stride: Size
    group_columns: Size  # the columns are cut into groups this wide, which count as one more batch axis
    batch_axes: Size
    row_loops: Size
    inner_loops: Size
    shifts: Size


def sizes_of(stage: Gemm, group_columns: int | None, value: Callable[[Size], int]) -> list[Size]:
    *batch, m, n, k = stage.extents
    result, left, right = (access.at.strides for access in stage.accesses[:3])
    rows, inner = stage.left_loops or ((), ())
    strides = (*((0, 0) if stage.left_loops else (left[-3], left[-1])), right[-1], right[-2])
    panel_stride = right[-2] * _panel_columns(stage.target.dtype) if stage.panel_stride is None else stage.panel_stride
    counts = len(batch), len(rows), len(inner), len(stage.shifts)
    sizes = Sizes(m, n, k, slab_for(value(n), stage.target.dtype), *strides, panel_stride, group_columns or n, *counts)
    tables = [*reversed(list(zip(batch, result, left, right))), *rows[::-1], *inner[::-1], *stage.shifts]
    return [*sizes, *(word for entry in tables for word in entry)]


def _panel_columns(dtype: DType) -> int:
    return PANEL_BYTES // dtype.itemsize


def panel_vectors(target: Target) -> int:
    """With six rows, a tile this wide leaves just enough registers for its operands."""
    return 4 if target.vector_registers >= 32 else 2


class GemmCode(NamedTuple):
    dtype: DType
    target: Target
    #: Whether the left operand is addressed through tables, with an offset for each row and for each column.
    by_tables: bool

    def module(self) -> Module:
        return _GemmEmitter(*self).module


class _GemmEmitter:
    def __init__(self, dtype: DType, target: Target, by_tables: bool) -> None:
        self.module = Module()
        self.dtype, self.by_tables = dtype, by_tables
        self.lanes = target.lanes(dtype)
        self.vectors = panel_vectors(target)
        self.pack = self.emit_pack()
        self.tabulate = self.emit_tabulate() if by_tables else None
        self.panels = [self.emit_panel(vectors) for vectors in range(1, self.vectors + 1)]
        self.multiply = self.emit_multiply()
        self.emit_stage()

    def emit_stage(self) -> None:
        """Split a range of rows into runs that lie within one matrix and one group of columns."""
        f = self.module.function("stage", 5)
        operands, sizes = (parameter.pointer(int64) for parameter in f.parameters[:2])
        begin, end, scratch = f.parameters[2:]
        size = _fields(sizes)
        groups = (size["columns"] + size["group_columns"] - 1) // size["group_columns"]
        with f.loop(begin // size["rows"], (end + size["rows"] - 1) // size["rows"]) as run:
            first = (begin - run * size["rows"]).at_least(0)
            last = (end - run * size["rows"]).at_most(size["rows"])
            column = run % groups * size["group_columns"]
            starts = first * size["columns"], first * size["left_row_stride"], f.constant(0)
            offsets, matrix = [Variable(start) for start in starts], Variable(run // groups)
            with f.loop(0, size["batch_axes"]) as axis:
                batch = sizes + (axis * 4 + len(Sizes._fields))
                position = matrix.get() % batch[0]
                matrix.set(matrix.get() // batch[0])
                for operand, offset in enumerate(offsets):
                    offset.set(offset.get() + position * batch[1 + operand])
            with f.loop(0, size["shifts"]) as number:
                shift = _loops(sizes) + (size["row_loops"] + size["inner_loops"] + number) * 2
                distance = operands[number + 3].pointer(int64).load() * shift[1]
                for operand, offset in enumerate(offsets):
                    offset.set(offset.get() + shift[0].eq(operand).select(distance, 0))
            result, left, right = (operands[i].pointer(self.dtype) + o.get() for i, o in enumerate(offsets))
            columns = column, (column + size["group_columns"]).at_most(size["columns"])
            with f.loop(0, last - first, _BAND) as row:
                band = (result + row * size["columns"], left + row * size["left_row_stride"])
                rows = (last - first - row).at_most(_BAND)
                if self.tabulate:
                    f.call(self.tabulate, scratch + _PACKED_BYTES, _loops(sizes), size["row_loops"], first + row, rows)
                f.call(self.multiply, *band, right, rows, *columns, sizes, scratch)

    def emit_tabulate(self) -> Function:
        """Write the offsets of `count` steps of some nested loops, from the step `first` on."""
        f = self.module.function("tabulate", 5, exported=False)
        table, loops = (parameter.pointer(int64) for parameter in f.parameters[:2])
        depth, first, count = f.parameters[2:]
        length, stride = loops[0], loops[1]
        with f.loop(first // length, (first + count + length - 1) // length) as run:
            rest, offset = Variable(run), Variable(f.constant(0))
            with f.loop(2, depth * 2, 2) as outer:
                offset.set(offset.get() + rest.get() % loops[outer] * loops[outer + 1])
                rest.set(rest.get() // loops[outer])
            skipped = first - run * length
            with f.loop(skipped.at_least(0), (skipped + count).at_most(length)) as step:
                table[step - skipped] = offset.get() + step * stride
        return f

    def emit_multiply(self) -> Function:
        f = self.module.function("multiply", 8, exported=False)
        result, left, right = (parameter.pointer(self.dtype) for parameter in f.parameters[:3])
        rows, first, end, sizes, scratch = f.parameters[3:]
        size = _fields(sizes.pointer(int64))
        panel, packed = scratch.pointer(self.dtype), (scratch + _PACKED_BYTES).pointer(self.dtype)
        slab, packed_stride = size["slab"], size["slab"] + _ROW_PADDING // self.dtype.itemsize
        width = self.vectors * self.lanes
        left_strides = size["left_row_stride"], size["left_inner_stride"]
        right_strides = size["right_inner_stride"], size["right_column_stride"]
        # Contiguous rows are used where they lie, unless they are far apart and needed many times.
        packs_left = left_strides[1].ne(1) | ((end - first > 4 * width) & (abs(left_strides[0]) > slab))

        with f.loop(0, size["inner"], slab) as k:
            depth = (size["inner"] - k).at_most(slab)
            source = left + k * left_strides[1]
            if self.tabulate:
                a, a_stride = left.address(), packed.address()  # where the tables are
                inner_loops = _loops(sizes.pointer(int64)) + size["row_loops"] * 2
                f.call(self.tabulate, a_stride + 8 * _BAND, inner_loops, size["inner_loops"], k, depth)
            else:
                with f.when(packs_left):
                    f.call(self.pack, packed, packed_stride, source, *left_strides, rows, depth)
                a = packs_left.select(packed.address(), source.address())
                a_stride = packs_left.select(packed_stride, left_strides[0])
            with f.loop(first, end, width) as column:
                count, strip = (end - column).at_most(width), _panel_columns(self.dtype)
                vectors = (count + self.lanes - 1) // self.lanes
                across = column // strip * size["right_panel_stride"] + column % strip * right_strides[1]
                b = right + (k * right_strides[0] + across)
                is_packed = right_strides[1].eq(1) & right_strides[0].eq(count) & count.eq(vectors * self.lanes)
                with f.when(~is_packed):
                    f.call(self.pack, panel, vectors * self.lanes, b, *right_strides, depth, count)
                by_rows = right_strides[1].eq(1)
                lines = by_rows.select(width, depth) * self.dtype.itemsize // 64
                following = b + is_packed.select(size["right_panel_stride"], width * right_strides[1])
                ahead = following, by_rows.select(*right_strides), lines
                operands = a, a_stride, is_packed.select(b.address(), panel.address())
                for needed, function in enumerate(self.panels, 1):
                    with f.when(vectors.eq(needed)):
                        f.call(function, result + column, size["columns"], *operands, rows, count, depth, k, *ahead)
        return f

    def emit_panel(self, vectors: int) -> Function:
        """Multiply rows by a packed panel. Unless this is the first slab, add to the result.

        Meanwhile the source of the following panel is fetched: each of the first tiles asks for one of its `lines`.
        """
        f = self.module.function(f"panel{vectors}", 12, exported=False)
        result, result_stride, left, left_stride, panel, rows, columns, depth, slab_start = f.parameters[:9]
        following, following_stride, lines = f.parameters[9:]
        lanes, zero = self.lanes, f.constant(0, self.dtype).spread(self.lanes)

        tiles = Variable(f.constant(0))

        def tile(row: Value, height: int) -> None:
            outputs = [result.pointer(self.dtype) + (row + i) * result_stride for i in range(height)]
            tables = left_stride.pointer(int64)
            starts = [tables[row + i] if self.by_tables else (row + i) * left_stride for i in range(height)]
            inputs = [left.pointer(self.dtype) + start for start in starts]
            totals = [[Variable(zero) for _ in range(vectors)] for _ in range(height)]
            for output in outputs:
                for line in (*range(0, vectors * lanes, 64 // self.dtype.itemsize), vectors * lanes - 1):
                    (output + line).prefetch(for_writing=True)
            turn = tiles.get()
            tiles.set(turn + 1)
            wanted = (following + turn.at_most(lines) * 64).pointer(self.dtype)
            wanted_stride = (turn < lines).select(following_stride, 0)

            def step(k: Value) -> None:
                line_of_panel = panel.pointer(self.dtype) + k * (vectors * lanes)
                b = [(line_of_panel + j * lanes).load(lanes) for j in range(vectors)]
                column = tables[k + _BAND] if self.by_tables else k
                for a_row, row_totals in zip(inputs, totals):
                    a = a_row[column].spread(lanes)
                    for b_part, total in zip(b, row_totals):
                        total.set(a.apply("fmuladd", b_part, total.get()))

            unrolled = f.constant(0)
            if height == 6 and vectors < 4:
                unrolled = (turn < lines).select(0, depth & -_UNROLLED_STEPS)
                with f.loop(0, unrolled, _UNROLLED_STEPS) as k:
                    for j in range(_UNROLLED_STEPS):
                        step(k + j)
            with f.loop(unrolled, depth) as k:
                (wanted + k * wanted_stride).prefetch()
                step(k)

            def write(last_mask: Value | None) -> None:
                places = [
                    (output + j * lanes, total, last_mask if j == vectors - 1 else None)
                    for output, row_totals in zip(outputs, totals)
                    for j, total in enumerate(row_totals)
                ]
                with f.when(slab_start.ne(0)):
                    for place, total, mask in places:
                        total.set(total.get() + place.load(lanes, mask))
                for place, total, mask in places:
                    place.store(total.get(), mask)

            ragged = (columns - (vectors - 1) * lanes).first_lanes(lanes)
            f.either(columns.eq(vectors * lanes), lambda: write(None), lambda: write(ragged))

        height = 6 if vectors == self.vectors else 8
        done = rows - rows % height
        with f.loop(0, done, height) as row:
            tile(row, height)
        for smaller in (4, 2, 1):
            needed = (rows - done) & smaller
            with f.when(needed.ne(0)):
                tile(done, smaller)
            done = done + needed
        return f

    def emit_pack(self) -> Function:
        """Copy a strided matrix into contiguous rows, padded with zeros to whole vectors."""
        f = self.module.function("pack", 7, exported=False)
        target, source = (f.parameters[position].pointer(self.dtype) for position in (0, 2))
        stride, (row_stride, column_stride, rows, columns) = f.parameters[1], f.parameters[3:]
        lanes = self.lanes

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


def _fields(sizes: Pointer) -> dict[str, Value]:
    return {name: sizes[position] for position, name in enumerate(Sizes._fields)}


def _loops(sizes: Pointer) -> Pointer:
    return sizes + (sizes[Sizes._fields.index("batch_axes")] * 4 + len(Sizes._fields))
