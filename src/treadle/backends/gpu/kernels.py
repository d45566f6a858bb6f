"""Whole kernels: stages that share out their rows, and loops that stay on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.nests import nest_work
from treadle.backends.gpu.routines import ROUTINES
from treadle.backends.gpu.source import Source
from treadle.backends.gpu.terms import Pointer
from treadle.backends.gpu.work import Work
from treadle.compiler.stages.counts import typical
from treadle.compiler.stages.nest import Nest
from treadle.compiler.steps.steps import FAULTS, PRIVATE, SCRATCH, Call, Choose, ForEach, Launch, Repeat, Steps, walk
from treadle.ir.dtypes import DType, bool_, int64


class KernelWriter:
    """Writes a kernel's C. Faults lie at the start of the slot `workspace`, and scratch is shared memory."""

    def __init__(self, source: Source, workspace: int) -> None:
        self.source, self.workspace = source, workspace

    def pointer(self, place: Any, dtype: DType) -> Pointer:
        source = self.source
        if place.slot == SCRATCH:
            start, step = (source.variable(nbytes // dtype.itemsize) for nbytes in (place.offset, place.drift))
            first = source.ahead("idx", f"{start} - first * {step}")
            return Pointer.at(source, dtype, source.shared("rows", 0), True, first)
        base = "own" if place.slot == PRIVATE else source.slot(self.workspace if place.slot == FAULTS else place.slot)
        return Pointer.at(source, dtype, f"{base} + {source.word(place.offset)}")

    def call(self, call: Call, work: Work, begin: str, end: str) -> None:
        dtypes = [*(tensor.dtype for tensor, _ in call.code.accesses), *[int64] * len(call.faults)]
        operands = list(map(self.pointer, call.operands, dtypes))
        self.source.reaches(work.items)
        work.emit(self.source, operands, self.source.let("idx", begin), self.source.let("idx", end))

    def by_rows(self, works: Sequence[tuple[Call, Work]], rows: int, block: int) -> None:
        """Each work-group takes a block of rows through every stage."""
        source = self.source
        count, step = source.variable(rows), source.variable(block)
        source.do(
            f"const idx first = GROUP_NUMBER * {step}, last = first + {step} < {count} ? first + {step} : {count};"
        )
        for number, (call, work) in enumerate(works):
            if number:
                source.barrier()
            with source.section():
                scale = source.variable(source.value(work.items) // rows)
                self.call(call, work, f"first * {scale}", f"last * {scale}")


class LoopWriter(KernelWriter):
    """A whole loop, and all that is nested in it, for one work-group to run with a barrier after each stage.

    A branch that is not taken keeps its barriers, and has no items. PoCL miscompiles a barrier under an `if`.
    """

    def __init__(self, source: Source, workspace: int, loop: Repeat | ForEach) -> None:
        super().__init__(source, workspace)
        calls = (call for step in walk((loop,)) if isinstance(step, Launch) for call in step.calls)
        self.loop, self.faults = loop, [fault for call in calls for fault in call.faults]

    def write(self, most: int) -> None:
        """Write the loop. A serial one runs at most `most` steps, after which the host may launch it again.

        The work-groups take independent steps in turn, each with a counter of its own.
        """
        source, loop = self.source, self.loop
        if isinstance(loop, Repeat):
            self._repeat(loop, "true", f"turn < {most}")
            return
        with source.loop("GROUP_NUMBER", source.variable(typical(loop.trips)), "GROUP_COUNT") as step:
            with source.section(), source.block("if (lane == 0)"):
                source.do(f"{self.pointer(loop.counter, int64).name}[0] = {step};")
            source.barrier()
            self._steps(loop.steps, "true")

    def _agreed(self, expression: str) -> str:
        """Evaluate an expression on one thread and broadcast it, as others may be about to change its memory."""
        source, cell = self.source, f"((LOCAL i64*){self.source.shared('agreed', 8)})[0]"
        with source.block("if (lane == 0)"):
            source.do(f"{cell} = {expression};")
        source.barrier()
        value = source.let("i64", cell)
        source.barrier()
        return value

    def _repeat(self, loop: Repeat, active: str, *conditions: str) -> None:
        """Write a serial loop. It also exits once a check in it has failed, or else it might never end."""
        source = self.source
        with source.section():
            checks = [f"!{self.pointer(place, int64).name}[0]" for place in self.faults]
            flag = f"{self.pointer(loop.flag, bool_).name}[0]"
            with source.block("for (i64 turn = 0;; turn++)"):
                source.do(f"if (!{self._agreed(' && '.join([active, flag, *checks, *conditions]))}) break;")
                self._steps(loop.steps, "true")

    def _choose(self, choice: Choose, active: str) -> None:
        source, last = self.source, len(choice.branches) - 1
        with source.section():
            index = self._agreed(f"{self.pointer(choice.selector, int64).name}[0]")
            for number, steps in enumerate(choice.branches):
                is_chosen = f"{index} == {number}" if number < last else f"(u64){index} >= {last}"
                self._steps(steps, source.let("bool", f"{active} && {is_chosen}"))

    def _steps(self, steps: Steps, active: str) -> None:
        source = self.source
        for step in steps:
            match step:
                case Repeat():
                    self._repeat(step, active)
                case Choose():
                    self._choose(step, active)
                case Launch():
                    for call in step.calls:
                        with source.section():
                            work = self._work(call.code)
                            self.call(call, work, "0", f"{active} ? {source.size(work.items)} : 0")
                        source.barrier()

    def _work(self, stage: Any) -> Work:
        if isinstance(stage, Nest):
            return nest_work(stage, self.source.value, GROUP, is_alone=False)
        return ROUTINES[type(stage)](stage, self.source.value)
