"""The GEMM driver: one function that multiplies matrices of any size and layout, for every routine that needs to.

For each `kc` steps of the inner axis, the right operand is converted and packed, a panel at a time. The microkernel
keeps a tile of the result in registers while a few rows of the left operand pass over the panel. Packing does not pay
for a few rows, so then the right operand is streamed in the order that it lies in: as dot products if its columns are
contiguous, and otherwise in shallow passes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Function, Module
from treadle.backends.cpu.llvm.pointers import LINE_BYTES, Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.dot_products import word_dtype
from treadle.backends.cpu.routines.microkernel import PanelArguments, Tiling, emit_microkernel
from treadle.backends.cpu.routines.packing import PackArguments, TabulateArguments, emit_pack, emit_tabulate
from treadle.backends.cpu.routines.streaming import StreamArguments, emit_streaming
from treadle.backends.cpu.routines.sweeping import SWEPT_ROWS, SweepArguments, emit_sweeping
from treadle.compiler.routines.microkernels import FEW_ROWS, MR, PANEL_BYTES, ROW_PADDING, CacheBlocks, Microkernel
from treadle.ir.dtypes import DType, int64


class Matrix(NamedTuple):
    start: Pointer
    row_stride: Value | int
    column_stride: Value | int

    def at(self, row: Value | int, column: Value | int = 0) -> Matrix:
        """The part from this row and column on."""
        return self._replace(start=self.start + self.row_stride * row + self.column_stride * column)

    @property
    def T(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.row_stride)


def fill(result: Matrix, rows: Value, columns: Value, lanes: int) -> None:
    """Zero a matrix whose rows are contiguous."""
    f = rows.function
    zeros = f.constant(0, result.start.dtype).spread(lanes)
    with f.loop(0, rows) as row:
        f.vectors(columns, lanes, lambda at, mask: (result.at(row).start + at).store(zeros, mask))


class Product(NamedTuple):
    """The driver's arguments: a block of a product, whose result has contiguous rows."""

    result: Any
    result_stride: Any
    left: Any
    left_row_stride: Any
    left_inner_stride: Any
    right: Any
    right_inner_stride: Any
    right_column_stride: Any
    rows: Any
    columns: Any
    inner: Any
    scratch: Any
    #: Unless this is 0, the product is added to the result.
    accumulates: Any = 0
    #: The block's place. Only the sizes of the whole decide the order of additions, so any blocks give the same bits.
    #: `result` and `right` point at column 0 of the whole, and 0 stands for the block's own size.
    first_row: Any = 0
    first_column: Any = 0
    all_rows: Any = 0
    all_columns: Any = 0
    #: If the right operand lies in panels, the stride from one to the next.
    panel_stride: Any = 0
    #: If the left operand is addressed through tables: the extent and the stride of each loop of its rows, and then of
    #: its inner axis, innermost first, after the two numbers of loops.
    left_loops: Any = 0
    #: If the right operand is quantised, its scales.
    scales: Any = 0


@dataclass(frozen=True)
class Driver:
    kernel: Microkernel
    #: The dtypes of the operands in memory.
    left: DType
    right: DType
    blocks: CacheBlocks
    #: Whether the microkernel can read operands that are not packed, which costs it a little.
    is_strided: bool = False
    #: The operand that is streamed as dot products, if the other turns out to be thin.
    streams: Literal["left", "right"] | None = None
    #: Whether it is sure to be streamed, so that no microkernel is needed.
    always_streams: bool = False
    #: Whether a few rows sweep a right operand whose rows are contiguous, converting it in registers.
    sweeps: bool = False
    by_tables: bool = False
    #: Whether the tables read more planes from memory, and use them fewer times, than the hardware can prefetch for.
    prefetches_left: bool = False
    #: Whether the right operand is the result of `pack`.
    is_packed: bool = False
    #: Whether a product that `accumulates` is taken from the result. It must then do so always, and never stream.
    subtracts: bool = False

    @property
    def lanes(self) -> int:
        return self.blocks.lanes(self.kernel.accumulator)

    @property
    def few_columns(self) -> int:
        """With no more columns than this, dot products beat a microkernel whose vectors are mostly empty."""
        return self.lanes // 2

    @property
    def least_streamed(self) -> int:
        """Shorter dot products spend their time in adding up lanes."""
        return 2 * self.lanes

    def caller(self, entry: Entry) -> Callable[..., None]:
        """Emit the driver, and give what emits a call: `(result, left, right, rows, columns, inner, accumulates)`."""
        driver = self.emit(entry.f.module)

        def call(
            result: Matrix,
            left: Matrix,
            right: Matrix,
            m: Value,
            n: Value,
            k: Value,
            adds: Value | int = 0,
            **place: Any,
        ) -> None:
            flag = entry.f.word(adds).cast(int64)
            entry.f.call(driver, *Product(*result[:2], *left, *right, m, n, k, entry.scratch, flag, **place))

        return call

    def emit(self, module: Module) -> Function:
        f, given = module.helper("gemm", Product)
        given = given._replace(
            result=given.result.pointer(self.kernel.accumulator),
            left=given.left.pointer(self.left),
            right=given.right.pointer(self.right),
            all_rows=given.all_rows.at_least(given.rows),
            all_columns=given.all_columns.at_least(given.columns),
        )
        if self.streams:
            self._stream_if_thin(f, given)
        if self.sweeps:
            self._sweep_if_thin(f, given)
        if not self.always_streams:
            self._multiply(f, given)
        return f

    def _stream_if_thin(self, f: Function, p: Product) -> None:
        result, right = p.result + p.first_column, p.right + p.first_column * p.right_column_stride
        rows = p.left, p.left_row_stride, p.left_inner_stride, p.rows
        columns = right, p.right_column_stride, p.right_inner_stride, p.columns
        if self.streams == "right":
            is_thin, kernel, dtypes = p.all_rows <= FEW_ROWS, self.kernel, (self.left, self.right)
            few, (many, stride, step, count), strides = rows, columns, (p.result_stride, 1)
        else:
            is_thin, kernel, dtypes = p.all_columns <= self.few_columns, self.kernel.swapped, (self.right, self.left)
            few, (many, stride, step, count), strides = columns, rows, (1, p.result_stride)
        stream = emit_streaming(f.module, kernel, *dtypes, self.blocks)
        with f.when(is_thin & step.eq(1) & (p.inner >= self.least_streamed)):
            f.call(
                stream, *StreamArguments(result, *strides, *few, many, stride, count, p.inner, p.accumulates, p.scratch)
            )
            f.ret()

    def _sweep_if_thin(self, f: Function, p: Product) -> None:
        sweep = emit_sweeping(f.module, self.kernel.accumulator, self.left, self.right, self.blocks)
        result, left = (p.result + p.first_column, p.result_stride), (p.left, p.left_row_stride, p.left_inner_stride)
        right = p.right + p.first_column, p.right_inner_stride
        with f.when((p.all_rows <= FEW_ROWS) & p.right_column_stride.eq(1)):
            f.call(sweep, *SweepArguments(*result, *left, *right, p.rows, p.columns, p.inner, p.accumulates))
            f.ret()

    def _kc(self, p: Product) -> Value:
        """The depth of a pass, which fixes the order of additions.

        Each pass goes over the whole result. That costs most when its rows all fall in the same cache sets.
        """
        shallow, deep = (size // self.kernel.operand.itemsize for size in (self.blocks.shallow_kc, self.blocks.deep_kc))
        is_aligned = (p.all_columns * self.kernel.accumulator.itemsize % self.blocks.deep_kc).eq(0)
        kc: Value = is_aligned.select(p.rows.literal(deep), shallow)
        if self.is_packed:
            return kc
        nr = self.blocks.nr(self.kernel.accumulator)
        sweeps = (p.all_rows <= FEW_ROWS) & p.right_column_stride.eq(1) & (abs(p.right_inner_stride) > nr)
        return sweeps.select(min(SWEPT_ROWS * self.kernel.depth, shallow), kc)

    def _multiply(self, f: Function, p: Product) -> None:
        kernel, blocks, kc, mc = self.kernel, self.blocks, self._kc(p), self.blocks.mc
        tiling = Tiling(
            kernel,
            self.lanes,
            blocks.nr_vectors,
            self.is_strided,
            mc if self.by_tables else None,
            self.prefetches_left,
            self.subtracts,
        )
        microkernels = [emit_microkernel(f.module, tiling, width + 1) for width in range(blocks.nr_vectors)]
        nr, end = blocks.nr(kernel.accumulator), p.first_column + p.columns
        with f.loop(0, p.rows, mc) as row, f.loop(0, p.inner, kc) as k:
            rows, depth = (p.rows - row).at_most(mc), (p.inner - k).at_most(kc)
            left = self._tabulated(f, p, row, rows, k, depth) if self.by_tables else self._left(f, p, row, rows, k, kc)
            with f.loop(p.first_column, end, nr) as column:
                count = (end - column).at_most(nr)
                vectors = (count + (self.lanes - 1)) // self.lanes
                arguments = PanelArguments(
                    result=p.result + (row * p.result_stride + column),
                    result_stride=p.result_stride,
                    rows=rows,
                    columns=count,
                    depth=(depth + (kernel.depth - 1)) // kernel.depth,
                    accumulates=k | p.accumulates,
                    **left,
                    **self._panel(f, p, rows, k, depth, column, count, vectors * self.lanes),
                )
                for needed, microkernel in enumerate(microkernels, 1):
                    with f.when(vectors.eq(needed)):
                        f.call(microkernel, *arguments)

    def _left(self, f: Function, p: Product, row: Value, rows: Value, k: Value, kc: Value) -> dict[str, Any]:
        """A block of the left operand. It is used where it lies, unless it is spread thin and needed many times."""
        kernel, strides = self.kernel, (p.left_row_stride, p.left_inner_stride)
        source, packed = p.left + (row * strides[0] + k * strides[1]), p.scratch + self.blocks.panel_bytes
        packed_stride = kc // kernel.depth + ROW_PADDING // kernel.accumulator.itemsize
        is_wide = p.columns > 4 * self.blocks.nr(kernel.accumulator)
        packs = strides[1].ne(1)
        if self.is_strided:
            packs &= is_wide | (strides[1] * self.left.itemsize % (4 * PANEL_BYTES)).eq(0)  # or else in too few sets
        packs |= (is_wide & (abs(strides[0]) > kc)) | (self.left is not word_dtype(kernel))
        with f.when(packs):
            pack = emit_pack(f.module, kernel, self.left, self.lanes, 1)
            f.call(pack, *PackArguments(packed, packed_stride, source, *strides, rows, (p.inner - k).at_most(kc)))
        return {
            "left": packs.select(packed, source.address()),
            "left_stride": packs.select(packed_stride, strides[0]),
            "left_step": packs.select(1, strides[1]),
        }

    def _tabulated(self, f: Function, p: Product, row: Value, rows: Value, k: Value, depth: Value) -> dict[str, Any]:
        tabulate, tables, loops = (
            emit_tabulate(f.module),
            p.scratch + self.blocks.panel_bytes,
            p.left_loops.pointer(int64),
        )
        with f.when(k.eq(0)):
            f.call(tabulate, *TabulateArguments(tables, loops + 2, loops[0], p.first_row + row, rows))
        f.call(
            tabulate, *TabulateArguments(tables + 8 * self.blocks.mc, loops + (loops[0] * 2 + 2), loops[1], k, depth)
        )
        return {"left": p.left, "left_stride": tables, "left_step": 0}

    def _panel(
        self, f: Function, p: Product, rows: Value, k: Value, depth: Value, column: Value, count: Value, width: Value
    ) -> dict[str, Any]:
        """The panel of `count` columns, which is `width` wide when packed, and where the next one will come from."""
        kernel, nr, itemsize = self.kernel, self.blocks.nr(self.kernel.accumulator), self.right.itemsize
        if self.is_packed:
            panel = p.right + (column // nr * p.panel_stride + k * width)
            following = paced(
                panel + p.panel_stride, self.blocks.nr_bytes, rows, (depth + (kernel.depth - 1)) // kernel.depth
            )
            return {"panel": panel, "panel_step": width, **following}
        strides, strip = (p.right_inner_stride, p.right_column_stride), PANEL_BYTES // itemsize
        strip_stride = p.panel_stride.eq(0).select(strides[1] * strip, p.panel_stride)

        def start(column: Value) -> Any:
            return p.right + (k * strides[0] + column // strip * strip_stride + column % strip * strides[1])

        by_rows = strides[1].eq(1)
        is_near = strides[0].eq(count) | ((p.all_rows <= FEW_ROWS) & self.is_strided)
        in_place = by_rows & is_near & count.eq(width) & (self.right is word_dtype(kernel))
        with f.when(~in_place):
            pack = emit_pack(f.module, kernel, self.right, self.lanes, 0)
            f.call(pack, *PackArguments(p.scratch, width, start(column), *strides, depth, count))
        # A tile takes one line of each row, or a whole column if those are contiguous and there are tiles enough.
        by_columns = ~by_rows & (rows >= MR * nr)
        across = by_rows.select(strides[0] * kernel.depth, strides[1]) * itemsize
        return {
            "panel": in_place.select(start(column).address(), p.scratch),
            "panel_step": in_place.select(strides[0], width),
            "following": start(column + nr),
            "following_stride": by_columns.select(itemsize * kernel.depth, across),
            "following_turn_stride": by_columns.select(across, LINE_BYTES),
            "following_turns": by_columns.select(nr, by_rows.select(nr, depth) * itemsize // LINE_BYTES),
        }


def paced(following: Pointer, step_bytes: int, rows: Value, steps: Value) -> dict[str, Any]:
    """Prefetch a contiguous panel in equal shares, one for each tile, so that memory works for as long as they do."""
    turns = (rows // MR).at_most(step_bytes // 4).at_least(-(-step_bytes // LINE_BYTES))
    stride = (turns + (step_bytes - 1)) // turns
    return {
        "following": following,
        "following_stride": stride,
        "following_turn_stride": stride * steps,
        "following_turns": turns,
    }
