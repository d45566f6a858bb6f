"""Stages that are not loop nests: loops and branches around whole schedules, and calls into Python."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from treadle.compiler.stages import Access, Stage, Tensor
from treadle.ir.graph import can_fail
from treadle.ir.sizes import Size

if TYPE_CHECKING:
    from treadle.compiler.schedule import Schedule

#: What a loop of unknown length is taken to cost: enough that it can be interrupted.
_ENDLESS_CYCLES = 10**12
_STAGE_CYCLES = 30


@dataclass(eq=False)
class Control(Stage):
    """It has a kernel to itself, and may touch any element of its tensors. The first `written` are its results."""

    written: int

    @property
    def row_axes(self) -> int:
        return 0

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return tuple(access.tensor for access in self.accesses[: self.written])

    @property
    def reads(self) -> tuple[Access, ...]:
        return self.accesses[self.written :]

    @property
    def stands_alone(self) -> bool:
        return True

    @property
    def can_fail(self) -> bool:
        return can_fail(self.nodes[0])


@dataclass(eq=False)
class Host(Control):
    """Runs the node's `reference` on what it reads."""

    @property
    def cycles(self) -> Size:
        return 100_000


@dataclass(eq=False)
class Region(Control):
    """Each of the `bodies` takes the `operands` for its inputs, and puts its outputs in the targets.

    An operand that is also a target is updated in place.
    """

    bodies: list[Schedule]
    operands: list[Tensor]

    def cycles_of(self, body: Schedule) -> Size:
        stages = [stage for kernel in body.kernels for stage in kernel.stages]
        # A copy is there to be updated in place, where it costs nothing.
        return sum(_STAGE_CYCLES + (0 if getattr(stage, "is_copy", False) else stage.cycles) for stage in stages)


@dataclass(eq=False)
class Loop(Region):
    """Runs its body while its first target is true."""

    trips: Size | None

    @cached_property
    def cycles(self) -> Size:
        return _ENDLESS_CYCLES if self.trips is None else self.trips * self.cycles_of(self.bodies[0])


@dataclass(eq=False)
class Branch(Region):
    """Runs the body that its first read picks, or the last if that is out of range."""

    @cached_property
    def cycles(self) -> Size:
        return sum(map(self.cycles_of, self.bodies))
