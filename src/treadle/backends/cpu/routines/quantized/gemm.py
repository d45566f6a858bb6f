"""The GEMM driver for a quantised right operand.

Integer microkernels read the weights where they lie, for any number of rows. So do those of floats for a few rows.
For more, the driver's packing decodes a panel at a time, and the ordinary microkernel takes it from there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.backends.cpu.llvm.builder import Function
from treadle.backends.cpu.llvm.pointers import LINE_BYTES
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.batches import batch_words
from treadle.backends.cpu.routines.driver import Driver, Product, paced
from treadle.backends.cpu.routines.gemm import GemmCode, Sizes
from treadle.backends.cpu.routines.quantized.microkernel import TileArguments, Weights, decoded, emit_tile, prefetching
from treadle.compiler.machine import Machine
from treadle.compiler.routines.microkernels import FEW_ROWS, CacheBlocks, Microkernel
from treadle.compiler.routines.quantized import Encoding, QuantizedGemm, TileShape
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import DType, float32
from treadle.ir.shapes.sizes import at_most
from treadle.primitives.quantized import PANEL_ROWS


@dataclass(frozen=True, kw_only=True)
class QuantizedDriver(Driver):
    encoding: Encoding
    scales: DType
    tile: TileShape
    #: With no more rows than this, weights are decoded in registers, once for each tile.
    few_rows: int

    def _stream_if_thin(self, f: Function, p: Product) -> None:
        with f.when((p.all_rows <= self.few_rows) | self.always_streams):
            self._in_place(f, p)
            f.ret()

    def _in_place(self, f: Function, p: Product) -> None:
        """The rows of a block are shared evenly among its tiles, since a short tile unpacks as much as a tall one.

        A tile's panels are far apart, because memory serves several long streams more quickly than one.
        """
        encoding, tile, end = self.encoding, self.tile, p.first_column + p.columns
        tiles = {
            n: emit_tile(f.module, encoding, self.scales, self.lanes, tile._replace(rows=n))
            for n in range(1, tile.rows + 1)
        }
        block = tile.rows * -(-self.blocks.mc // (4 * tile.rows))
        gap = (p.columns + (PANEL_ROWS * tile.panels - 1)) // (PANEL_ROWS * tile.panels) * PANEL_ROWS
        with f.loop(0, p.rows, block) as first, f.loop(p.first_column, p.first_column + gap, PANEL_ROWS) as column:
            rows, weights = (p.rows - first).at_most(block), self._weights(p, column)
            turns = (rows + (tile.rows - 1)) // tile.rows
            short, taller = rows // turns, rows % turns
            with f.loop(0, turns) as turn:
                row, height = first + turn * short + turn.at_most(taller), (turn < taller).select(short + 1, short)
                arguments = TileArguments(
                    result=p.result + (row * p.result_stride + column),
                    result_stride=p.result_stride,
                    left=p.left + row * p.left_row_stride,
                    left_stride=p.left_row_stride,
                    codes=weights.codes,
                    scales=weights.scales,
                    inner=p.inner,
                    columns=end - column,
                    gap=gap,
                    scratch=p.scratch,
                    **prefetching(tile, p.inner // encoding.codes_per_word, turn, turns),
                )
                for needed, function in tiles.items():
                    with f.when(height.eq(needed)):
                        f.call(function, *arguments)

    def _weights(self, p: Product, column: Value) -> Weights:
        panel = Weights.at(
            self.encoding, p.right, p.scales.pointer(self.scales), p.inner, column // PANEL_ROWS, self.lanes
        )
        return panel.moved(column % PANEL_ROWS)

    def _kc(self, p: Product) -> Value:
        return (super()._kc(p) + 7) & -8  # whole words

    def _panel(
        self, f: Function, p: Product, rows: Value, k: Value, depth: Value, column: Value, count: Value, width: Value
    ) -> dict[str, Any]:
        encoding, panel, step = self.encoding, p.scratch.pointer(float32), self.encoding.codes_per_word
        with f.loop(0, width, self.lanes) as offset:
            weights = self._weights(p, column + offset)
            with f.loop(k, k + depth, step) as at:
                unpacked = decoded(encoding, weights.words(at // step), weights.scale(at // encoding.group_size))
                for position, vector in enumerate(unpacked):
                    (panel + ((at - k + position) * width + offset)).store(vector)
        following = self._weights(p, column + self.blocks.nr(float32)).codes + k // step * PANEL_ROWS
        return {"panel": panel, "panel_step": width, **paced(following, LINE_BYTES // step, rows, depth)}


@dataclass(frozen=True)
class QuantizedGemmCode(GemmCode, routine=QuantizedGemm):
    @classmethod
    def describe(  # type: ignore[override]
        cls, stage: QuantizedGemm, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[GemmCode, Sequence[Number]]:
        (m, n, k), dtypes = stage.sizes, tuple(tensor.dtype for tensor, _ in stage.operands)
        tile, encoding = stage.tile(machine), stage.encoding
        few_rows = FEW_ROWS if encoding.dtype is float32 else tile.rows
        driver = QuantizedDriver(
            Microkernel(float32, float32),
            dtypes[1],
            dtypes[2],
            CacheBlocks.of(machine),
            streams="right" if encoding.is_integer or not at_most(few_rows + 1, m) else None,
            always_streams=encoding.is_integer or at_most(m, few_rows),
            encoding=encoding,
            scales=dtypes[3],
            tile=tile,
            few_rows=few_rows,
        )
        sizes = Sizes(
            rows=measure(m),
            columns=measure(n),
            inner=measure(k),
            left_row_stride=measure(stage.accesses[1].at.strides[-stage.core_axes]),
            left_inner_stride=1,
            right_inner_stride=0,
            right_column_stride=0,
            panel_stride=0,
            group_columns=measure(n) if blocking.detail is None else blocking.detail,
        )
        return cls(dtypes, driver), [*sizes, 0, 0, *batch_words(stage, measure)]
