"""How a kernel's rows are cut into tasks. No choice made here changes a result."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.compiler.schedule.grouping import PRODUCT_ROWS, SMALL_CYCLES, Kernel
from treadle.compiler.stages.stage import Gemm, Nest, Stage
from treadle.ir.shapes.sizes import Size, product

#: The bytes of its widest tensor in one block: alone, and where stages pass blocks through the L1 cache.
_LONE_BLOCK_BYTES = 64 << 10
_FUSED_BLOCK_BYTES = 8 << 10
#: A lone product is cut into blocks of about this many rows.
_LONE_PRODUCT_ROWS = 512


class Blocking(NamedTuple):
    rows: int
    block: int
    is_parallel: bool
    #: For a lone product, the width of the groups of columns, each of which has every row again.
    group_columns: int | None = None


def choose_blocking(kernel: Kernel, value: Callable[[Size], int], threads: int, panel: int) -> Blocking:
    """`value` resolves sizes, and `panel` is how many columns of a product are best kept together."""
    rows, cycles = value(kernel.rows), value(kernel.cycles)
    is_parallel = cycles > SMALL_CYCLES and not any(stage.is_ordered for stage in kernel.stages)
    threads = min(threads, _ceiling(cycles, SMALL_CYCLES // 2)) if is_parallel else 1
    products = [stage for stage in kernel.stages if isinstance(stage, Gemm)]
    if products and len(kernel.stages) == 1:
        m, n, k = map(value, products[0].extents[-3:])
        return _lone_product(rows, m, n, k, threads, panel)
    if products:
        block = max(_ceiling(PRODUCT_ROWS * rows, value(stage.rows)) for stage in products)
    else:
        points = max(value(product(stage.extents)) * stage.target.dtype.itemsize for stage in kernel.stages)
        budget = _FUSED_BLOCK_BYTES if len(kernel.stages) > 1 else _LONE_BLOCK_BYTES
        block = max(1, budget * rows // max(points, 1))
        block = max(block, *(_ceiling(_least_rows(stage) * rows, value(stage.rows)) for stage in kernel.stages))
    return Blocking(rows, _balanced(rows, block, threads), is_parallel and rows > 1)


def _least_rows(stage: Stage) -> int:
    """Where the rows are the lanes of vectors, a block must have enough to fill some."""
    if not isinstance(stage, Nest) or stage.along_reduction:
        return 1
    if stage.is_tiled:
        return 64
    return 256 if stage.row_axes == len(stage.extents) - stage.reduced else 1


def _lone_product(rows: int, m: int, n: int, k: int, threads: int, panel: int) -> Blocking:
    # Cutting the rows repeats the packing of the right operand, and cutting the columns that of the left.
    groups = 1
    if threads > 1 and rows < min(n, PRODUCT_ROWS * threads):
        groups = min(_ceiling(n, panel), 2 * threads)
    width = _ceiling(_ceiling(n, groups), panel) * panel
    rows *= _ceiling(n, width)
    block = _balanced(rows, max(_LONE_PRODUCT_ROWS, SMALL_CYCLES * 24 // (n * k)), threads)
    if 2 * block > m and rows >= threads * m:
        block = max(block // m, 1) * m if m <= _LONE_PRODUCT_ROWS or groups > 1 else block
    return Blocking(rows, block, threads > 1, width)


def _balanced(rows: int, block: int, threads: int) -> int:
    """A block no larger than about this, that gives each thread the same number of tasks."""
    tasks = _ceiling(_ceiling(rows, block), threads) * threads
    block = _ceiling(rows, max(tasks, 1))
    return _ceiling(block, 64) * 64 if block > 1024 else max(block, 1)


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
