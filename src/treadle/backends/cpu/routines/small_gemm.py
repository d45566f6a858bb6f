"""Products of small matrices of fixed sizes, unrolled, with a row of the result in each vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.shuffles import from_lanes
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.routines.small_matrices import Layout, SmallProducts
from treadle.compiler.stages.counts import Measure, Number


@dataclass(frozen=True)
class SmallGemmCode(RoutineCode, routine=SmallProducts):
    layouts: tuple[Layout, ...]

    @classmethod
    def describe(
        cls, stage: SmallProducts, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[SmallGemmCode, Sequence[Number]]:
        """The sizes are the strides from one matrix to the next."""
        code = cls(tuple(tensor.dtype for tensor, _ in stage.accesses), stage.layouts)
        return code, [measure(at.strides[0]) for _, at in stage.accesses]

    def emit(self, entry: Entry) -> None:
        """A vector has exactly as many lanes as a row, and LLVM moves it in pieces."""
        (_, (m, k, down, across), (_, n, next_row, next_column)), pointers = self.layouts, self.pointers(entry)
        strides = [entry.sizes[position] for position in range(3)]
        with entry.f.loop(entry.begin, entry.end) as number:
            c, a, b = (start + number * stride for start, stride in zip(pointers, strides))
            starts = [b + step * next_row for step in range(k)]
            rows = [
                x.load(n) if next_column == 1 else from_lanes([x[j * next_column] for j in range(n)]) for x in starts
            ]
            for i in range(m):
                total = a[i * down] * rows[0]
                for step in range(1, k):
                    total = a[i * down + step * across].apply("fmuladd", rows[step], total)
                (c + i * n).store(total)
