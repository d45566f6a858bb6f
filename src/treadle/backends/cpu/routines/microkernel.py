"""GEMM's microkernel: rows of the left operand times one panel of the right, a tile in registers at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import LINE_BYTES, Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.dot_products import multiply_add, word_dtype
from treadle.compiler.routines.microkernels import MR, Microkernel
from treadle.ir.dtypes import int64

#: The steps in one turn of the inner loop, where a tile is so narrow that counting them would cost.
_UNROLLED_STEPS = 4
#: The tiles that are computed while a line of the left operand comes from memory.
_TILES_AHEAD = 3


class PanelArguments(NamedTuple):
    """Strides and the depth count words."""

    result: Any
    result_stride: Any
    left: Any
    #: The left operand's row stride. With tables it is their address: an offset for each row, and after `mc` of those,
    #: one for each step. Those offsets count elements.
    left_stride: Any
    #: From one step to the next, in the left operand and in the panel. Only a strided microkernel reads these.
    left_step: Any
    panel_step: Any
    panel: Any
    rows: Any
    columns: Any
    depth: Any
    #: Unless this is 0, the result holds the sums of earlier passes.
    accumulates: Any
    #: The source of the next panel, which the first `following_turns` tiles prefetch meanwhile. They go on by so many
    #: bytes from step to step, and from tile to tile.
    following: Any
    following_stride: Any
    following_turn_stride: Any
    following_turns: Any


class Tiling(NamedTuple):
    """What the microkernels for each width of panel have in common."""

    kernel: Microkernel
    lanes: int
    nr_vectors: int
    #: Whether steps may be any distance apart, so that operands need not be packed.
    is_strided: bool
    #: If the left operand is addressed through tables, the length of the first.
    mc: int | None
    #: With tables, whether to prefetch the left operand's later rows.
    prefetches_left: bool
    subtracts: bool


def emit_microkernel(module: Module, tiling: Tiling, vectors: int) -> Function:
    """Emit the microkernel for panels `vectors` wide."""
    kernel, lanes, nr_vectors, is_strided, mc, prefetches_left, subtracts = tiling
    f, given = module.helper(f"microkernel{vectors}", PanelArguments)
    dtype, word = kernel.accumulator, word_dtype(kernel)
    result, left, panel = given.result.pointer(dtype), given.left.pointer(word), given.panel.pointer(word)
    zero, tiles, tables = f.constant(0, dtype).spread(lanes), Variable(f.constant(0)), given.left_stride.pointer(int64)
    left_step, panel_step = (given.left_step, given.panel_step) if is_strided else (1, vectors * lanes)

    def row_start(row: Value) -> Pointer:
        return left.of(kernel.operand) + tables[row] if mc else left + row * given.left_stride

    def tile(row: Value, height: int) -> None:
        outputs = [result + (row + i) * given.result_stride for i in range(height)]
        inputs = [row_start(row + i) for i in range(height)]
        totals = [[Variable(zero) for _ in range(vectors)] for _ in range(height)]
        for output in outputs:
            output.prefetch(vectors * lanes, for_writing=True)
            (output + (vectors * lanes - 1)).prefetch(for_writing=True)
        turn = tiles.get()
        tiles.set(turn + 1)
        prefetches = turn < given.following_turns
        wanted = given.following + turn.at_most(given.following_turns - 1) * given.following_turn_stride
        wanted_stride = prefetches.select(given.following_stride, 0)

        def step(k: Value) -> None:
            line_of_panel = panel + k * panel_step
            b = [(line_of_panel + j * lanes).load(lanes) for j in range(vectors)]
            column = tables[k * kernel.depth + mc] if mc else k * left_step
            for a_row, row_totals in zip(inputs, totals):
                a = (a_row + column).of(word).load().spread(lanes)
                for b_part, total in zip(b, row_totals):
                    total.set(multiply_add(kernel, a, b_part, total.get()))

        unrolled = f.constant(0)
        # NEON keeps each element of the left operand in a register too, and would spill the sums of a larger tile.
        if height >= MR and vectors < (3 if module.target.family == "aarch64" else 4):
            later = row_start((row + _TILES_AHEAD * height).at_most(given.rows - 1)) if prefetches_left else None
            unrolled = (abs(wanted_stride) * _UNROLLED_STEPS > LINE_BYTES).select(0, given.depth & -_UNROLLED_STEPS)
            with f.loop(0, unrolled, _UNROLLED_STEPS) as k:
                (wanted + k * wanted_stride).pointer(word).prefetch()
                for j in range(_UNROLLED_STEPS):
                    step(k + j)
                    if mc:
                        f.scheduling_barrier()  # or LLVM loads the later steps' operands first, and spills them
                    if mc and later and j % 2:
                        (later + tables[(k + j) * kernel.depth + mc]).prefetch()
        with f.loop(unrolled, given.depth) as k:
            (wanted + k * wanted_stride).pointer(word).prefetch()
            step(k)

        def write(last_mask: Value | None) -> None:
            places = [
                (output + j * lanes, total, last_mask if j == vectors - 1 else None)
                for output, row_totals in zip(outputs, totals)
                for j, total in enumerate(row_totals)
            ]
            with f.when(given.accumulates.ne(0)):
                for place, total, mask in places:
                    total.set(place.load(lanes, mask).apply("sub" if subtracts else "add", total.get()))
            for place, total, mask in places:
                place.store(total.get(), mask)

        ragged = (given.columns - (vectors - 1) * lanes).first_lanes(lanes)
        f.either(given.columns.eq(vectors * lanes), lambda: write(None), lambda: write(ragged))

    height = MR if vectors == nr_vectors else 8
    done = given.rows - given.rows % height
    with f.loop(0, done, height) as row:
        tile(row, height)
    for smaller in (4, 2, 1):
        needed = (given.rows - done) & smaller
        with f.when(needed.ne(0)):
            tile(done, smaller)
        done = done + needed
    return f
