"""Kernels, which are stages that take turns on blocks of rows, and schedules of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.compiler.stages.stage import Stage, Tensor
from treadle.ir.graph.graph import Graph
from treadle.ir.shapes.sizes import Size, common_factor, exact_quotient

#: A buffer no larger than this is as good as free to copy. Only larger refs are promised updates in place.
SMALL_BYTES = 64 << 10


@dataclass(eq=False)
class Kernel:
    """Stages whose rows split into `rows` parts, where no part reads what another writes."""

    rows: Size
    stages: list[Stage] = field(default_factory=list)
    #: For each tensor written here, the most parts that its writes split into.
    written: dict[Tensor, Size] = field(default_factory=dict)

    @property
    def cycles(self) -> Size:
        return sum(stage.cycles for stage in self.stages)

    @property
    def can_fail(self) -> bool:
        return any(stage.can_fail for stage in self.stages)

    def add(self, stage: Stage) -> None:
        self.rows = self.rows_with(stage)
        for access in stage.writes:
            alignment = stage.alignment(access)
            self.written[access.tensor] = common_factor(self.written.get(access.tensor, alignment), alignment)
        self.stages.append(stage)

    def divides(self, tensor: Tensor) -> bool:
        """Whether each row writes only its own part of the tensor. That is certain if a later stage here reads it."""
        return tensor in self.written and exact_quotient(self.written[tensor], self.rows) is not None

    def rows_with(self, stage: Stage) -> Size:
        rows = common_factor(self.rows, stage.rows)
        for access in stage.accesses:
            if access.tensor in self.written:
                rows = common_factor(rows, common_factor(self.written[access.tensor], stage.alignment(access)))
        return rows


@dataclass(eq=False)
class Schedule:
    """Kernels to run in order, and where their tensors live. It names no backend."""

    graph: Graph  # as simplified
    kernels: list[Kernel]
    inputs: list[Tensor]
    outputs: list[Tensor]  # the buffers that a call fills
    results: list[int]  # for each output of the graph, its place among `inputs` and then `outputs`
    homes: dict[Tensor, Tensor]  # tensors that live in the memory of another
    donors: dict[int, int]  # for some outputs, an input whose buffer they may be given
    lifetimes: dict[Tensor, tuple[int, int]]  # the first and last kernel of each temporary that has no home
    local: set[Tensor]  # the temporaries of which a kernel needs only one block at a time
    spans: list[tuple[int, int]]  # the first and last kernel to touch each output
    #: Ref outputs that are cheap to write to a new buffer, so that a failed call can keep the old value.
    replaceable: set[int]
    #: For each of the last inputs, the position of the input that it is made from, and the graph that makes it.
    prologues: Sequence[tuple[int, Graph]] = ()
    #: In a loop's body, the carries that cannot be updated in place, each with the output that holds its new value.
    #: The last kernels copy them back, which a backend can spare by exchanging the two on every other step.
    copied_back: dict[Tensor, Tensor] = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        return [stage for kernel in self.kernels for stage in kernel.stages]

    def home_of(self, tensor: Tensor) -> Tensor:
        while tensor in self.homes:
            tensor = self.homes[tensor]
        return tensor

    def shared_memory(self) -> dict[Tensor, Tensor]:
        """For each tensor that may lie in the memory of another, the one whose memory that is."""
        donors = {self.outputs[slot]: self.inputs[donor] for slot, donor in self.donors.items()}
        return donors | {tensor: donors.get(home := self.home_of(tensor), home) for tensor in self.homes}

    def protect_refs(self, before: int) -> None:
        """Keep the old values of the refs that are written before this kernel, where that is cheap."""
        for slot in self.replaceable:
            if self.spans[slot][0] < before:
                self.donors.pop(slot, None)
