"""Sorting networks on keys in vector registers.

The vectors are the rows of a matrix, whose keys are numbered down its columns. Sorting each column then compares whole
vectors, and so does most of each bitonic merge of the columns. One transposition at the end puts the keys in order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle.backends.cpu.llvm.shuffles import interleaved, transposed
from treadle.backends.cpu.llvm.values import Value


def sorted_vectors(vectors: Sequence[Value]) -> list[Value]:
    """The keys of 2, 4, 8 or more vectors, in ascending order from the first lane of the first."""
    rows, count, lanes = list(vectors), len(vectors), vectors[0].lanes
    for i, j in _odd_even_merge_sort(count):
        rows[i], rows[j] = _ordered(rows[i], rows[j])
    for width in _halvings(lanes)[-2::-1]:  # the columns in each run that this merge makes
        for i in range(count // 2):
            rows[i], rows[-1 - i] = _mirrored(rows[i], rows[-1 - i], width)
        for distance in _halvings(width // 4):
            for i in range(0, count, 2):
                rows[i : i + 2] = _exchanged(*_ordered(*_exchanged(rows[i], rows[i + 1], distance)), distance)
        for distance in _halvings(count // 2):
            for i in (i for i in range(count) if not i & distance):
                rows[i], rows[i + distance] = _ordered(rows[i], rows[i + distance])
    if count < lanes:
        return interleaved(rows)
    squares = [transposed(rows[i : i + lanes]) for i in range(0, count, lanes)]
    return [square[column] for column in range(lanes) for square in squares]


def _halvings(start: int) -> list[int]:
    return [start >> shift for shift in range(start.bit_length())]


def _odd_even_merge_sort(count: int) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's network."""
    for run in _halvings(count // 2)[::-1]:
        for distance in _halvings(run):
            for first in range(distance % run, count - distance, 2 * distance):
                for i in range(first, first + distance):
                    if i // (2 * run) == (i + distance) // (2 * run):
                        yield i, i + distance


def _ordered(first: Value, second: Value) -> tuple[Value, Value]:
    """The lesser and the greater in each lane."""
    is_swapped = first > second
    return is_swapped.select(second, first), is_swapped.select(first, second)


def _mirrored(first: Value, second: Value, width: int) -> tuple[Value, Value]:
    """The first step of a merge: order each key with its mirror image in a run of `width` columns."""
    lanes = range(first.lanes)
    mirror = [lane ^ (width - 1) for lane in lanes]
    low, high = _ordered(first, second.shuffle(second, mirror))
    blend = [lane + first.lanes * bool(lane & width // 2) for lane in lanes]
    return low.shuffle(high, blend), high.shuffle(low, [blend[lane] for lane in mirror])


def _exchanged(first: Value, second: Value, distance: int) -> tuple[Value, Value]:
    """Bring the lanes that are `distance` apart into the same lane of two vectors. Doing it again undoes it."""
    lanes = first.lanes
    low = [lane + lanes - distance if lane & distance else lane for lane in range(lanes)]
    return first.shuffle(second, low), first.shuffle(second, [lane + distance for lane in low])
