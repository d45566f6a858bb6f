"""Making the reads of a nest consecutive along the loop that becomes vectors."""

from __future__ import annotations

from dataclasses import replace

from treadle.compiler.machine import Machine
from treadle.compiler.stages.nest import LoopSchedule, Nest
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.dtypes import is_complex
from treadle.ir.shapes.sizes import hint, product, strides_of

#: Strides that a few loads and shuffles serve.
NEAR_STRIDES = (-1, 2, 3, 4)
#: What is read this many times over is worth a copy in a better order.
REUSE = 8
_MIN_TILE = 8


def lane_axis(nest: Nest) -> int | None:
    """The loop to vectorise, going by `along_reduction`."""
    axis = (len(nest.extents) if nest.walk.along_reduction else nest.free_axes) - 1
    return None if axis < 0 or (nest.is_running and nest.walk.along_reduction) else axis


def is_reused(nest: Nest, position: int) -> bool:
    """Whether an access reads each element many times, and could read a copy instead."""
    touched = hint(nest.touched(nest.accesses[position]))
    return is_plain(nest, position) and REUSE * touched <= hint(product(nest.extents))


def is_plain(nest: Nest, position: int) -> bool:
    """Whether a read is made at every point, and at an address that the loops alone decide."""
    is_guarded = any(step.kind == "load" and step.detail == position and step.operands for step in nest.body)
    return not (is_guarded or nest.accesses[position].at.loaded)


def _scattered(nest: Nest, axis: int) -> list[int]:
    """The reads whose elements are apart along an axis."""
    return [n for n, (_, at) in enumerate(nest.reads, nest.written) if at.strides[axis] not in (0, 1)]


def with_consecutive_reads(nest: Nest, machine: Machine) -> list[Nest]:
    """The nest, preceded by any copies that transpose its operands into its own loop order."""
    axis = lane_axis(nest)
    if axis is None or hint(nest.extents[axis]) < _MIN_TILE:
        return [nest]
    if tiled := _in_tiles(nest):
        return [tiled]
    copies = []
    for position in _scattered(nest, axis):
        if is_reused(nest, position) or _is_worth_transposing(nest, position, axis, machine):
            copy, access = _copy(nest, position, axis)
            copies.append(_in_tiles(copy) or copy)
            nest = replace(nest, accesses=(*nest.accesses[:position], access, *nest.accesses[position + 1 :]))
    return [*copies, nest]


def _is_worth_transposing(nest: Nest, position: int, axis: int, machine: Machine) -> bool:
    """Whether a transposed copy pays for a single read: it must stay in cache, and the original not be tiny."""
    access = nest.accesses[position]
    if 1 not in access.at.strides or access.at.strides[axis] in NEAR_STRIDES or not is_plain(nest, position):
        return False
    is_in_range = machine.l1_budget // 8 <= hint(nest.touched(access)) < machine.l2_bytes
    return is_in_range and _in_tiles(_copy(nest, position, axis)[0]) is not None


def _copy(nest: Nest, position: int, last: int) -> tuple[Nest, Access]:
    """The `gathered_copy` that has this axis last."""
    moving = (axis for axis, stride in enumerate(nest.accesses[position].at.strides) if stride != 0)
    return gathered_copy(nest, position, sorted(moving, key=lambda axis: axis == last))


def gathered_copy(nest: Nest, position: int, axes: list[int]) -> tuple[Nest, Access]:
    """A nest that copies what an access reads into an array with these axes, and the access to that copy."""
    source, at = nest.accesses[position]
    extents = tuple([nest.extents[axis] for axis in axes])
    target, strides = Tensor(source.dtype, product(extents)), dict(zip(axes, strides_of(extents)))
    read = Access(source, Index(tuple(at.strides[axis] for axis in axes), at.offset))
    copy = Nest.copying(nest.nodes[0], extents, Access(target, Index(strides_of(extents))), read)
    return copy, Access(target, Index(tuple([strides.get(axis, 0) for axis in range(len(nest.extents))])))


def _in_tiles(nest: Nest) -> Nest | None:
    """The nest tiled, with its loops in the order of its reads, if it reads along one loop and writes along another."""
    written, dtype = len(nest.extents) - 1, nest.target.dtype
    is_map = not (nest.combine or nest.reduced or nest.collides or nest.can_fail) and nest.guard is None
    apart = [n for n in _scattered(nest, written) if not is_reused(nest, n)] if is_map and nest.written == 1 else []
    if not apart or is_complex(dtype) or nest.accesses[0].at.strides[written] != 1:
        return None
    strides = nest.accesses[apart[0]].at.strides
    read = strides.index(1) if 1 in strides else written
    if _scattered(nest, read) or hint(nest.extents[read]) < _MIN_TILE or any(at.loaded for _, at in nest.accesses):
        return None
    outer = sorted(set(range(written)) - {read}, key=lambda axis: (-abs(hint(strides[axis])), axis))
    return replace(nest.with_loops((*outer, written, read)), walk=LoopSchedule(is_tiled=True))
