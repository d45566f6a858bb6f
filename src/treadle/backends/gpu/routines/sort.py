"""Bitonic sorting of rows of 32-bit keys. Each key is joined to its position in one word, which settles ties.

Every comparison puts the smaller word first, so a row behaves as if it went on with words too large ever to move.
"""

from __future__ import annotations

from typing import Literal

from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.routines.registry import RoutineWork
from treadle.backends.gpu.source import Source
from treadle.backends.gpu.terms import Pointer
from treadle.backends.gpu.work import Work
from treadle.compiler.routines.sort import Sort
from treadle.compiler.schedule.costs import Value

#: A longer row takes a launch for each pass, unless there are enough rows to fill the device.
_LONG_ROW = 1 << 13


class RowSort(RoutineWork, routine=Sort):
    """An item is a row. A work-group takes its rows through every pass."""

    def __init__(self, stage: Sort, value: Value) -> None:
        self.items, self.length = stage.extents[0], value(stage.extents[1])
        self.share = max(1, 4 * GROUP // max(self.length, 1))

    @classmethod
    def launches(cls, stage: Sort, value: Value, driver: Driver) -> list[Work]:
        rows, length = map(value, stage.extents)
        if length <= _LONG_ROW or rows >= driver.groups:
            return [cls(stage, value)]
        runs = (1 << power for power in range((length - 1).bit_length()))
        passes = [_Pass(stage, value, (run, run >> step)) for run in runs for step in range(run.bit_length())]
        return [_Pass(stage, value, "join"), *passes, _Pass(stage, value, "part")]

    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        rows = _Rows(source, operands, self.length)
        source.reaches(2 * self.items * self.length)
        rows.join(f"{begin} * {rows.length}", f"{end} * {rows.length}")
        source.barrier()
        with (
            source.block(f"for (idx run = 1; run < {rows.length}; run *= 2)"),
            source.block("for (idx distance = run; distance > 0; distance /= 2)"),
        ):
            rows.compare(f"{begin} * {rows.length}", f"{end} * {rows.length}", "run", "distance")
            source.barrier()
        rows.part(f"{begin} * {rows.length}", f"{end} * {rows.length}")


class _Pass(Work):
    """One pass of the sort, as a launch of its own. An item is an element."""

    def __init__(self, stage: Sort, value: Value, step: Literal["join", "part"] | tuple[int, int]) -> None:
        self.length, self.step = value(stage.extents[1]), step
        self.items, self.share = value(stage.extents[0]) * self.length, 4 * GROUP

    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        rows = _Rows(source, operands, self.length)
        source.reaches(2 * self.items)
        if isinstance(self.step, tuple):
            rows.compare(begin, end, *map(source.variable, self.step))
        else:
            (rows.join if self.step == "join" else rows.part)(begin, end)


class _Rows:
    """Emits the phases of the sort. Each method covers a range of elements."""

    def __init__(self, source: Source, operands: list[Pointer], length: int) -> None:
        self.source, self.keys, self.length = source, operands[1].name, source.variable(length)
        self.words = source.ahead("GLOBAL u64*", f"(GLOBAL u64*){operands[0].name}")

    def join(self, begin: str, end: str) -> None:
        with self.source.shared_out(begin, end) as i:
            self.source.do(f"{self.words}[{i}] = (u64){self.keys}[{i}] << 32 | (u64)({i} % {self.length});")

    def part(self, begin: str, end: str) -> None:
        with self.source.shared_out(begin, end) as i:
            self.source.do(f"{self.words}[{i}] &= 0xffffffffUL;")

    def compare(self, begin: str, end: str, run: str, distance: str) -> None:
        """One compare-exchange pass. Sorted runs merge first against their mirror images, then at halving distances."""
        source, words = self.source, self.words
        with source.shared_out(begin, end) as i:
            own = source.let("idx", f"{i} % {self.length}")
            other = source.let("idx", f"{own} ^ ({distance} == {run} ? 2 * {run} - 1 : {distance})")
            with source.block(f"if ({own} < {other} && {other} < {self.length})"):
                j = source.let("idx", f"{i} - {own} + {other}")
                first, second = (source.let("u64", f"{words}[{at}]") for at in (i, j))
                with source.block(f"if ({second} < {first})"):
                    source.do(f"{words}[{i}] = {second}; {words}[{j}] = {first};")
