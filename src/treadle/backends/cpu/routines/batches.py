"""Finding the operands of a `StridedRoutine` for one index of its batch axes."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.compiler.routines.strided import StridedRoutine
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import DType, int64


def batch_words(stage: StridedRoutine, measure: Measure) -> list[Number]:
    """The numbers of batch axes and of shifts. Then each axis's extent and strides, innermost first, and the shifts."""
    axes = list(zip(stage.extents[: -stage.core_axes], *(at.strides for _, at in stage.operands)))
    return [len(axes), len(stage.shifts), *(measure(size) for sizes in (*axes[::-1], *stage.shifts) for size in sizes)]


def located(entry: Entry, words: Pointer, dtypes: Sequence[DType], index: Value) -> list[Pointer]:
    """Where each operand begins for this index. `words` points at the `batch_words`."""
    f, count = entry.f, len(dtypes)
    offsets, rest = [Variable(f.constant(0)) for _ in dtypes], Variable(index)
    with f.loop(0, words[0]) as number:
        axis = words + (number * (count + 1) + 2)
        position = rest.get() % axis[0]
        rest.set(rest.get() // axis[0])
        for operand, offset in enumerate(offsets):
            offset.set(offset.get() + position * axis[1 + operand])
    with f.loop(0, words[1]) as number:
        shift = words + (words[0] * (count + 1) + number * 2 + 2)
        distance = entry.operands[number + count].pointer(int64).load() * shift[1]
        for operand, offset in enumerate(offsets):
            offset.set(offset.get() + shift[0].eq(operand).select(distance, 0))
    return [entry.operands[n].pointer(dtype) + offset.get() for n, (dtype, offset) in enumerate(zip(dtypes, offsets))]
