"""The code of ragged products: a call of the GEMM driver for each group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.routines.batches import batch_words, located
from treadle.backends.cpu.routines.driver import Driver, Matrix, fill
from treadle.backends.cpu.routines.registry import ROUTINES, RoutineCode, read_sizes
from treadle.compiler.machine import Machine
from treadle.compiler.routines.microkernels import CacheBlocks, Microkernel
from treadle.compiler.routines.ragged import RaggedGemm, RaggedOuterGemm
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number


class _Sizes(NamedTuple):
    """The function's sizes. The strides of the two operands along the four loops follow, and then the `batch_words`."""

    groups: Any
    rows: Any
    columns: Any
    inner: Any
    task_columns: Any


@dataclass(frozen=True)
class RaggedCode(RoutineCode, routine=RaggedGemm):
    driver: Driver
    is_outer: bool

    @classmethod
    def describe(
        cls, stage: RaggedGemm, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        dtype, (x, other) = stage.target.dtype, (at.strides for _, at in stage.accesses[1:3])
        streams = other[3] == 1
        driver = Driver(
            Microkernel(dtype, dtype),
            dtype,
            dtype,
            CacheBlocks.of(machine),
            is_strided=not streams,
            streams="right" if streams else None,
        )
        code = cls(tuple(tensor.dtype for tensor, _ in stage.operands), driver, isinstance(stage, RaggedOuterGemm))
        width = measure(stage.extents[2]) if blocking.detail is None else blocking.detail
        return code, [*map(measure, stage.extents), width, *map(measure, (*x, *other)), *batch_words(stage, measure)]

    def emit(self, entry: Entry) -> None:
        """The bounds are clamped, so that no values can take it out of its buffers."""
        f, multiply, lanes, (size, strides) = (
            entry.f,
            self.driver.caller(entry),
            self.driver.lanes,
            read_sizes(entry, _Sizes),
        )
        result, x, other, bounds = located(entry, strides + 8, self.dtypes, f.constant(0))
        tasks = (size.columns + size.task_columns - 1) // size.task_columns
        with f.loop(entry.begin, entry.end) as task:
            group, column = task // tasks, task % tasks * size.task_columns
            first, end = (bounds[group + n].at_least(0).at_most(size.rows) for n in (0, 1))
            rows, columns = (end - first).at_least(0), (size.columns - column).at_most(size.task_columns)
            left, place = (
                Matrix(x, strides[1], strides[3]).at(first),
                {"first_column": column, "all_columns": size.columns},
            )
            if self.is_outer:
                target = Matrix(result, size.columns, 1).at(group * size.inner)
                multiply(
                    target, left.T, Matrix(other, strides[5], strides[6]).at(first), size.inner, columns, rows, **place
                )
                fill(target.at(0, column), rows.eq(0).select(size.inner, 0), columns, lanes)
            else:
                target, right = (
                    Matrix(result, size.columns, 1),
                    Matrix(other + group * strides[4], strides[7], strides[6]),
                )
                with f.when(rows > 0):
                    multiply(target.at(first), left, right, rows, columns, size.inner, **place)
                fill(target.at(end, column), group.eq(size.groups - 1).select(size.rows - end, 0), columns, lanes)


ROUTINES[RaggedOuterGemm] = RaggedCode
