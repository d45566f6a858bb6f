"""The code of GEMM and of packing. One function for each dtype and kind of operand serves every size and layout.

An epilogue, such as a bias and an activation, is the next stage of the kernel, and finds the block still in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.routines.batches import batch_words, located
from treadle.backends.cpu.routines.dot_products import word_dtype
from treadle.backends.cpu.routines.driver import Driver, Matrix
from treadle.backends.cpu.routines.packing import PackArguments, emit_pack
from treadle.backends.cpu.routines.registry import ROUTINES, RoutineCode, read_sizes
from treadle.compiler.machine import Machine
from treadle.compiler.routines.gemm import Gemm, MixedGemm, Packing
from treadle.compiler.routines.microkernels import FEW_ROWS, CacheBlocks, Microkernel
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import is_float
from treadle.ir.shapes.sizes import at_most, hint


class Sizes(NamedTuple):
    """The function's sizes. The `Product.left_loops` follow, and then the `batch_words`."""

    rows: Any
    columns: Any
    inner: Any
    left_row_stride: Any
    left_inner_stride: Any
    right_inner_stride: Any
    right_column_stride: Any
    panel_stride: Any
    group_columns: Any  # the columns are cut into groups this wide, which count as one more batch axis


@dataclass(frozen=True)
class GemmCode(RoutineCode, routine=Gemm):
    driver: Driver

    @classmethod
    def describe(
        cls, stage: Gemm, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[GemmCode, Sequence[Number]]:
        m, n, k = map(measure, stage.extents[-3:])
        left, right = (list(map(measure, at.strides)) for _, at in stage.accesses[1:3])
        rows, inner = stage.left_loops or ((), ())
        sizes = Sizes(
            rows=m,
            columns=n,
            inner=k,
            left_row_stride=0 if stage.left_loops else left[-3],
            left_inner_stride=left[-1],
            right_inner_stride=right[-1],
            right_column_stride=right[-2],
            panel_stride=measure(stage.panel_stride or 0),
            group_columns=n if blocking.detail is None else blocking.detail,
        )
        loops = (measure(size) for pair in (*rows[::-1], *inner[::-1]) for size in pair)
        code = cls(tuple(tensor.dtype for tensor, _ in stage.operands), _driver_for(stage, machine))
        return code, [*sizes, len(rows), len(inner), *loops, *batch_words(stage, measure)]

    def emit(self, entry: Entry) -> None:
        """Split a range of rows into runs that lie within one matrix and one group of columns."""
        f, multiply = entry.f, self.driver.caller(entry)
        size, loops = read_sizes(entry, Sizes)
        groups = (size.columns + size.group_columns - 1) // size.group_columns
        with f.loop(entry.begin // size.rows, (entry.end + size.rows - 1) // size.rows) as run:
            first, column = (entry.begin - run * size.rows).at_least(0), run % groups * size.group_columns
            words = loops + (loops[0] + loops[1] + 1) * 2
            result, left, right, *scales = located(entry, words, self.dtypes, run // groups)
            multiply(
                Matrix(result, size.columns, 1).at(first),
                Matrix(left, size.left_row_stride, size.left_inner_stride).at(first),
                Matrix(right, size.right_inner_stride, size.right_column_stride),
                (entry.end - run * size.rows).at_most(size.rows) - first,
                (size.columns - column).at_most(size.group_columns),
                size.inner,
                first_row=first,
                first_column=column,
                all_rows=size.rows,
                all_columns=size.columns,
                panel_stride=size.panel_stride,
                left_loops=loops,
                scales=scales[0] if scales else 0,
            )


ROUTINES[MixedGemm] = GemmCode


def _driver_for(stage: Gemm, machine: Machine) -> Driver:
    """The driver with only the paths that the stage may take, since each takes time to compile."""
    (m, n, k), (left, right) = stage.extents[-3:], stage.accesses[1:3]
    driver = Driver(
        stage.microkernel,
        left.tensor.dtype,
        right.tensor.dtype,
        CacheBlocks.of(machine),
        by_tables=bool(stage.left_loops),
        is_packed=stage.is_packed,
    )
    is_narrow = hint(n) <= 2 * driver.blocks.nr(stage.target.dtype)
    if stage.left_loops:
        is_planar = hint(stage.left_loops[0][-1][1]) < driver.lanes  # neighbouring rows share a line
        is_uncached = hint(left.tensor.nbytes) > 4 * machine.cached_bytes  # surely so, as prefetches take time here
        return replace(driver, prefetches_left=is_narrow and is_planar and is_uncached)
    if stage.panel_stride is not None:
        return driver
    is_long = at_most(driver.least_streamed, k)
    if hint(n) <= driver.few_columns and hint(n) < hint(m) and left.at.strides[-1] == 1:
        return replace(driver, streams="left", always_streams=is_long and at_most(n, driver.few_columns))
    if not at_most(FEW_ROWS + 1, m) and right.at.strides[-1] == 1:
        return replace(driver, streams="right", always_streams=is_long and at_most(m, FEW_ROWS))
    widens_floats = (
        driver.right is not driver.kernel.operand and is_float(driver.right) and is_float(stage.target.dtype)
    )
    if hint(m) <= FEW_ROWS and widens_floats:
        return replace(driver, sweeps=True)
    return replace(driver, is_strided=hint(m) <= FEW_ROWS or (is_narrow and left.at.strides[-1] != 1))


class _PackingSizes(NamedTuple):
    inner: Any
    columns: Any
    inner_stride: Any
    column_stride: Any


@dataclass(frozen=True)
class PackingCode(RoutineCode, routine=Packing):
    kernel: Microkernel
    blocks: CacheBlocks

    @classmethod
    def describe(
        cls, stage: Packing, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[PackingCode, Sequence[Number]]:
        code = cls(
            tuple(tensor.dtype for tensor, _ in stage.operands), stage.nodes[0].attrs[0], CacheBlocks.of(machine)
        )
        sizes = _PackingSizes(*stage.extents[-2:], *stage.accesses[1].at.strides[-2:])
        return code, [*map(measure, sizes), *batch_words(stage, measure)]

    def emit(self, entry: Entry) -> None:
        """Packing writes whole squares, so the last rows of a panel go by way of scratch memory."""
        f, kernel = entry.f, self.kernel
        nr, lanes, word = self.blocks.nr(kernel.accumulator), self.blocks.lanes(kernel.accumulator), word_dtype(kernel)
        pack, (size, words) = emit_pack(f.module, kernel, self.dtypes[1], lanes, 0), read_sizes(entry, _PackingSizes)
        panels, steps = (size.columns + (nr - 1)) // nr, (size.inner + (kernel.depth - 1)) // kernel.depth
        whole, strides = size.inner & -(lanes * kernel.depth), (size.inner_stride, size.column_stride)
        with f.loop(entry.begin, entry.end) as row:
            target, source = located(entry, words, self.dtypes, row // panels)
            column = row % panels * nr
            target, source = target.of(word) + column * steps, source + column * size.column_stride
            count = (size.columns - column).at_most(nr)
            width, rest = (count + (lanes - 1)) & -lanes, source + whole * size.inner_stride
            f.call(pack, *PackArguments(target, width, source, *strides, whole, count))
            f.call(pack, *PackArguments(entry.scratch, width, rest, *strides, size.inner - whole, count))
            done = whole // kernel.depth * width
            with f.loop(done, steps * width, lanes) as at:
                (target + at).store((entry.scratch.pointer(word) + (at - done)).load(lanes))
