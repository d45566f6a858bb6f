"""Steps as one function, which calls each stage in turn on the caller's thread."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.backends.cpu.code import Code, module_for
from treadle.backends.cpu.llvm.builder import Module
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.planner import CpuPlanner
from treadle.compiler.machine import Machine
from treadle.compiler.stages.counts import Number, typical
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.stages.regions import Loop
from treadle.compiler.steps.layout import Places
from treadle.compiler.steps.steps import FAULT_BYTES, FAULTS, SCRATCH, Call, Choose, Launch, Place, Repeat, Steps
from treadle.export.native.measures import Measures
from treadle.export.native.statuses import Statuses
from treadle.ir.dtypes import bool_, int64
from treadle.ir.shapes.sizes import Size

#: What stands in a check's message for the value that failed it.
_CULPRIT: Any = "<value>"


class _Planner(CpuPlanner):
    tiles_time = False

    def __init__(self, machine: Machine, measures: Measures) -> None:
        super().__init__(machine, measures.of)
        self.scratch_capacity = None  # it is part of the workspace, whose size the caller asks for

    def fusion(self, loop: Loop) -> None:
        """Fuse no loop, since a fused one would not say which of its checks had failed."""


class StepEmitter:
    """Emits a function whose parameters are the slots, the scratch memory and the table of measures."""

    def __init__(
        self, module: Module, slots: int, measures: Measures, statuses: Statuses, target: Target, machine: Machine
    ) -> None:
        self.f = f = module.function("steps", slots + 2)
        self.measures, self.statuses, self.target = measures, statuses, target
        self.planner = _Planner(machine, measures)
        self.scratch, self.table = f.parameters[-2], f.parameters[-1].pointer(int64)
        self._faults: dict[Place, Pointer] = {}
        self.names: dict[Code, str] = {}
        self._words: dict[int, Pointer] = {}

    def modules(self) -> Iterable[Module]:
        """The LLVM modules of the stages that are called."""
        return (module_for(code, self.target, name) for code, name in self.names.items())

    def read(self, number: Number) -> Value:
        return self.measures.read(self.table, number)

    def address(self, place: Place) -> Value:
        if place.slot == FAULTS:
            return self._faults[place].address()
        base = self.scratch if place.slot == SCRATCH else self.f.parameters[typical(place.slot)]
        return base + self.read(place.offset)

    def copy(self, target: Place, source: Place, nbytes: Size) -> None:
        if target != source:
            ends = [self.address(place).pointer(bool_) for place in (target, source)]
            self.f.external("llvm.memcpy.p0.p0.i64", "void", [*ends, self.read(self.measures.of(nbytes)), "i1 false"])

    def clear(self, place: Place, nbytes: Size) -> None:
        start, length = self.address(place).pointer(bool_), self.read(self.measures.of(nbytes))
        self.f.external("llvm.memset.p0.i64", "void", [start, "i8 0", length, "i1 false"])

    def schedule(self, schedule: Schedule, given: Places, free: Place) -> None:
        for steps in self.planner.plan(schedule, given, free):
            self._steps(steps)

    def _steps(self, steps: Steps) -> None:
        f = self.f
        for step in steps:
            match step:
                case Repeat():
                    with f.repeat(self.address(step.flag).pointer(bool_).load):
                        self._steps(step.steps)
                case Choose():
                    index = self.address(step.selector).pointer(bool_ if step.is_boolean else int64).load().cast(int64)
                    last = len(step.branches) - 1
                    for number, branch in enumerate(step.branches):
                        with f.when(index.eq(number) if number < last else (index < 0) | (index >= last)):
                            self._steps(branch)
                case Launch():
                    rows, block = map(self.read, step.blocking[:2])
                    with f.loop(0, rows, block) as first:
                        for call in step.calls:
                            self._call(call, first, first + (rows - first).at_most(block))

    def _call(self, call: Call, first: Value, end: Value) -> None:
        """Run the stage's share of a range of its launch's rows."""
        f, scale = self.f, self.read(call.scale)
        for fault in call.faults:
            self._faults[fault] = f.array(int64, 2)
            self._faults[fault][0] = 0
        operands = [self.address(place) - first * self.read(place.drift) for place in call.operands]
        words = self._stored([*operands, *map(self.read, call.sizes)])
        tables = words.address(), (words + len(operands)).address()
        name = self.names.setdefault(call.code, f"stage.{len(self.names)}")
        f.external(name, "i64", [*tables, first * scale, end * scale, self.scratch])
        for fault in call.faults:
            check = list(self.planner.checks)[typical(fault.offset) // FAULT_BYTES]
            with f.when(self._faults[fault][0].ne(0), rarely=True):
                f.ret(self.statuses.number(str(check.op.failure(check, _CULPRIT))))

    def _stored(self, values: Sequence[Value]) -> Pointer:
        """Store the values on the stack, in memory that the next call reuses."""
        length = 1 << len(values).bit_length()
        if length not in self._words:
            self._words[length] = self.f.array(int64, length)
        for position, value in enumerate(values):
            self._words[length][position] = value
        return self._words[length]
