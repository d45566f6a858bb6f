"""Register tiling: several rows of a reduction go together, so that each vector of a shared operand is loaded once.

for i, j:                                           for i by 2, j:
    for k: d[i, j] += abs(x[i, k] - y[k, j])   ->       for k: t = y[k, j]
                                                               d[i, j] += abs(x[i, k] - t)
                                                               d[i + 1, j] += abs(x[i + 1, k] - t)
"""

from __future__ import annotations

from treadle.compiler.machine import Machine
from treadle.compiler.schedule.joining import joined
from treadle.compiler.schedule.transposition import is_reused, lane_axis
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Index
from treadle.ir.shapes.sizes import hint

#: The rows of a tile. With two vectors in flight for each, their sums take half of AVX2's registers.
_HEIGHT = 4
#: With more arithmetic than this at each point, the loads are not what takes the time.
_MAX_ARITHMETIC = 8


def in_register_tiles(nest: Nest, machine: Machine) -> list[Nest]:
    """The nest in tiles, and then one for any rows that are left over. Or else the nest as it is."""
    if (axis := _tiled_axis(nest, machine)) is None:
        return [nest]
    tiles, rest = divmod(hint(nest.extents[axis]), _HEIGHT)

    def rows(first: int, step: int, count: int) -> Nest:
        def moved(at: Index) -> Index:
            strides = tuple(stride * (step if n == axis else 1) for n, stride in enumerate(at.strides))
            return at._replace(strides=strides, offset=at.offset + at.strides[axis] * first)

        part = nest.with_indices(moved)
        part.extents = (*nest.extents[:axis], count, *nest.extents[axis + 1 :])
        return part

    tiled = joined([rows(first, _HEIGHT, tiles) for first in range(_HEIGHT)])
    return [tiled, rows(tiles * _HEIGHT, 1, rest)] if rest else [tiled]


def _tiled_axis(nest: Nest, machine: Machine) -> int | None:
    """An outer loop, each of whose steps reads the same vectors again from beyond L1, if memory is not the limit."""
    lanes = lane_axis(nest)
    is_simple = nest.written == 1 and nest.guard is None and not (nest.is_running or nest.can_fail or nest.collides)
    if machine.is_simt or lanes is None or not (nest.reduced and is_simple) or nest.arithmetic > _MAX_ARITHMETIC:
        return None
    if not all(is_reused(nest, position) for position in range(1, len(nest.accesses))):
        return None
    streams = [x for x in nest.reads if x.at.strides[lanes] == 1 and x.at.strides[-1] != 0]
    for axis, extent in enumerate(nest.extents[: min(lanes, nest.free_axes)]):
        shared = sum(hint(nest.touched(x)) * x.tensor.dtype.itemsize for x in streams if x.at.strides[axis] == 0)
        if isinstance(extent, int) and extent >= _HEIGHT * machine.enough_rows and shared > machine.l1_budget // 2:
            return axis
    return None
