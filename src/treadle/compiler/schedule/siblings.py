"""Horizontal fusion: joining the nests of a kernel that go over the same elements, so that one pass serves them all.

It comes after the buffer plan, and so must mind which tensors share memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from treadle.compiler.machine import Machine
from treadle.compiler.schedule.joining import joined
from treadle.compiler.schedule.loops import MAX_JOINED_BODY, MAX_RESULTS, with_walk
from treadle.compiler.schedule.transposition import NEAR_STRIDES
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Access, Stage, Tensor


def join_siblings(schedule: Schedule, machine: Machine) -> None:
    owners = schedule.shared_memory()
    for kernel in schedule.kernels:
        stages: list[Stage] = []
        for stage in kernel.stages:
            if isinstance(stage, Nest) and (found := _sibling(stages, stage, owners)):
                position, sibling = found
                stages[position] = both = with_walk(joined([sibling, stage]), machine)
                both.walk, both.is_repeated = both.walk._replace(row_axes=stage.row_axes), stage.is_repeated
            else:
                stages.append(stage)
        kernel.stages = stages


def _sibling(earlier: list[Stage], nest: Nest, owners: Mapping[Tensor, Tensor]) -> tuple[int, Nest] | None:
    """An earlier nest to join, if nothing from there on must come before this one."""
    if not _is_plain(nest) or not (nest.reduced or _is_one_component(nest)):
        return None

    def memory(accesses: Iterable[Access]) -> set[Tensor]:
        return {owners.get(tensor, tensor) for tensor, _ in accesses}

    reads, writes = memory(nest.reads), memory(nest.writes)
    for position, other in reversed(list(enumerate(earlier))):
        if not (reads.isdisjoint(memory(other.writes)) and writes.isdisjoint(memory(other.reads))):
            return None
        if isinstance(other, Nest) and _gains(other, nest):
            return position, other
        if not writes.isdisjoint(memory(other.writes)):
            return None
    return None


def _is_plain(nest: Nest) -> bool:
    return not (nest.collides or nest.is_running or nest.can_fail or nest.walk.is_tiled) and nest.guard is None


def _is_one_component(nest: Nest) -> bool:
    """Whether the nest writes every second, third or fourth element, as each part of `stack([x, y, z], -1)` does."""
    axis = nest.walk.vector_axis
    return axis is not None and nest.combine is None and nest.accesses[0].at.strides[axis] in NEAR_STRIDES[1:]


def _gains(first: Nest, second: Nest) -> bool:
    """Whether joining two nests pays: reductions that read the same elements, or components of one tensor."""
    loops = [(x.extents, x.reduced, x.ragged, x.row_axes, x.walk.vector_axis, x.is_repeated) for x in (first, second)]
    if loops[0] != loops[1] or not _is_plain(first):
        return False
    if first.written + second.written > MAX_RESULTS or len(first.body) + len(second.body) > MAX_JOINED_BODY:
        return False
    if first.reduced:
        shared = set(first.reads).intersection(second.reads)
        return second.target not in first.targets and any(access.at.strides[-1] != 0 for access in shared)
    (tensor, start), (other, at) = first.accesses[0], second.accesses[0]
    is_next = at == start._replace(offset=start.offset + first.written)
    axis = first.walk.vector_axis
    is_inside = axis is not None and first.written + second.written <= at.strides[axis]
    return tensor is other and first.combine is None and is_next and is_inside
