"""Ordering stages, and grouping them into kernels that work through memory a block of rows at a time."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Routine
from treadle.compiler.stages.kernel import SMALL_BYTES, Kernel
from treadle.compiler.stages.stage import Stage, Tensor
from treadle.ir.shapes.sizes import Size, hint, same

_MAX_STAGES = 64
#: The most compute-bound kernels that a compute-bound stage may be moved ahead of, as their inputs stay live meanwhile.
_MAX_OVERTAKEN = 3
#: The priority class of a write to a ref. Classes start at 0, which is scheduled first.
_LAST = 4

#: Whether a stage would run faster in a kernel. It would always be correct there.
Grouping = Callable[[Kernel, Stage], bool]


def shares_cache(machine: Machine, kernel: Kernel, stage: Stage) -> bool:
    """The `Grouping` for threads with caches: a kernel's least block must fit in L2.

    It needs enough rows too, or else as many as its parts had that were worth sharing among threads.
    """
    stages = [*kernel.stages, stage]
    if len(stages) > _MAX_STAGES or stage.stands_alone or stages[0].stands_alone:
        return False

    def is_light(cycles: Size) -> bool:
        return isinstance(cycles, int) and cycles <= machine.dispatch_cycles

    if all(isinstance(s.cycles, int) for s in stages) and is_light(kernel.cycles + stage.cycles):
        return True
    rows = hint(common := kernel.rows_with(stage))
    is_loss = rows < machine.enough_rows and not all(
        same(x.rows, common) or is_light(x.cycles) for x in (kernel, stage)
    )
    if is_loss or any(s.is_ordered for s in stages):
        return False
    if any(isinstance(s, Routine) and s.prefers_own_kernel(machine) for s in stages):
        return False
    anchors = [s for s in stages if s.is_compute_bound]
    block = max((-(-s.min_block(machine) * rows // hint(s.rows)) for s in anchors), default=1)
    widest = max(hint(tensor.nbytes) for tensor in (*kernel.written, stage.target))
    is_epilogue = len(stages) == 2 and kernel.stages == anchors
    return widest * block // rows <= 3 * machine.l2_bytes // 4 or is_epilogue


def order_stages(
    stages: Sequence[Stage], overwrites: Mapping[Tensor, Tensor], refs: Collection[Tensor], machine: Machine
) -> list[Stage]:
    """A topological order that keeps to the program's, with three exceptions.

    Small work comes early, out of the way of fusion. A stage that would like to overwrite a tensor
    waits for those that read it. And writes to `refs` come last, after every check that can precede them.
    """
    writer: dict[Tensor, Stage] = {}
    needs: dict[Stage, set[Stage]] = {}
    followers: defaultdict[Stage, list[Stage]] = defaultdict(list)
    readers: defaultdict[Tensor, set[Stage]] = defaultdict(set)
    for stage in stages:
        for tensor, _ in stage.reads:
            readers[tensor].add(stage)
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
            return _LAST - (stage in checked)
        return 2 if stage.target in overwrites else int(hint(stage.cycles) > machine.dispatch_cycles // 8)

    def is_premature(stage: Stage) -> bool:
        """Whether the stage writes a ref whose old value another stage has yet to read."""
        old = overwrites.get(stage.target)
        return keys[stage][0] == _LAST and old is not None and bool(readers[old] - {stage})

    keys = {stage: (urgency(stage), position) for position, stage in enumerate(stages)}
    ready = sorted(keys[stage] for stage in stages if not needs[stage])
    ordered: list[Stage] = []
    waiting: dict[Tensor, Stage] = {}  # by the tensor that they would overwrite
    while ready or waiting:
        if ready:
            stage = stages[heapq.heappop(ready)[1]]
            if is_premature(stage) and waiting.setdefault(overwrites[stage.target], stage) is stage:
                continue
        else:  # each waits for another, so the smallest is not written in place
            stage = waiting.pop(min(waiting, key=lambda tensor: hint(tensor.nbytes)))
        ordered.append(stage)
        for tensor, _ in stage.reads:
            readers[tensor].discard(stage)
            if tensor in waiting and not is_premature(waiting[tensor]):
                heapq.heappush(ready, keys[waiting.pop(tensor)])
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
    anchored: list[int] = []  # the kernels that start with a compute-bound stage
    commit: int | None = None
    #: By operand, the reductions that began a kernel: its position, and the earliest that they could have joined.
    movable: defaultdict[Tensor, list[tuple[int, int]]] = defaultdict(list)
    readers: defaultdict[Tensor, set[int]] = defaultdict(set)

    def place(stage: Stage, position: int) -> None:
        kernels[position].add(stage)
        last_write.update(dict.fromkeys(stage.targets, position))
        for tensor, _ in stage.reads:
            readers[tensor].add(position)

    def gather_siblings(position: int, operand: Tensor) -> None:
        """Move the reductions of an operand that are still alone into an earlier kernel, which now reads it too."""
        for own, earliest in movable[operand]:
            stages = kernels[own].stages
            if earliest <= position < own and len(stages) == 1 and should_fuse(kernels[position], stages[0]):
                for tensor, _ in stages[0].reads:
                    readers[tensor].discard(own)
                place(stages.pop(), position)

    for stage in stages:
        earliest = max(last_write.get(tensor, -1) for tensor, _ in stage.accesses)
        if stage.target in overwrites:
            # In place a copy is free, which it cannot be while other blocks of its kernel read the original.
            waits = stage.is_copy and hint(stage.target.nbytes) > SMALL_BYTES
            earliest = max([earliest, *(reader + waits for reader in readers[overwrites[stage.target]])])
        if keeps_order:
            earliest = len(kernels) - 1
        if stage.can_fail:
            commit = None
        elif stage.target in refs:
            commit = len(kernels) if commit is None else commit
            earliest = max(earliest, commit)
        is_far = stage.is_compute_bound and len(anchored) > _MAX_OVERTAKEN
        floor = anchored[-1 - _MAX_OVERTAKEN] if is_far else 0
        streamed = _streamed(stage)
        siblings = (max(readers[tensor], default=-1) for tensor in streamed)
        candidates = [p for p in (earliest, *siblings) if max(earliest, floor) <= p < len(kernels)]
        position = next((p for p in candidates if kernels[p].stages and should_fuse(kernels[p], stage)), len(kernels))
        if position == len(kernels):
            kernels.append(Kernel(stage.rows))
            anchored += [position] * stage.is_compute_bound
            is_tied = keeps_order or stage.can_fail or stage.target in overwrites or stage.target in refs
            if streamed and hint(stage.target.size) < hint(streamed[0].size) and not is_tied:
                movable[streamed[0]].append((position, earliest))
        place(stage, position)
        for operand in [tensor for tensor, _ in stage.reads if tensor in movable]:
            gather_siblings(position, operand)
    return [kernel for kernel in kernels if kernel.stages]


def _streamed(stage: Stage) -> list[Tensor]:
    """The largest operands of a memory-bound stage, whose reading takes most of its time."""
    sizes = {} if stage.is_compute_bound else {tensor: hint(tensor.size) for tensor, _ in stage.reads}
    most = max(sizes.values(), default=0)
    return [tensor for tensor, size in sizes.items() if size == most]
