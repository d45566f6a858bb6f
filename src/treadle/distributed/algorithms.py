"""The collectives, on NumPy arrays.

MPI only moves bytes. Sums are taken here, in the order of the ranks, so their bits depend on neither the rank
that holds them, the size of the array nor the MPI library.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from treadle.distributed.world import World
from treadle.ir.dtypes import DType, float32, is_float
from treadle.ir.graph.node import NDArray

#: The most that one call to MPI receives. It bounds the scratch memory, and keeps counts within a C int.
_PIECE_BYTES = 4 << 20
#: Arrays up to this size travel together, since a message would cost more than copying them.
_SMALL_BYTES = 64 << 10


def _pieces(flat: NDArray, copies: int = 1) -> Iterator[slice]:
    """Parts of the last axis, of which so many copies fit in a piece."""
    step = max(_PIECE_BYTES // (copies * flat.itemsize), 1)
    return (slice(start, start + step) for start in range(0, flat.shape[-1], step))


def _gathered(world: World, piece: NDArray) -> NDArray:
    rows = np.empty((world.size, piece.size), piece.dtype)
    world.gather(piece, rows)
    return rows


def _add_rows(rows: NDArray, total: NDArray, divisor: int) -> None:
    is_narrow = is_float(rows.dtype) and rows.itemsize < 4
    running = np.empty(total.shape, float32) if is_narrow else total
    np.add(rows[0], rows[1], out=running, dtype=running.dtype)
    for row in rows[2:]:
        running += row
    if divisor != 1:
        running /= divisor
    if is_narrow:
        total[...] = running


def _add_own_column(world: World, columns: NDArray, total: NDArray, divisor: int) -> None:
    """Sum, over the ranks, the row that each holds for this one."""
    rows = np.empty(columns.shape, columns.dtype)
    world.transpose(np.ascontiguousarray(columns), rows)
    _add_rows(rows, total, divisor)


def _summed(world: World, flat: NDArray, divisor: int) -> NDArray:
    """All-reduce, as a reduce-scatter and an all-gather. Every rank sums whatever is too short to divide."""
    total = np.empty_like(flat)
    is_short = world.size * flat.nbytes <= 2 * _SMALL_BYTES
    shared = 0 if is_short else flat.size // world.size * world.size
    step = max(_PIECE_BYTES // (world.size * flat.itemsize), 1) * world.size
    for start in range(0, shared, step):
        columns, rows = (x[start : min(start + step, shared)].reshape(world.size, -1) for x in (flat, total))
        own = np.empty_like(columns[0])
        _add_own_column(world, columns, own, divisor)
        world.gather(own, rows)
    if shared < flat.size:
        _add_rows(_gathered(world, flat[shared:]), total[shared:], divisor)
    return total


def _packed(arrays: Sequence[NDArray], exchange: Callable[[NDArray], NDArray]) -> list[NDArray]:
    """Apply an exchange that keeps a flat array's shape, to the small arrays of each dtype all at once."""
    packs: dict[DType | int, list[int]] = {}
    for position, x in enumerate(arrays):
        packs.setdefault(x.dtype if x.nbytes <= _SMALL_BYTES else position, []).append(position)
    results = list(arrays)
    for positions in packs.values():
        parts = [arrays[position].ravel() for position in positions]
        rest = exchange(np.concatenate(parts) if len(parts) > 1 else parts[0])
        for position, part in zip(positions, parts):
            results[position], rest = rest[: part.size].reshape(arrays[position].shape), rest[part.size :]
    return results


def all_sum(world: World, arrays: Sequence[NDArray], root: None) -> list[NDArray]:
    return _packed(arrays, lambda flat: _summed(world, flat, 1))


def all_mean(world: World, arrays: Sequence[NDArray], root: None) -> list[NDArray]:
    return _packed(arrays, lambda flat: _summed(world, flat, world.size))


def sum_to_root(world: World, arrays: Sequence[NDArray], root: int) -> list[NDArray]:
    """The sum on the root, and zeros on the other ranks."""
    return [total if world.rank == root else np.zeros_like(total) for total in all_sum(world, arrays, None)]


def broadcast(world: World, arrays: Sequence[NDArray], root: int) -> list[NDArray]:
    def spread(flat: NDArray) -> NDArray:
        copy = flat.copy() if world.rank == root else np.empty_like(flat)
        for piece in _pieces(copy):
            world.spread(copy[piece], root)
        return copy

    return _packed(arrays, spread)


def all_gather(world: World, arrays: Sequence[NDArray], root: None) -> list[NDArray]:
    def joined(x: NDArray) -> NDArray:
        flat, rows = x.ravel(), np.empty((world.size, x.size), x.dtype)
        for piece in _pieces(flat, world.size):
            rows[:, piece] = _gathered(world, flat[piece])
        return rows.reshape(world.size * len(x), *x.shape[1:])

    return list(map(joined, arrays))


def reduce_scatter(world: World, arrays: Sequence[NDArray], root: None) -> list[NDArray]:
    def own_part(x: NDArray) -> NDArray:
        columns = x.reshape(world.size, x.size // world.size)
        total = np.empty(columns.shape[1], x.dtype)
        for piece in _pieces(columns, world.size):
            _add_own_column(world, columns[:, piece], total[piece], 1)
        return total.reshape(len(x) // world.size, *x.shape[1:])

    return list(map(own_part, arrays))
