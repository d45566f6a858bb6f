"""The product of a few rows with many, as dot products. The many are read once, in order, and are never packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.dot_products import load_words, multiply_add, word_dtype
from treadle.backends.cpu.routines.packing import PackArguments, emit_pack
from treadle.compiler.routines.microkernels import ROW_PADDING, CacheBlocks, Microkernel
from treadle.ir.dtypes import DType

#: How many rows are streamed side by side.
_STREAMS = 4
#: How far ahead of a stream from memory its lines must be asked for.
BYTES_AHEAD = 1536


class StreamArguments(NamedTuple):
    """`result[i, j] = few[i] . many[j]`. Each of the many rows is contiguous."""

    result: Any
    result_few_stride: Any
    result_many_stride: Any
    few: Any
    few_stride: Any
    few_inner_stride: Any
    few_rows: Any
    many: Any
    many_stride: Any
    many_rows: Any
    inner: Any
    accumulates: Any
    scratch: Any


def emit_streaming(module: Module, kernel: Microkernel, few: DType, many: DType, blocks: CacheBlocks) -> Function:
    dtype, lanes = kernel.accumulator, blocks.lanes(kernel.accumulator)
    pack, step = emit_pack(module, kernel, few, lanes, 1), lanes * kernel.depth
    f, given = module.helper("streaming", StreamArguments)
    result, packed = given.result.pointer(dtype), given.scratch.pointer(word_dtype(kernel))
    kc, packed_stride = (
        blocks.streamed_kc // kernel.operand.itemsize,
        (blocks.streamed_kc + ROW_PADDING) // dtype.itemsize,
    )
    tallest = 3 * blocks.nr_vectors // 2  # which fills the registers
    # The next rows are prefetched at such a pace that memory is busy during every pass over these.
    passes = (given.few_rows + (tallest - 1)) // tallest
    pace = (passes + (step - 1)) // passes
    # Rows that adjoin are prefetched as one long stream, which memory serves more quickly than several short ones.
    adjoin = given.many_stride.eq(given.inner) & (given.inner <= kc)
    distance = adjoin.select(
        (given.many_stride * _STREAMS).at_least(BYTES_AHEAD // many.itemsize), given.many_stride * _STREAMS
    )
    spacing, pace = adjoin.select(pace, given.many_stride), adjoin.select(pace * _STREAMS, pace)

    def tile(k: Value, depth: Value, i: Value, j: Value, height: int) -> None:
        # A row past the end repeats the last one, and is not stored.
        numbers = ((j + row).at_most(given.many_rows - 1) for row in range(_STREAMS))
        streams = [given.many.pointer(many) + (number * given.many_stride + k) for number in numbers]
        ahead = Variable(i // tallest * (depth // step) * pace + distance)
        totals = [[Variable(f.constant(0, dtype).spread(lanes)) for _ in streams] for _ in range(height)]

        def accumulate(at: Value, valid: Value | None) -> None:
            ours = [(packed + ((i + row) * packed_stride + at)).load(lanes) for row in range(height)]
            for number, (stream, column) in enumerate(zip(streams, zip(*totals))):
                (streams[0] + (ahead.get() + spacing * number)).prefetch()
                b = load_words(kernel, stream + at * kernel.depth, lanes, valid)
                for a, total in zip(ours, column):
                    total.set(multiply_add(kernel, a, b, total.get()))

        whole = depth // step * lanes
        with f.loop(0, whole, lanes) as at:
            accumulate(at, None)
            ahead.set(ahead.get() + pace)
        with f.when((depth % step).ne(0)):
            accumulate(whole, depth % step)
        for row, row_totals in enumerate(totals):
            (sums + row * _STREAMS).store(_summed([total.get() for total in row_totals]))

    sums = f.array(dtype, tallest * _STREAMS)
    with f.loop(0, given.inner, kc) as k:
        depth, source = (given.inner - k).at_most(kc), given.few.pointer(few) + k * given.few_inner_stride
        strides = given.few_stride, given.few_inner_stride
        f.call(pack, *PackArguments(packed, packed_stride, source, *strides, given.few_rows, depth))
        with f.loop(0, given.many_rows, _STREAMS) as j, f.loop(0, given.few_rows, tallest) as i:
            height, width = (given.few_rows - i).at_most(tallest), (given.many_rows - j).at_most(_STREAMS)
            for needed in range(1, tallest + 1):
                with f.when(height.eq(needed)):
                    tile(k, depth, i, j, needed)
            adds = (given.accumulates | k).ne(0)

            def write(row: Value, column: Value | int, count: int) -> None:
                place = result + ((i + row) * given.result_few_stride + (j + column) * given.result_many_stride)
                total = Variable((sums + (row * _STREAMS + column)).load(count))
                with f.when(adds):
                    total.set(total.get() + place.load(count))
                place.store(total.get())

            with f.loop(0, height) as row:
                is_whole = given.result_many_stride.eq(1) & width.eq(_STREAMS)
                with f.when(is_whole):
                    write(row, 0, _STREAMS)
                with f.loop(0, is_whole.select(0, width)) as column:
                    write(row, column, 1)
    return f


def _summed(vectors: Sequence[Value]) -> Value:
    """A vector with the sum of each vector's lanes. Each round halves the lanes of all, and joins them in pairs."""
    count, width = len(vectors), vectors[0].lanes
    while len(vectors) > 1 or width > 1:
        first, half = vectors[0], max(width // 2, 1)
        pairs = list(zip(vectors[::2], vectors[1::2])) or [(first, first)]
        length = first.lanes * min(len(vectors), 2)
        low = [lane for lane in range(length) if lane % width < half]
        vectors = [
            x.shuffle(y, low) + x.shuffle(y, [lane + half for lane in low]) if width > 1 else x.shuffle(y, low)
            for x, y in pairs
        ]
        width = half
    assert vectors[0].lanes == count
    return vectors[0]
