"""The table of routines that the CPU has code for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking, Routine
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import DType

R = TypeVar("R")

ROUTINES: dict[type[Routine], type[RoutineCode]] = {}


@dataclass(frozen=True)
class RoutineCode(ABC):
    """The `Code` of a routine. Declaring `class MyCode(RoutineCode, routine=MyRoutine)` registers it."""

    #: The dtypes of the stage's accesses: the results, and then the operands.
    dtypes: tuple[DType, ...]

    def __init_subclass__(cls, routine: type[Routine] | None = None) -> None:
        if routine:
            ROUTINES[routine] = cls

    @classmethod
    def describe(
        cls, stage: Any, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        """The code for a stage, and the sizes that it is called with. By default those are the stage's extents."""
        return cls(tuple(tensor.dtype for tensor, _ in stage.accesses)), list(map(measure, stage.extents))

    def pointers(self, entry: Entry) -> list[Pointer]:
        return [entry.operands[position].pointer(dtype) for position, dtype in enumerate(self.dtypes)]

    @abstractmethod
    def emit(self, entry: Entry) -> None: ...


def read_sizes(entry: Entry, record: Callable[..., R]) -> tuple[R, Pointer]:
    """The first of a function's sizes as a named tuple, and where the others begin."""
    count = len(record._fields)  # type: ignore[attr-defined]
    return record(*(entry.sizes[position] for position in range(count))), entry.sizes + count
