"""The one function that sweeps any passes over a grid. `compiler/steps/time_tiling.py` has the plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.backends.cpu.code import Code, Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.routines.registry import read_sizes
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Number
from treadle.compiler.steps.steps import Call, Launch, Pass, Wavefront


class _Sizes(NamedTuple):
    """After these comes, for each pass: the `Pass`, its function, the numbers of its operands and sizes, and those."""

    is_wedge: Any
    tasks: Any
    extent: Any
    height: Any
    lag: Any
    passes: Any


@dataclass(frozen=True)
class WavefrontCode:
    def emit(self, entry: Entry) -> None:
        """A row is a part, or the wedge at its end. The first and last parts reach so far that they lose nothing."""
        f, (size, records) = entry.f, read_sizes(entry, _Sizes)
        length, is_wedge = size.extent // size.tasks, size.is_wedge.ne(0)
        with f.loop(entry.begin, entry.end) as task:
            high = (task + 1).eq(size.tasks).select(size.extent + size.lag, (task + 1) * length)
            low = is_wedge.select(high, task.eq(0).select(-size.lag, task * length))
            with f.loop(low, is_wedge.select(high + 2 * size.lag, high), size.height) as front:
                words, operands = Variable(f.constant(0)), Variable(f.constant(0))
                with f.loop(0, size.passes):
                    record = records + words.get()
                    first, step, count, scale, lag, function, taken, sizes = (record[n] for n in range(_HEADER))
                    inset = is_wedge.select(-lag, lag)
                    ends = (front - lag).at_least(low + inset), (front + size.height - lag).at_most(high - inset)
                    begin, end = (((x - first + step - 1).at_least(0) // step).at_most(count) * scale for x in ends)
                    with f.when(begin < end):
                        f.call(function, entry.operands + operands.get(), record + _HEADER, begin, end, entry.scratch)
                    words.set(words.get() + sizes + _HEADER)
                    operands.set(operands.get() + taken)


_HEADER = len(Pass._fields) + 3


def launches_of(step: Wavefront, link: Callable[[Code], int]) -> list[Launch]:
    """The launch of the parts, and then that of any wedges."""
    records: list[Number] = []
    for each, call in zip(step.passes, step.calls):
        records += [*each, link(call.code), len(call.operands), len(call.sizes), *call.sizes]
    operands, lag = tuple(x for call in step.calls for x in call.operands), max(each.lag for each in step.passes)

    def launch(is_wedge: int) -> Launch:
        sizes, rows = (
            _Sizes(is_wedge, step.tasks, step.extent, step.height, lag, len(step.passes)),
            step.tasks - is_wedge,
        )
        return Launch(
            Blocking(rows, 1, int(rows > 1)), (Call(WavefrontCode(), (*sizes, *records), operands, 1),), step.kernel
        )

    return list(map(launch, range(min(step.tasks, 2))))
