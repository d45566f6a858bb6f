"""The GEMM driver: one function for each dtype, which serves every size and layout.

For each `kc` steps of the inner axis, the right operand is packed a panel at a time into contiguous memory.
The microkernel keeps a tile of the result in registers while a few rows of the left operand pass over the panel.
The epilogue, such as a bias and an activation, is the next stage of the kernel, and finds the block still in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.values import Pointer
from treadle.backends.cpu.routines.microkernel import PanelArguments, emit_microkernel
from treadle.backends.cpu.routines.packing import PackArguments, TabulateArguments, emit_pack, emit_tabulate
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.gemm import PANEL_BYTES, ROW_PADDING, CacheBlocks, Gemm
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import int64


class Sizes(NamedTuple):
    """The function's sizes. The extent and the three strides of each batch axis follow, innermost first.

    For a left operand of windows, the extent and the stride of each of its loops then follow likewise.
    Last, for each operand after the third, which of those three its value moves, and by what stride.
    """

    rows: Any
    columns: Any
    inner: Any
    kc: Any
    left_row_stride: Any
    left_inner_stride: Any
    right_inner_stride: Any
    right_column_stride: Any
    right_panel_stride: Any
    group_columns: Any  # the columns are cut into groups this wide, which count as one more batch axis
    batch_axes: Any
    row_loops: Any
    inner_loops: Any
    shifts: Any

    @classmethod
    def read(cls, words: Pointer) -> tuple[Sizes, Pointer, Pointer]:
        """In generated code: the sizes, and where the batch axes and the left operand's loops are."""
        sizes, batches = cls(*(words[position] for position in range(len(cls._fields)))), words + len(cls._fields)
        return sizes, batches, batches + sizes.batch_axes * 4


class _BlockArguments(NamedTuple):
    """Up to `mc` rows of one matrix, times a range of its columns."""

    result: Any
    left: Any
    right: Any
    rows: Any
    first_column: Any
    end_column: Any
    sizes: Any
    scratch: Any


@dataclass(frozen=True)
class GemmCode(RoutineCode, routine=Gemm):
    lanes: int
    blocks: CacheBlocks
    #: Whether the left operand is addressed through tables, with an offset for each row and for each column.
    by_tables: bool

    @classmethod
    def describe(
        cls, stage: Gemm, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[GemmCode, Sequence[Number]]:
        dtype, blocks = stage.target.dtype, CacheBlocks.of(machine)
        *batch, m, n, k = map(measure, stage.extents)
        result, left, right = (list(map(measure, access.at.strides)) for access in stage.accesses[:3])
        rows, inner = stage.left_loops or ((), ())
        in_panels = stage.panel_stride
        sizes = Sizes(
            rows=m,
            columns=n,
            inner=k,
            kc=blocks.kc(n, dtype),
            left_row_stride=0 if stage.left_loops else left[-3],
            left_inner_stride=0 if stage.left_loops else left[-1],
            right_inner_stride=right[-1],
            right_column_stride=right[-2],
            right_panel_stride=right[-2] * (PANEL_BYTES // dtype.itemsize) if in_panels is None else measure(in_panels),
            group_columns=n if blocking.detail is None else blocking.detail,
            batch_axes=len(batch),
            row_loops=len(rows),
            inner_loops=len(inner),
            shifts=len(stage.shifts),
        )
        batches = (word for axis in reversed(list(zip(batch, result, left, right))) for word in axis)
        loops = (measure(size) for pair in (*rows[::-1], *inner[::-1], *stage.shifts) for size in pair)
        return cls((dtype,) * 3, machine.lanes(dtype), blocks, bool(stage.left_loops)), [*sizes, *batches, *loops]

    def emit(self, entry: Entry) -> None:
        """Split a range of rows into runs that lie within one matrix and one group of columns."""
        f, mc = entry.f, self.blocks.mc
        tabulate = emit_tabulate(f.module) if self.by_tables else None
        multiply = self._emit_block(f.module, tabulate)
        size, batches, loops = Sizes.read(entry.sizes)
        groups = (size.columns + size.group_columns - 1) // size.group_columns
        with f.loop(entry.begin // size.rows, (entry.end + size.rows - 1) // size.rows) as run:
            first = (entry.begin - run * size.rows).at_least(0)
            count = (entry.end - run * size.rows).at_most(size.rows) - first
            column = run % groups * size.group_columns
            starts = first * size.columns, first * size.left_row_stride, f.constant(0)
            offsets, matrix = [Variable(start) for start in starts], Variable(run // groups)
            with f.loop(0, size.batch_axes) as axis:
                batch = batches + axis * 4
                position = matrix.get() % batch[0]
                matrix.set(matrix.get() // batch[0])
                for operand, offset in enumerate(offsets):
                    offset.set(offset.get() + position * batch[1 + operand])
            with f.loop(0, size.shifts) as number:
                shift = loops + (size.row_loops + size.inner_loops + number) * 2
                distance = entry.operands[number + 3].pointer(int64).load() * shift[1]
                for operand, offset in enumerate(offsets):
                    offset.set(offset.get() + shift[0].eq(operand).select(distance, 0))
            result, left, right = (pointer + offset.get() for pointer, offset in zip(self.pointers(entry), offsets))
            with f.loop(0, count, mc) as row:
                rows = (count - row).at_most(mc)
                if tabulate:
                    table = entry.scratch + self.blocks.panel_bytes
                    f.call(tabulate, *TabulateArguments(table, loops, size.row_loops, first + row, rows))
                block = _BlockArguments(
                    result=result + row * size.columns,
                    left=left + row * size.left_row_stride,
                    right=right,
                    rows=rows,
                    first_column=column,
                    end_column=(column + size.group_columns).at_most(size.columns),
                    sizes=entry.sizes,
                    scratch=entry.scratch,
                )
                f.call(multiply, *block)

    def _emit_block(self, module: Module, tabulate: Function | None) -> Function:
        dtype, lanes, (nr_vectors, *_, mc) = self.dtypes[0], self.lanes, self.blocks
        pack, nr = emit_pack(module, dtype, lanes), nr_vectors * lanes
        widths = range(1, nr_vectors + 1)
        microkernels = [
            emit_microkernel(module, dtype, lanes, n, n == nr_vectors, mc if tabulate else None) for n in widths
        ]
        f, block = module.helper("block", _BlockArguments)
        result, left, right, panel = (x.pointer(dtype) for x in (block.result, block.left, block.right, block.scratch))
        size, _, loops = Sizes.read(block.sizes.pointer(int64))
        packed, packed_stride = block.scratch + self.blocks.panel_bytes, size.kc + ROW_PADDING // dtype.itemsize
        left_strides = size.left_row_stride, size.left_inner_stride
        right_strides = size.right_inner_stride, size.right_column_stride
        # Contiguous rows are used where they lie, unless they are far apart and needed many times.
        is_wide = block.end_column - block.first_column > 4 * nr
        packs_left = size.left_inner_stride.ne(1) | (is_wide & (abs(size.left_row_stride) > size.kc))

        with f.loop(0, size.inner, size.kc) as k:
            depth, source = (size.inner - k).at_most(size.kc), left + k * size.left_inner_stride
            if tabulate:
                a, a_stride = left.address(), packed  # where the tables are
                f.call(
                    tabulate,
                    *TabulateArguments(packed + 8 * mc, loops + size.row_loops * 2, size.inner_loops, k, depth),
                )
            else:
                with f.when(packs_left):
                    f.call(pack, *PackArguments(packed, packed_stride, source, *left_strides, block.rows, depth))
                a = packs_left.select(packed, source.address())
                a_stride = packs_left.select(packed_stride, size.left_row_stride)
            with f.loop(block.first_column, block.end_column, nr) as column:
                count, strip = (block.end_column - column).at_most(nr), PANEL_BYTES // dtype.itemsize
                vectors = (count + lanes - 1) // lanes
                across = column // strip * size.right_panel_stride + column % strip * size.right_column_stride
                b, by_rows = right + (k * size.right_inner_stride + across), size.right_column_stride.eq(1)
                is_packed = by_rows & size.right_inner_stride.eq(count) & count.eq(vectors * lanes)
                with f.when(~is_packed):
                    f.call(pack, *PackArguments(panel, vectors * lanes, b, *right_strides, depth, count))
                arguments = PanelArguments(
                    result=result + column,
                    result_stride=size.columns,
                    left=a,
                    left_stride=a_stride,
                    panel=is_packed.select(b.address(), panel.address()),
                    rows=block.rows,
                    columns=count,
                    depth=depth,
                    accumulates=k,
                    following=b + is_packed.select(size.right_panel_stride, nr * size.right_column_stride),
                    following_stride=by_rows.select(*right_strides),
                    following_lines=by_rows.select(nr, depth) * dtype.itemsize // 64,
                )
                for needed, microkernel in enumerate(microkernels, 1):
                    with f.when(vectors.eq(needed)):
                        f.call(microkernel, *arguments)
        return f
