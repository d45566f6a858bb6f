"""A schedule as one function, which calls each stage in turn on the caller's thread."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.backends.cpu.llvm.builder import Function, Module
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.llvm.values import Pointer, Value
from treadle.backends.cpu.loops.nest_code import NestCode, describe
from treadle.backends.cpu.loops.nest_emitter import nest_module
from treadle.backends.cpu.routines import gemm
from treadle.backends.cpu.routines.sort import SortCode
from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.grouping import Kernel
from treadle.compiler.stages.regions import Branch, Loop, Region
from treadle.compiler.stages.stage import Gemm, Nest, Stage
from treadle.compiler.steps.layout import bound, with_work
from treadle.export.native.measures import Count, Measures
from treadle.export.native.statuses import Statuses
from treadle.export.native.workspace import WORKSPACE, Place, Places, block_of, lay_out
from treadle.ir.dtypes import bool_, int64
from treadle.ir.shapes.sizes import Size, hint

_Code = NestCode | gemm.GemmCode | SortCode

#: What stands in a check's message for the value that failed it.
_CULPRIT: Any = "<value>"


class Steps:
    """Emits into a function whose parameters are the bases of places, and then the table of measures."""

    def __init__(self, function: Function, measures: Measures, statuses: Statuses, target: Target) -> None:
        self.f, self.measures, self.statuses, self.target = function, measures, statuses, target
        self.table = function.parameters[-1].pointer(int64)
        self.fault = function.array(int64, 2)
        self.fault[0] = 0
        self.names: dict[_Code, str] = {}
        #: Where each schedule's part of the workspace ends. Products pack their operands at its very start.
        self.ends: list[Count] = []
        self._words: dict[int, Pointer] = {}

    def modules(self) -> Iterable[Module]:
        """Those of the stages that are called."""
        for code, name in self.names.items():
            module = nest_module(code) if isinstance(code, NestCode) else code.module()
            next(function for function in module.functions if function.name == "stage").name = name
            yield module

    def read(self, count: Count) -> Value:
        return self.measures.read(self.table, count)

    def address(self, place: Place, further: Count = 0) -> Value:
        return self.f.parameters[place.base] + self.read(place.offset + further)

    def copy(self, target: Place, source: Place, nbytes: Size) -> None:
        if target != source:
            ends = [self.address(place).pointer(bool_) for place in (target, source)]
            self.f.external("llvm.memcpy.p0.p0.i64", "void", [*ends, self.read(self.measures.of(nbytes)), "i1 false"])

    def clear(self, place: Place, nbytes: Size) -> None:
        start, length = self.address(place).pointer(bool_), self.read(self.measures.of(nbytes))
        self.f.external("llvm.memset.p0.i64", "void", [start, "i8 0", length, "i1 false"])

    def schedule(self, schedule: Schedule, given: Places, free: Count) -> None:
        places, free = lay_out(schedule, given, free, self.measures)
        self.ends.append(free)
        for kernel in schedule.kernels:
            first = kernel.stages[0]
            if isinstance(first, Loop):
                with self.f.repeat(self.address(places[first.target]).pointer(bool_).load):
                    self._body(first, first.bodies[0], places, free)
            elif isinstance(first, Branch):
                self._branch(first, places, free)
            else:
                self._kernel(kernel, places)

    def _body(self, region: Region, body: Schedule, places: Places, free: Count) -> None:
        self.schedule(body, bound(region, body, places), free)

    def _branch(self, branch: Branch, places: Places, free: Count) -> None:
        index, last = self.address(places[branch.reads[0].tensor]).pointer(int64).load(), len(branch.bodies) - 1
        for number, body in enumerate(branch.bodies):
            with self.f.when(index.eq(number) if number < last else (index < 0) | (index >= last)):
                self._body(branch, body, places, free)

    def _kernel(self, kernel: Kernel, places: Places) -> None:
        stages = with_work(kernel, places)
        rows, block = self.measures.of(kernel.rows), block_of(kernel, self.measures)
        if block == rows:
            for stage in stages:
                self._stage(stage, places, rows, self.read(0), self.read(rows))
            return
        with self.f.loop(0, self.read(rows), self.read(block)) as first:
            end = first + (self.read(rows) - first).at_most(self.read(block))
            for stage in stages:
                self._stage(stage, places, rows, first, end)

    def _stage(self, stage: Stage, places: Places, kernel_rows: Count, first: Value, end: Value) -> None:
        """Run the stage's share of a range of its kernel's rows."""
        f, measure = self.f, self.measures.of
        code, sizes = self._describe(stage)
        operands = []
        for tensor, at in stage.accesses:
            place = places[tensor]
            address = self.address(place, measure(at.offset * tensor.dtype.itemsize))
            operands.append(address if place.drift == 0 else address - first * self.read(place.drift))
        if stage.can_fail:
            operands.append(self.fault.address())
        words = self._stored([*operands, *(self.read(measure(size)) for size in sizes)])
        scale = self.read(measure(stage.rows) // kernel_rows)
        tables = words.address(), (words + len(operands)).address()
        name = self.names.setdefault(code, f"stage.{len(self.names)}")
        failed = f.external(name, "i64", [*tables, first * scale, end * scale, f.parameters[WORKSPACE]])
        if stage.can_fail:
            check = stage.nodes[0]
            with f.when(Value(f, failed, int64).ne(0), rarely=True):
                f.ret(self.statuses.number(str(check.op.failure(check, _CULPRIT))))

    def _describe(self, stage: Stage) -> tuple[_Code, Sequence[Size]]:
        if isinstance(stage, Nest):
            return describe(stage, self.target, True)
        if isinstance(stage, Gemm):
            code = gemm.GemmCode(stage.target.dtype, self.target, bool(stage.left_loops))
            return code, gemm.sizes_of(stage, None, hint)
        return SortCode(), [stage.extents[1]]

    def _stored(self, values: Sequence[Value]) -> Pointer:
        """On the stack, in memory that the next call will use again."""
        length = 1 << len(values).bit_length()
        if length not in self._words:
            self._words[length] = self.f.array(int64, length)
        for position, value in enumerate(values):
            self._words[length][position] = value
        return self._words[length]
