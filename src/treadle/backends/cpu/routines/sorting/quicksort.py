"""A quicksort of signed integers, which partitions a vector at a time and ends in sorting networks.

Each partition moves a range from one of two buffers to the other, so it never waits for its own stores. The bounds of
a range's keys are known. If they meet, it is finished. If its pivots have been bad for too long, the next ones halve
the bounds. So no input takes more than `2 log2(n)` passes and one for each bit of a key, nor a deeper stack.

Given a list of ranks, it leaves alone the ranges that hold none of them, and so is a quickselect.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.sorting.networks import sorted_vectors
from treadle.backends.cpu.routines.sorting.runs import Run
from treadle.ir.dtypes import DType, int64

#: The vectors in each size of network.
_NETWORKS = (2, 4, 8, 16)
#: As a number of ranks, it asks for a whole sort.
ALL_RANKS = -1


class Ranks(NamedTuple):
    ranks: Pointer
    size: Value

    def any_in(self, start: Value, stop: Value) -> Value:
        found = Variable(self.size.eq(ALL_RANKS))
        with start.function.loop(0, self.size) as i:
            found.set(found.get() | (self.ranks[i] - start).is_within(stop - start))
        return found.get()


class _Range(NamedTuple):
    """The arguments of the recursion. The addresses are those of the whole row."""

    source: Value  # the buffer that the range is in
    other: Value
    start: Value
    stop: Value
    low: Value  # no key is less
    high: Value  # and none is greater
    patience: Value  # how many more pivots may be taken from the keys
    target: Value  # whichever of the two buffers is to hold the result
    ranks: Value
    rank_count: Value


class _Few(NamedTuple):
    source: Value
    target: Value
    size: Value


def bit_length(number: Value) -> Value:
    """The bits that an int64 takes, seen as unsigned."""
    zeros = number.function.external("llvm.ctlz.i64", number.type, [number, "i1 false"])
    return 64 - Value(number.function, zeros, int64)


class Quicksort:
    """Declares the functions in a module. Calling it emits a call of them."""

    def __init__(self, module: Module, dtype: DType, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.least, self.greatest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        self._sort_few, few = module.helper("sort_few", _Few)
        self._emit_networks(few.source.pointer(dtype), few.target.pointer(dtype), few.size, _NETWORKS)
        self._sort, whole = module.helper("quicksort", _Range)
        self._emit_recursion(self._sort, whole)

    def __call__(self, source: Pointer, target: Pointer, start: Value, stop: Value, ranks: Ranks | None = None) -> None:
        """Sort a range of `source` into the same range of `target`, and spoil the source.

        With `ranks`, only those places of the target are sure to be right.
        """
        f, run = source.function, Run(source + start, stop - start, self.lanes)

        def recurse() -> None:
            bounds = self.least, self.greatest, 2 * bit_length(run.size)
            f.call(self._sort, source, target, start, stop, *bounds, target, *(ranks or (0, ALL_RANKS)))

        f.either(
            self._is_few(run.size),
            lambda: f.call(self._sort_few, run.keys, target + start, run.size),
            lambda: f.either(run.is_ordered(), lambda: run.copy(target + start), recurse),
        )

    def _is_few(self, size: Value) -> Value:
        return size <= _NETWORKS[-1] * self.lanes

    def _emit_recursion(self, f: Function, at: _Range) -> None:
        source, other, target = (x.pointer(self.dtype) + at.start for x in (at.source, at.other, at.target))
        run = Run(source, size := at.stop - at.start, self.lanes)
        with f.when(~Ranks(at.ranks.pointer(int64), at.rank_count).any_in(at.start, at.stop)):
            f.ret()
        with f.when(self._is_few(size)):
            f.ret(f.call(self._sort_few, source, target, size))

        low, high = Variable(at.low.cast(self.dtype)), Variable(at.high.cast(self.dtype))
        step = size // 9
        medians = [_median(*(source[(step >> 1) + step * (i + j)] for j in (0, 3, 6))) for i in range(3)]
        with f.when(medians[0].eq(medians[1]) & medians[1].eq(medians[2])):  # the keys may all be equal
            for bound, found in zip((low, high), run.extremes()):
                bound.set(found)
        with f.when(low.get().eq(high.get())):
            with f.when(at.source.ne(at.target)):
                run._replace(keys=target).fill(low.get())
            f.ret()

        middle = (low.get() & high.get()) + ((low.get() ^ high.get()) >> 1)
        pivot = (at.patience > 0).select(_median(*medians).at_most(high.get() - 1), middle)
        cut = at.start + run.partition(other, pivot)
        moved = at._replace(source=at.other, other=at.source, patience=at.patience - 1)
        f.call(self._sort, *moved._replace(stop=cut, low=low.get().cast(int64), high=pivot.cast(int64)))
        f.call(self._sort, *moved._replace(start=cut, low=pivot.cast(int64) + 1, high=high.get().cast(int64)))

    def _emit_networks(self, source: Pointer, target: Pointer, size: Value, counts: Sequence[int]) -> None:
        """Sort by the least network that holds the keys."""
        count, *larger = counts
        network = partial(self._by_masks if count == _NETWORKS[0] else self._by_overlaps, source, target, size, count)
        if larger:
            others = partial(self._emit_networks, source, target, size, larger)
            source.function.either(size <= count * self.lanes, network, others)
        else:
            network()

    def _by_masks(self, source: Pointer, target: Pointer, size: Value, count: int) -> None:
        masks = {i: (size - i).first_lanes(self.lanes) for i in range(0, count * self.lanes, self.lanes)}
        vectors = [mask.select((source + i).load(self.lanes, mask), self.greatest) for i, mask in masks.items()]
        for (i, mask), vector in zip(masks.items(), sorted_vectors(vectors)):
            (target + i).store(vector, mask)

    def _by_overlaps(self, source: Pointer, target: Pointer, size: Value, count: int) -> None:
        """Sort keys that fill over half of the vectors. One that would pass the end is moved back to end there."""
        f, lanes, last = source.function, self.lanes, size - self.lanes
        starts, half = range(0, count * lanes, lanes), count // 2
        places = [*starts[:half], *(last.at_most(i) for i in starts[half:])]
        vectors = [(source + place).load(lanes) for place in places]
        numbers = Value.lane_numbers(f, lanes, self.dtype) + last.cast(self.dtype)
        for n in range(half, count):  # a key that an earlier vector has gives way to padding
            vectors[n] = (numbers < starts[n]).select(self.greatest, vectors[n])
        whole = f.array(self.dtype, count * lanes)
        for n, vector in enumerate(sorted_vectors(vectors)):
            (target + places[n]).store(vector)
            if n >= half - 1:
                (whole + starts[n]).store(vector)
        (target + last).store((whole + last).load(lanes))


def _median(a: Value, b: Value, c: Value) -> Value:
    return a.at_most(b).at_least(a.at_least(b).at_most(c))
