"""A stage as numbered items of work, of which a work-group can do any range."""

from __future__ import annotations

from abc import ABC, abstractmethod

from treadle.backends.gpu.source import Source
from treadle.backends.gpu.terms import Pointer
from treadle.ir.shapes.sizes import Size


class Work(ABC):
    items: Size
    #: How many items keep one work-group busy.
    share: int = 1

    @abstractmethod
    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        """Emit the items from `begin` to `end`. There is an operand for each access, then one for each check's fault.

        Every thread of the group has the same range, so the code may hold barriers.
        """
