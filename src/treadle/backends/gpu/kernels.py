"""Whole kernels: stages that share out their rows, and loops that stay on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.nests import nest_work
from treadle.backends.gpu.routines.gemm import GemmWork
from treadle.backends.gpu.routines.sort import RowSort
from treadle.backends.gpu.source import Source
from treadle.backends.gpu.terms import Pointer
from treadle.backends.gpu.work import Work
from treadle.compiler.pipeline import Schedule
from treadle.compiler.stages.regions import Branch, Loop, Region
from treadle.compiler.stages.stage import Gemm, Nest, Sort, Stage
from treadle.compiler.steps.layout import Place, Places, bound, lay_out, with_work
from treadle.ir.dtypes import DType, bool_, int64

#: Slots that stand for the work-group's shared memory, and for its own part of the workspace.
SHARED_SLOT, OWN_SLOT = -1, -2


class KernelWriter:
    """`faults` has the place where each stage that can fail leaves a flag and its culprit."""

    def __init__(self, source: Source, faults: Mapping[Stage, Place]) -> None:
        self.source, self.faults = source, faults

    def pointer(self, place: Place, dtype: DType, offset: int = 0) -> Pointer:
        source = self.source
        if place.slot == SHARED_SLOT:
            start, step = (
                source.variable(n) for n in (place.offset // dtype.itemsize + offset, place.drift // dtype.itemsize)
            )
            return Pointer.at(
                source, dtype, source.shared("rows", 0), True, source.ahead("idx", f"{start} - first * {step}")
            )
        base = "own" if place.slot == OWN_SLOT else source.slot(place.slot)
        return Pointer.at(source, dtype, f"{base} + {source.word(place.offset + offset * dtype.itemsize)}")

    def stage(self, stage: Stage, work: Work, places: Places, begin: str, end: str) -> None:
        value = self.source.value
        operands = [self.pointer(places[tensor], tensor.dtype, value(at.offset)) for tensor, at in stage.accesses]
        operands += [self.pointer(self.faults[stage], int64)] if stage.can_fail else []
        self.source.reaches(work.items)
        work.emit(self.source, operands, self.source.let("idx", begin), self.source.let("idx", end))

    def by_rows(self, works: Sequence[tuple[Stage, Work]], places: Places, rows: int, block: int) -> None:
        """Each work-group takes a block of rows through every stage."""
        source = self.source
        count, step = source.variable(rows), source.variable(block)
        source.do(
            f"const idx first = GROUP_NUMBER * {step}, last = first + {step} < {count} ? first + {step} : {count};"
        )
        for number, (stage, work) in enumerate(works):
            if number:
                source.barrier()
            with source.section():
                scale = source.variable(source.value(work.items) // rows)
                self.stage(stage, work, places, f"first * {scale}", f"last * {scale}")


class LoopWriter(KernelWriter):
    """A whole loop, and all that is nested in it, for one work-group to run with a barrier after each stage.

    A branch that is not taken keeps its barriers, and has no items. PoCL miscompiles a barrier under an `if`.
    """

    #: How much of the workspace each work-group needs for its temporaries.
    own_bytes = 0

    def in_order(self, loop: Loop, places: Places, most: int) -> None:
        """Up to so many steps, after which the host may launch it again."""
        self._repeat(loop, places, Place(OWN_SLOT), "true", f"turn < {most}")

    def in_parallel(self, loop: Loop, places: Places) -> None:
        """The work-groups take the steps in turn, each with a counter of its own."""
        running, counter = loop.targets[:2]
        own = {**places, running: Place(OWN_SLOT), counter: Place(OWN_SLOT, 8)}
        with self.source.loop("GROUP_NUMBER", self.source.variable(loop.trips or 0), "GROUP_COUNT") as step:
            with self.source.section(), self.source.block("if (lane == 0)"):
                self.source.do(f"{self.pointer(own[counter], int64).name}[0] = {step};")
            self.source.barrier()
            self._body(loop, loop.bodies[0], own, Place(OWN_SLOT, 64), "true")

    def _agreed(self, expression: str) -> str:
        """What one thread makes of memory that others may be about to change."""
        source, cell = self.source, f"((LOCAL i64*){self.source.shared('agreed', 8)})[0]"
        with source.block("if (lane == 0)"):
            source.do(f"{cell} = {expression};")
        source.barrier()
        value = source.let("i64", cell)
        source.barrier()
        return value

    def _repeat(self, loop: Loop, places: Places, free: Place, active: str, *conditions: str) -> None:
        """It also ends once a check in it has failed, as it otherwise might never."""
        source = self.source
        with source.section():
            checks = [f"!{self.pointer(place, int64).name}[0]" for place in self.faults.values()]
            flag = f"{self.pointer(places[loop.target], bool_).name}[0]"
            with source.block("for (i64 turn = 0;; turn++)"):
                source.do(f"if (!{self._agreed(' && '.join([active, flag, *checks, *conditions]))}) break;")
                self._body(loop, loop.bodies[0], places, free, "true")

    def _choose(self, branch: Branch, places: Places, free: Place, active: str) -> None:
        source, last = self.source, len(branch.bodies) - 1
        with source.section():
            index = self._agreed(f"{self.pointer(places[branch.reads[0].tensor], int64).name}[0]")
            for number, body in enumerate(branch.bodies):
                is_chosen = f"{index} == {number}" if number < last else f"(u64){index} >= {last}"
                self._body(branch, body, places, free, source.let("bool", f"{active} && {is_chosen}"))

    def _body(self, region: Region, body: Schedule, outer: Places, free: Place, active: str) -> None:
        source = self.source
        places, free = lay_out(body, bound(region, body, outer), {}, free, source.value)
        self.own_bytes = max(self.own_bytes, free.offset)
        for stage in (stage for kernel in body.kernels for stage in with_work(kernel, places)):
            if isinstance(stage, Loop):
                self._repeat(stage, places, free, active)
            elif isinstance(stage, Branch):
                self._choose(stage, places, free, active)
            else:
                with source.section():
                    work = self._work(stage)
                    self.stage(stage, work, places, "0", f"{active} ? {source.size(work.items)} : 0")
                source.barrier()

    def _work(self, stage: Stage) -> Work:
        if isinstance(stage, Nest):
            return nest_work(stage, self.source.value, GROUP, is_alone=False)
        if isinstance(stage, Gemm):
            return GemmWork(stage, self.source.value)
        assert isinstance(stage, Sort)
        return RowSort(stage, self.source.value)
