"""The table of routines that the GPU has code for."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from treadle.backends.gpu.blas import BlasCall
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.work import Work
from treadle.compiler.routines.routine import Routine
from treadle.compiler.schedule.costs import Value

ROUTINES: dict[type[Routine], type[RoutineWork]] = {}


class RoutineWork(Work):
    """The `Work` of a routine. Declaring `class MyWork(RoutineWork, routine=MyRoutine)` registers it."""

    def __init_subclass__(cls, routine: type[Routine]) -> None:
        ROUTINES[routine] = cls

    @abstractmethod
    def __init__(self, stage: Any, value: Value) -> None: ...

    @classmethod
    def launches(cls, stage: Any, value: Value, driver: Driver) -> Sequence[Work | BlasCall]:
        """The launches to make in turn when the stage has the whole device, not one work-group inside a loop."""
        return [cls(stage, value)]
