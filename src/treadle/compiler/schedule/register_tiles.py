"""Register tiling: several rows of a reduction go together, so that each vector of a shared operand is loaded once.

for i, j:                                           for i by 2, j:
    for k: d[i, j] += abs(x[i, k] - y[k, j])   ->       for k: t = y[k, j]
                                                               d[i, j] += abs(x[i, k] - t)
                                                               d[i + 1, j] += abs(x[i + 1, k] - t)

In the product of a matrix and a vector, the rows of a tile are a quarter of the matrix apart, because memory serves
four long streams more quickly than one.
"""

from __future__ import annotations

from collections.abc import Collection

from treadle.compiler.machine import Machine
from treadle.compiler.schedule.joining import joined
from treadle.compiler.schedule.transposition import is_reused, lane_axis
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Index, Tensor
from treadle.ir.shapes.sizes import hint

#: The rows of a tile. With two vectors in flight for each, their sums take half of AVX2's registers.
_HEIGHT = 4
#: With more arithmetic than this at each point, the loads are not what takes the time.
_MAX_ARITHMETIC = 8
#: Shorter rows than this spend their time in adding up lanes.
_MIN_ROW_BYTES = 512


def in_register_tiles(nest: Nest, machine: Machine, read_once: Collection[Tensor]) -> list[Nest]:
    """The nest in tiles, and then one for any rows that are left over. Or else the nest as it is."""
    is_streamed = _streams_a_matrix(nest, machine, read_once)
    if (axis := 0 if is_streamed else _tiled_axis(nest, machine)) is None:
        return [nest]
    tiles, rest = divmod(hint(nest.extents[axis]), _HEIGHT)

    def rows(first: int, step: int, count: int) -> Nest:
        def moved(at: Index) -> Index:
            strides = tuple(stride * (step if n == axis else 1) for n, stride in enumerate(at.strides))
            return at._replace(strides=strides, offset=at.offset + at.strides[axis] * first)

        part = nest.with_indices(moved)
        part.extents = (*nest.extents[:axis], count, *nest.extents[axis + 1 :])
        return part

    tiled = joined([rows(n * tiles, 1, tiles) if is_streamed else rows(n, _HEIGHT, tiles) for n in range(_HEIGHT)])
    return [tiled, rows(tiles * _HEIGHT, 1, rest)] if rest else [tiled]


def _is_simple(nest: Nest, machine: Machine) -> bool:
    is_plain = nest.written == 1 and nest.guard is None and not (nest.is_running or nest.can_fail or nest.collides)
    return not machine.is_simt and bool(nest.reduced) and is_plain and nest.arithmetic <= _MAX_ARITHMETIC


def _streams_a_matrix(nest: Nest, machine: Machine, read_once: Collection[Tensor]) -> bool:
    """Whether it multiplies a vector by a large matrix, which no other stage could read while it is in the cache."""
    if not (_is_simple(nest, machine) and len(nest.extents) == 2 and nest.free_axes == lane_axis(nest) == 1):
        return False
    rows, length = nest.extents
    if not isinstance(rows, int) or rows < _HEIGHT * machine.enough_rows or any(at.loaded for _, at in nest.accesses):
        return False
    sizes = [hint(length) * x.dtype.itemsize for x, at in nest.reads if x in read_once and at.strides == (length, 1)]
    has_vector = any(at.strides == (0, 1) for _, at in nest.reads)
    return has_vector and len(sizes) == 1 and sizes[0] >= _MIN_ROW_BYTES and sizes[0] * rows >= machine.l2_bytes // 4


def _tiled_axis(nest: Nest, machine: Machine) -> int | None:
    """An outer loop, each of whose steps reads the same vectors again from beyond L1, if memory is not the limit."""
    lanes = lane_axis(nest)
    if lanes is None or not _is_simple(nest, machine):
        return None
    if not all(is_reused(nest, position) for position in range(1, len(nest.accesses))):
        return None
    streams = [x for x in nest.reads if x.at.strides[lanes] == 1 and x.at.strides[-1] != 0]
    for axis, extent in enumerate(nest.extents[: min(lanes, nest.free_axes)]):
        shared = sum(hint(nest.touched(x)) * x.tensor.dtype.itemsize for x in streams if x.at.strides[axis] == 0)
        if isinstance(extent, int) and extent >= _HEIGHT * machine.enough_rows and shared > machine.l1_budget // 2:
            return axis
    return None
