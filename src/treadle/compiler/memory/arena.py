"""Where in an arena each buffer lies, so that no two that are alive together overlap."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from treadle.compiler.stages.counts import Count, Number, largest, rounded_up, typical

K = TypeVar("K", bound=Hashable)

ALIGNMENT = 64


def arrange(lifetimes: Sequence[tuple[K, Number, int, int]]) -> tuple[dict[K, Number], Number]:
    """As `pack`, for sizes that may be known only at a call.

    Packing at the example's sizes settles which buffers lie below which. Each then begins where the highest of those
    that are alive with it ends, which is safe at any size.
    """
    if not any(isinstance(nbytes, Count) for _, nbytes, _, _ in lifetimes):
        return pack(lifetimes)  # type: ignore[arg-type, return-value]
    example, _ = pack((key, max(typical(nbytes), 1), first, last) for key, nbytes, first, last in lifetimes)
    offsets: dict[K, Number] = {}
    heights: list[Number] = [0] * (1 + max(last for *_, last in lifetimes))  # how much is taken at each step
    for key, nbytes, first, last in sorted(lifetimes, key=lambda lifetime: example[lifetime[0]]):
        offsets[key] = largest(heights[first : last + 1])
        heights[first : last + 1] = [offsets[key] + rounded_up(nbytes, ALIGNMENT)] * (last + 1 - first)
    return offsets, largest(heights)


def pack(lifetimes: Iterable[tuple[K, int, int, int]]) -> tuple[dict[K, int], int]:
    """Offsets for (key, bytes, first step, last step) such that no two alive together overlap, and the total."""
    events = []
    for number, (key, nbytes, first, last) in enumerate(lifetimes):
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT
        events += [(first, False, -size, number, key), (last, True, -size, number, key)]
    offsets: dict[K, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    total = 0
    for _, is_release, negated, _, key in sorted(events):
        size = -negated
        if is_release:
            start, end = offsets[key], offsets[key] + size
            position = bisect.bisect(gaps, (start, end))
            if position < len(gaps) and gaps[position][0] == end:
                end = gaps.pop(position)[1]
            if position and gaps[position - 1][1] == start:
                position -= 1
                start = gaps.pop(position)[0]
            gaps.insert(position, (start, end))
            continue
        fitting = [(end - start, position) for position, (start, end) in enumerate(gaps) if end - start >= size]
        if fitting:
            position = min(fitting)[1]
            start, end = gaps.pop(position)
            if start + size < end:
                gaps.insert(position, (start + size, end))
        else:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == total else total
            total = start + size
        offsets[key] = start
    return offsets, total
