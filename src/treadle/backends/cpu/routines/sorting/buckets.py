"""Ordering each chunk of a long row by bucket, in the cache, with one partition for each splitter.

A chunk's record holds its keys, then where each bucket starts and the last ends, and then whether a key is lossy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Function, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode, read_sizes
from treadle.backends.cpu.routines.sorting.keys import Coding, Order
from treadle.backends.cpu.routines.sorting.quicksort import bit_length
from treadle.backends.cpu.routines.sorting.runs import PARTITION_VECTORS, Run
from treadle.compiler.machine import Machine
from treadle.compiler.routines.quicksort import MAX_BUCKETS, Distribution, record_size
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import SIGNED, DType, int64


class Cuts(NamedTuple):
    """How a row is cut up: into chunks by position, and into buckets by value."""

    length: Value
    chunks: Value
    chunk: Value  # the keys in each but the last
    buckets: Value

    def record(self, records: Pointer, number: Value) -> tuple[Pointer, Pointer, Pointer]:
        """A chunk's keys, the starts of its buckets, and its flag."""
        keys = records + number * record_size(self.chunk, self.buckets)
        return keys, keys + self.chunk, keys + (self.chunk + self.buckets + 1)

    def greatest_key(self, splitters: Pointer, bucket: Value, coding: Coding) -> Value:
        """The bound of any bucket but the last. A key that repeats among the splitters gets a bucket to itself."""
        own, following = (coding.keys(splitters[bucket + n]).lane(0) for n in (0, 1))
        repeats = own.eq(following) & (bucket < self.buckets - 2) & own.ne(int(np.iinfo(own.dtype).min))
        return repeats.select(own - 1, own)


class _Range(NamedTuple):
    """The arguments of the recursion, which orders a range of a chunk whose keys belong to some of the buckets."""

    source: Value  # the buffer that the range is in
    other: Value
    start: Value
    stop: Value
    low: Value  # no key is less
    high: Value  # and none is greater
    first: Value  # the buckets
    last: Value
    target: Value  # whichever of the two buffers is the record
    pivots: Value
    starts: Value


@dataclass(frozen=True)
class DistributionCode(RoutineCode, routine=Distribution):
    lanes: int

    @classmethod
    def describe(
        cls, stage: Distribution, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[DistributionCode, Sequence[Number]]:
        node, dtype = stage.nodes[0], stage.target.dtype
        (x, splitters), (chunk, descending) = node.inputs, node.attrs
        cuts = map(measure, (stage.length, stage.parts, chunk, splitters.shape[-1]))
        return cls((SIGNED[dtype.itemsize],) * 3, machine.lanes(dtype)), [*cuts, *Order.flags(x.dtype, descending)]

    def emit(self, entry: Entry) -> None:
        f, dtype, (records, values, splitters) = entry.f, self.dtypes[0], self.pointers(entry)
        cuts, others = read_sizes(entry, Cuts)
        coding = Coding(read_sizes(entry._replace(sizes=others), Order)[0], dtype, self.lanes)
        recursion, parameters = f.module.helper("distribute", _Range)
        self._emit_recursion(recursion, parameters, dtype)

        pivots, scratch = f.array(dtype, MAX_BUCKETS), entry.scratch.pointer(dtype)
        ends_in_other = (bit_length(cuts.buckets - 1) & 1).ne(0)  # after a partition at each level
        with f.loop(entry.begin, entry.end) as task:
            row, start = task // cuts.chunks, task % cuts.chunks * cuts.chunk
            size, (keys, starts, flag) = (cuts.length - start).at_most(cuts.chunk), cuts.record(records, task)
            with f.loop(0, cuts.buckets - 1) as bucket:
                pivots[bucket] = cuts.greatest_key(splitters + row * cuts.buckets, bucket, coding)
            source, other = scratch.where(ends_in_other, keys), keys.where(ends_in_other, scratch)
            flag.store(coding.encode(values + (row * cuts.length + start), source, size).cast(dtype))
            starts[cuts.buckets] = size.cast(dtype)
            run, limits = Run(source, size, self.lanes), (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
            whole = source, other, 0, size, *limits, 0, cuts.buckets - 1, keys, pivots, starts
            f.either(
                run.is_ordered(),
                lambda: _cut_ordered(run, pivots, cuts.buckets, keys, starts),
                lambda: f.call(recursion, *whole),
            )

    def _emit_recursion(self, f: Function, at: _Range, dtype: DType) -> None:
        source, other, target = (x.pointer(dtype) + at.start for x in (at.source, at.other, at.target))
        run = Run(source, at.stop - at.start, self.lanes)
        with f.when(at.first.eq(at.last)):
            at.starts.pointer(dtype)[at.first] = at.start.cast(dtype)
            with f.when(at.source.ne(at.target)):
                run.copy(target)
            f.ret()

        middle = (at.first + at.last) >> 1
        pivot = at.pivots.pointer(dtype)[middle]
        bound = pivot.cast(int64)
        is_split = (at.low <= bound) & (bound < at.high)
        below = Variable((bound < at.low).select(0, run.size))
        with f.when(is_split):
            is_long = run.size >= PARTITION_VECTORS * self.lanes
            below.set(f.chosen(is_long, lambda: run.partition(other, pivot), lambda: _one_by_one(run, other, pivot)))
        cut = at.start + below.get()
        moved = at._replace(source=is_split.select(at.other, at.source), other=is_split.select(at.source, at.other))
        f.call(f, *moved._replace(stop=cut, high=at.high.at_most(bound), last=middle))
        f.call(f, *moved._replace(start=cut, low=is_split.select(bound + 1, at.low), first=middle + 1))


def _cut_ordered(run: Run, pivots: Pointer, buckets: Value, target: Pointer, starts: Pointer) -> None:
    """Find the buckets in a chunk that is in order already, by bisection. It stays so, and so may they."""
    f = buckets.function
    starts[0], low = 0, Variable(f.constant(0))
    with f.loop(1, buckets) as bucket:
        high = Variable(run.size)
        with f.repeat(lambda: low.get() < high.get()):
            middle = (low.get() + high.get()) >> 1
            is_above = run.keys[middle] > pivots[bucket - 1]
            low.set(is_above.select(low.get(), middle + 1))
            high.set(is_above.select(middle, high.get()))
        starts[bucket] = low.get().cast(starts.dtype)
    with f.when(run.keys.address().ne(target.address())):
        run.copy(target)


def _one_by_one(run: Run, target: Pointer, pivot: Value) -> Value:
    """`Run.partition`, for a few keys."""
    below = Variable(pivot.function.constant(0))
    with pivot.function.loop(0, run.size) as i:
        key, count = run.keys[i], below.get()
        target[(key > pivot).select(run.size - 1 - (i - count), count)] = key
        below.set(count + (key <= pivot).cast(int64))
    return below.get()
