"""Stages that are not loop nests: loops and branches around whole schedules, and calls into Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.stages.stage import Stage, Tensor
from treadle.ir.graph.graph import can_fail
from treadle.ir.memo import cached_property
from treadle.ir.shapes.sizes import Size, hint

#: What a loop of unknown length is taken to cost: enough that it can be interrupted.
_ENDLESS_CYCLES = 10**12
_STAGE_CYCLES = 30


@dataclass(eq=False)
class Control(Stage):
    """A stage that has a kernel to itself, and may touch any element of its tensors."""

    result_count: int

    @property
    def written(self) -> int:
        return self.result_count

    @property
    def row_axes(self) -> int:
        return 0

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor, _ in self.writes)

    @property
    def is_repeatable(self) -> bool:
        return False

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
    """A stage that holds schedules. Each body takes the `operands` as inputs, and writes its outputs to the targets.

    An operand that is also a target is updated in place.
    """

    bodies: list[Schedule]
    operands: list[Tensor]

    def on(self, tensors: Mapping[Tensor, Tensor]) -> Self:
        twin = super().on(tensors)
        twin.operands = [tensors[tensor] for tensor in self.operands]
        return twin

    def bound(self, body: Schedule) -> dict[Tensor, Tensor]:
        """Map a body's inputs and outputs to this stage's operands and targets."""
        return dict(zip((*body.inputs, *body.outputs), (*self.operands, *self.targets), strict=True))

    def only_updates(self, tensors: set[Tensor]) -> bool:
        """Whether the bodies scatter into these tensors in place, and never write one whole, even by a copy."""
        for body in self.bodies:
            shared = {inner for inner, outer in self.bound(body).items() if outer in tensors}
            shared = {tensor for tensor in (*shared, *body.homes) if body.home_of(tensor) in shared}
            started: set[Tensor] = set()
            for stage in body.stages:
                if isinstance(stage, Region):
                    is_safe = stage.only_updates(shared)
                else:
                    stays = stage.is_copy and body.home_of(stage.reads[0].tensor) is body.home_of(stage.target)
                    is_safe = stays or started.issuperset(shared.intersection(stage.targets))
                if not is_safe:
                    return False
                started.update(stage.targets)
        return True

    def cycles_of(self, body: Schedule) -> Size:
        # A copy is there to be updated in place, where it costs nothing.
        return sum(_STAGE_CYCLES + (0 if stage.is_copy else stage.cycles) for stage in body.stages)


@dataclass(eq=False)
class Loop(Region):
    """Runs its body while its first target is true."""

    trips: Size | None
    #: Whether threads may share out the steps, which its second target counts, given a counter each.
    is_parallel: bool = False

    @property
    def kind(self) -> str:
        return "parallel loop" if self.is_parallel else "loop"

    @cached_property
    def step_cycles(self) -> Size:
        return self.cycles_of(self.bodies[0])

    @cached_property
    def cycles(self) -> Size:
        if self.trips is None or hint(self.step_cycles) >= _ENDLESS_CYCLES:
            return _ENDLESS_CYCLES
        return self.trips * self.step_cycles


@dataclass(eq=False)
class Branch(Region):
    """Runs the body that its first read picks, or the last if that is out of range."""

    @cached_property
    def cycles(self) -> Size:
        return sum(map(self.cycles_of, self.bodies))


def within(stages: Sequence[Stage]) -> Iterator[Stage]:
    """The stages, and those nested in them."""
    for stage in stages:
        yield stage
        for body in stage.bodies if isinstance(stage, Region) else ():
            yield from within(body.stages)
