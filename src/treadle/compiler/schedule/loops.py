"""Choosing how a nest is walked: the order of its loops, its tiles, its vector axis, its unrolling and its borders."""

from __future__ import annotations

from collections.abc import Collection

from treadle.compiler.machine import Machine
from treadle.compiler.schedule.joining import scalarized
from treadle.compiler.schedule.prefetching import column_lookahead, prefetch_for
from treadle.compiler.schedule.register_tiles import in_register_tiles
from treadle.compiler.schedule.short_rows import with_longer_rows
from treadle.compiler.schedule.split_reduction import split_reduction
from treadle.compiler.schedule.transposition import NEAR_STRIDES, is_reused, lane_axis, with_consecutive_reads
from treadle.compiler.stages.nest import LoopSchedule, Nest, index_dependencies, loop_dependencies
from treadle.compiler.stages.stage import Tensor
from treadle.ir.dtypes import float32, real_dtype
from treadle.ir.loops.language import Expression
from treadle.ir.shapes.sizes import hint, product

#: The most results of one nest, and so the longest axis that becomes scalars.
MAX_RESULTS = 4
#: The most instructions in a nest that has several results.
MAX_JOINED_BODY = 160
#: A loop this long fills a vector, and this is about what one gathered vector costs in instructions.
_VECTOR = 16
#: A scatter with this much arithmetic gains more from vectors than it loses in taking them apart.
_WORTH_VECTORS = 24
#: More arithmetic than this takes too long to compile several times over.
_MAX_INTERLEAVED = 600
#: The rows in a strip, which is as many as a set of L1 has ways.
_STRIP = 8


def schedule_nest(nest: Nest, machine: Machine, read_once: Collection[Tensor]) -> list[Nest]:
    """Nests that compute the same, each with its `walk`. No other stage goes over the inputs that are `read_once`."""
    return [scheduled for part in with_longer_rows(nest, machine) for scheduled in _scheduled(part, machine, read_once)]


def _scheduled(nest: Nest, machine: Machine, read_once: Collection[Tensor]) -> list[Nest]:
    if not machine.is_simt and (extent := _short_extent(nest)):
        nest = scalarized(nest, nest.free_axes - 1, extent)
    nest.walk = LoopSchedule(along_reduction=_runs_along_reduction(nest))
    *copies, nest = with_consecutive_reads(nest, machine)
    parts = (part for tiled in in_register_tiles(nest, machine, read_once) for part in split_reduction(tiled, machine))
    return [with_walk(part, machine) for part in (*copies, *parts)]


def _short_extent(nest: Nest) -> int | None:
    """The extent of the last free loop, if it is so short that the loop before it should be vectorised instead."""
    extent = nest.extents[nest.free_axes - 1] if nest.free_axes else None
    if not isinstance(extent, int) or extent > MAX_RESULTS or extent * len(nest.body) > MAX_JOINED_BODY:
        return None
    if nest.collides or nest.is_running or nest.guard is not None:
        return None
    if nest.reduced and hint(nest.extents[-1]) >= _VECTOR:
        # Results that each reduce a contiguous row of their own have nothing to share.
        streams = [at for _, at in nest.reads if at.strides[-1] != 0 or at.loaded]
        is_separate = streams and all(at.strides[-1] == 1 and at.strides[nest.free_axes - 1] != 0 for at in streams)
        return None if is_separate else extent
    batch = nest.free_axes - 2
    if batch < 0 or hint(nest.extents[batch]) < _VECTOR // 2 or nest.accesses[0].at.strides[batch] != extent:
        return None
    # Along the short loop a row is one masked load, and along the batch each of its elements must be gathered.
    gathers = sum(bool(at.loaded) or at.strides[batch] not in (0, 1, *NEAR_STRIDES) for _, at in nest.reads)
    return extent if _VECTOR * gathers <= nest.arithmetic else None


def _runs_along_reduction(nest: Nest) -> bool:
    """Whether memory is more nearly contiguous along the last reduced loop than along the last other one."""
    if not nest.reduced or not nest.free_axes:
        return bool(nest.reduced)

    axes = loop_dependencies(nest.body, [at for _, at in nest.accesses])

    def gathering(position: int, axis: int) -> int:
        """The instructions that a vector of an operand takes beyond a load. Each loaded index is also clamped."""
        at = nest.accesses[position].at
        if any(axis in axes[value] for value, _ in at.loaded):
            return 4 * _VECTOR
        return _VECTOR * (at.strides[axis] not in (0, 1) and not is_reused(nest, position))

    def cost(axis: int) -> float:
        gathers = sum(gathering(position, axis) for position in range(nest.written, len(nest.accesses)))
        return (len(nest.body) + gathers) / min(hint(nest.extents[axis]), _VECTOR)

    along, across = cost(len(nest.extents) - 1), cost(nest.free_axes - 1)
    return along < across or (along == across and hint(nest.extents[-1]) >= 4 * _VECTOR)


def with_walk(nest: Nest, machine: Machine) -> Nest:
    """The nest with the rest of its `LoopSchedule` filled in, once its loops are final."""
    axes = loop_dependencies(nest.body, [at for _, at in nest.accesses])
    axis, written = lane_axis(nest), nest.accesses[0].at
    is_apart = axis is None or (written.strides[axis] != 0 and not any(axis in axes[x] for x, _ in written.loaded))
    may_meet = nest.collides and not is_apart
    axis = None if may_meet and nest.arithmetic < _WORTH_VECTORS else axis
    varying = [real_dtype(tensor.dtype) for tensor, at in nest.accesses if axis in index_dependencies(at, axes)]
    nest.walk = nest.walk._replace(
        row_axes=_row_axes(nest, machine),
        vector_axis=axis,
        stores_in_turn=may_meet,
        lanes=machine.lanes(max([float32, *varying], key=lambda dtype: dtype.itemsize)),
        interleave=1 if may_meet else _interleave(nest, machine),
        strip=_strip(nest, axis, machine),
    )
    nest.walk = nest.walk._replace(
        peeled=_borders(nest), prefetch=prefetch_for(nest, machine), lookahead=column_lookahead(nest, machine)
    )
    return nest


def _strip(nest: Nest, axis: int | None, machine: Machine) -> int | None:
    """A reduction down columns reads only a few rows side by side, so that the hardware's prefetcher can follow."""
    if machine.is_simt or nest.reduced != 1 or nest.is_running or axis != nest.free_axes - 1 or nest.guard is not None:
        return None
    if any(at.loaded for _, at in nest.accesses) or any(at.strides[-2] != 1 for _, at in nest.writes):
        return None
    columns, rows = map(hint, nest.extents[-2:])
    sizes = [tensor.dtype.itemsize for tensor, at in nest.reads if at.strides[-2] == 1 and at.strides[-1] != 0]
    return _STRIP if rows > 2 * _STRIP and rows * columns * max(sizes, default=0) > machine.l1_budget // 4 else None


def _borders(nest: Nest) -> tuple[tuple[Expression, bool], ...]:
    """The tests of position to peel: those along a long vector loop that hold for nearly all of it, or nearly none."""
    axis = nest.walk.vector_axis
    if axis is None or nest.walk.is_tiled or (extent := hint(nest.extents[axis])) < 8 * nest.walk.lanes:
        return ()
    peeled = []
    for number, at in ((n, step.detail) for n, step in enumerate(nest.body) if step.kind == "negative"):
        if not at.loaded and at.strides[axis] in (1, -1) and sum(stride != 0 for stride in at.strides) == 1:
            failing = extent - hint(-at.offset) if at.strides[axis] == 1 else hint(at.offset + 1)
            if 16 * min(failing, extent - failing) <= extent:
                peeled.append((number, 2 * failing < extent))
    return tuple(peeled)


def _row_axes(nest: Nest, machine: Machine) -> int:
    """How many loops number the rows. The last free loop stays whole within a row if that leaves enough rows."""
    free = nest.extents[: nest.free_axes]
    if nest.walk.is_tiled:
        return len(free) - 1
    if nest.collides and (separate := nest.separating_axes(nest.accesses[0], len(free) - 1)):
        return separate
    if len(free) < 2 or nest.walk.along_reduction or hint(free[-1]) > machine.l1_budget // 8:
        return len(free)
    is_small = 4 * hint(nest.cycles) < 5 * machine.dispatch_cycles
    return len(free) - (is_small or hint(product(free[:-1])) >= machine.enough_rows)


def _interleave(nest: Nest, machine: Machine) -> int:
    """How many vectors to keep in flight, to hide the latency of a reduction or of an elementary function."""
    cost = nest.arithmetic
    if cost > 100:  # the processor cannot look as far ahead as the next vector, but two take longer to compile
        return 2 if cost <= _MAX_INTERLEAVED and hint(nest.cycles) > machine.dispatch_cycles // 2 else 1
    if nest.written > 1 and not nest.reduced:
        return 1
    if nest.reduced and cost <= 12 and not nest.walk.along_reduction and any(at.loaded for _, at in nest.reads):
        return 8 if nest.written == 1 else 2  # so that each index is needed once
    vectors = 4 if (machine.vector_bytes < 64 if cost > 12 else nest.reduced) else 2
    return min(vectors, 2) if nest.written * vectors > machine.vector_registers // 3 else vectors
