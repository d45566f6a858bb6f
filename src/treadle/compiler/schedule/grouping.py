"""Ordering stages, and grouping them into kernels that work through memory a block of rows at a time."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from treadle.compiler.stages.stage import ENOUGH_ROWS, Gemm, Stage, Tensor
from treadle.ir.shapes.sizes import Size, common_factor, hint

#: Work too small to share among threads.
SMALL_CYCLES = 40_000
#: The most of one tensor in the smallest block of a kernel, which should stay in a core's own cache.
_BLOCK_BYTES = 768 << 10
#: A matrix product wants blocks of this many rows, over which to spread the cost of its right operand.
PRODUCT_ROWS = 128
_MAX_STAGES = 64
#: How many kernels of products a product may jump ahead of. What they read stays in memory until they have run.
_MAX_OVERTAKEN = 3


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

    def add(self, stage: Stage) -> None:
        alignment = stage.alignment(stage.accesses[0])
        self.rows = self.rows_with(stage)
        for target in stage.targets:
            self.written[target] = common_factor(self.written.get(target, alignment), alignment)
        self.stages.append(stage)

    def rows_with(self, stage: Stage) -> Size:
        rows = common_factor(self.rows, stage.rows)
        for access in stage.accesses:
            if access.tensor in self.written:
                rows = common_factor(rows, common_factor(self.written[access.tensor], stage.alignment(access)))
        return rows

    def should_fuse(self, stage: Stage) -> bool:
        """Whether the stage would run faster here. It would always be correct."""
        stages = [*self.stages, stage]
        cycles = hint(self.cycles + stage.cycles)
        if len(stages) > _MAX_STAGES or stage.stands_alone or stages[0].stands_alone:
            return False
        if cycles <= SMALL_CYCLES:
            return True
        rows = hint(self.rows_with(stage))
        if rows < ENOUGH_ROWS or any(s.is_ordered or wants_columns(s) for s in stages):
            return False
        products = [s for s in stages if isinstance(s, Gemm)]
        block = max((-(-min(PRODUCT_ROWS, hint(s.extents[-3])) * rows // hint(s.rows)) for s in products), default=1)
        widest = max(hint(tensor.nbytes) for tensor in (*self.written, stage.target))
        return widest * block // rows <= _BLOCK_BYTES or (len(stages) == 2 and self.stages == products)


#: Whether a stage should join a kernel. `Kernel.should_fuse` decides it for threads with caches.
Grouping = Callable[[Kernel, Stage], bool]


def wants_columns(stage: Stage) -> bool:
    """Whether this is a product with so few rows that threads had better share out its columns."""
    return isinstance(stage, Gemm) and hint(stage.rows) < min(2 * PRODUCT_ROWS, hint(stage.extents[-2]))


def order_stages(stages: Sequence[Stage], overwriting: Collection[Tensor], refs: Collection[Tensor]) -> list[Stage]:
    """A topological order that keeps to the program's, with three exceptions.

    Small work comes early, out of the way of fusion. A stage that would like to overwrite a tensor
    waits for those that read it. And writes to `refs` come last, after every check that can precede them.
    """
    writer: dict[Tensor, Stage] = {}
    needs: dict[Stage, set[Stage]] = {}
    followers: defaultdict[Stage, list[Stage]] = defaultdict(list)
    for stage in stages:
        needs[stage] = {writer[tensor] for tensor, _ in stage.accesses if tensor in writer}
        writer.update(dict.fromkeys(stage.targets, stage))
        for earlier in needs[stage]:
            followers[earlier].append(stage)
    checked: set[Stage] = set()
    for stage in reversed(stages):
        if stage.can_fail or stage in checked:
            checked |= needs[stage]

    def urgency(stage: Stage) -> int:
        if stage.target in refs and not (stage.can_fail or stage.stands_alone):
            return 3 if stage in checked else 4
        return 2 if stage.target in overwriting else int(hint(stage.cycles) > SMALL_CYCLES // 8)

    keys = {stage: (urgency(stage), position) for position, stage in enumerate(stages)}
    ready = sorted(keys[stage] for stage in stages if not needs[stage])
    ordered = []
    while ready:
        stage = stages[heapq.heappop(ready)[1]]
        ordered.append(stage)
        for follower in followers[stage]:
            needs[follower].remove(stage)
            if not needs[follower]:
                heapq.heappush(ready, keys[follower])
    return ordered


def group_stages(
    stages: Sequence[Stage],
    overwrites: Mapping[Tensor, Tensor],
    refs: Collection[Tensor],
    should_fuse: Grouping,
    keeps_order: bool,
) -> list[Kernel]:
    """Put each stage in the latest kernel that it depends on or shares an operand with, or in a new one.

    A stage joins no kernel earlier than one it depends on, so the order stays valid.
    """
    kernels: list[Kernel] = []
    last_write: dict[Tensor, int] = {}
    last_read: dict[Tensor, int] = {}
    with_products: list[int] = []  # the kernels that start with one
    commit: int | None = None
    for stage in stages:
        earliest = max(last_write.get(tensor, -1) for tensor, _ in stage.accesses)
        if stage.target in overwrites:
            earliest = max(earliest, last_read.get(overwrites[stage.target], -1))
        if keeps_order:
            earliest = len(kernels) - 1
        if stage.can_fail:
            commit = None
        elif stage.target in refs:
            commit = len(kernels) if commit is None else commit
            earliest = max(earliest, commit)
        if isinstance(stage, Gemm) and len(with_products) > _MAX_OVERTAKEN:
            floor = with_products[-1 - _MAX_OVERTAKEN]
        else:
            floor = 0
        largest = max(stage.reads, key=lambda access: hint(access.tensor.size), default=None)
        sibling = last_read.get(largest.tensor, -1) if largest and not isinstance(stage, Gemm) else -1
        candidates = [p for p in (earliest, sibling) if max(earliest, floor) <= p < len(kernels)]
        position = next((p for p in candidates if should_fuse(kernels[p], stage)), len(kernels))
        if position == len(kernels):
            kernels.append(Kernel(stage.rows))
            with_products += [position] * isinstance(stage, Gemm)
        kernels[position].add(stage)
        last_write.update(dict.fromkeys(stage.targets, position))
        for tensor, _ in stage.reads:
            last_read[tensor] = max(position, last_read.get(tensor, -1))
    return kernels
