"""Sorting values with no positions, whole or at a few ranks. A task is a group of whole rows, or one bucket of a row.

The values become keys, which are sorted and turned back. Values with one key are alike, so their order cannot be seen,
but for the two zeros and the many NaNs. Where a row has lossy ones, those are then copied from it in their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.compression import count_set
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode, read_sizes
from treadle.backends.cpu.routines.sorting.buckets import Cuts
from treadle.backends.cpu.routines.sorting.keys import Coding, Order
from treadle.backends.cpu.routines.sorting.quicksort import ALL_RANKS, Quicksort, Ranks
from treadle.backends.cpu.routines.sorting.runs import Run
from treadle.compiler.machine import Machine
from treadle.compiler.routines.quicksort import ValueSort
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number, larger, quotient
from treadle.ir.dtypes import SIGNED, bool_, int64


class _Sizes(NamedTuple):
    """The `Cuts` follow these, and then the `Order`."""

    rank_count: Value
    group: Value  # how many rows are turned into keys at a time
    room: Value  # the keys that fit in scratch memory


@dataclass(frozen=True)
class ValueSortCode(RoutineCode, routine=ValueSort):
    lanes: int

    @classmethod
    def describe(
        cls, stage: ValueSort, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[ValueSortCode, Sequence[Number]]:
        dtype, length = stage.target.dtype, measure(stage.length)
        fitting = quotient(machine.l1_budget // 4, larger(length * dtype.itemsize, 1))
        ranks = ALL_RANKS if stage.rank_count is None else measure(stage.rank_count)
        sizes = ranks, larger(fitting, 1) if stage.parts == 1 else 1, stage.scratch_bytes(machine) // dtype.itemsize
        cuts = length, *map(measure, stage.chunks), measure(stage.parts)
        code = cls((SIGNED[dtype.itemsize],), machine.lanes(dtype))
        return code, [*sizes, *cuts, *Order.flags(dtype, stage.descending)]

    def emit(self, entry: Entry) -> None:
        f, sort = entry.f, Quicksort(entry.f.module, self.dtypes[0], self.lanes)
        sizes, rest = read_sizes(entry, _Sizes)
        cuts, rest = read_sizes(entry._replace(sizes=rest), Cuts)
        coding = Coding(read_sizes(entry._replace(sizes=rest), Order)[0], sort.dtype, sort.lanes)
        with f.when(cuts.length > 0), f.loop(entry.begin, entry.end, sizes.group) as number:
            _Task(entry, sizes, cuts, coding, sort, number).emit()


class _Task:
    """In each of its rows, the keys from `low` to `high`, which have the ranks from `start` to before `stop`."""

    def __init__(self, entry: Entry, sizes: _Sizes, cuts: Cuts, coding: Coding, sort: Quicksort, number: Value) -> None:
        self.f, self.cuts, self.coding, self.sort = entry.f, cuts, coding, sort
        f, length, count = entry.f, cuts.length, sizes.rank_count
        self.is_selection, self.is_bucket = count.ne(ALL_RANKS), cuts.buckets > 1
        row, self.bucket = number // cuts.buckets, number % cuts.buckets
        self.rows = (entry.end - number).at_most(sizes.group)

        def operand(position: int, is_there: Value) -> Value:
            return entry.operands[is_there.select(f.constant(position), 0)]

        result, spare, values = (entry.operands[n].pointer(sort.dtype) for n in range(3))
        self.values, self.result = values + row * length, result + row * self.is_selection.select(count, length)
        self.records = cuts.record(operand(3, self.is_bucket).pointer(sort.dtype), row * cuts.chunks)[0]
        ranks = self.is_bucket.select(operand(5, self.is_selection & self.is_bucket), operand(3, self.is_selection))
        self.ranks = Ranks(ranks.pointer(int64) + row * count, count)

        self.low, self.high = self._bounds(operand(4, self.is_bucket).pointer(sort.dtype) + row * cuts.buckets)
        self.start, self.stop, is_lossy = self._totals()
        self.is_lossy = Variable(is_lossy)

        # Whole rows take turns with the spare memory of their block's first, and a bucket's is scratch memory if it
        # fits. So it stays in the cache. A selection needs twice as much, as its result has no room for a row.
        self.size = self.stop - self.start + (self.rows - 1) * length
        buffers = self.is_selection.select(f.constant(2), 1)
        spare += (self.is_bucket.select(row, entry.begin) * length + self.start) * buffers
        self.spare = entry.scratch.pointer(sort.dtype).where(self.size * buffers <= sizes.room, spare) + -self.start
        self.sorted = (self.spare + self.size).where(self.is_selection, self.result)

    def _bounds(self, splitters: Pointer) -> tuple[Value, Value]:
        """The bounds of the keys. They may cross if there are none."""
        f, bucket, coding, greatest_key = self.f, self.bucket, self.coding, self.cuts.greatest_key
        least, greatest = (f.constant(x, self.sort.dtype) for x in (self.sort.least, self.sort.greatest))
        low = f.chosen(bucket > 0, lambda: greatest_key(splitters, bucket - 1, coding) + 1, lambda: least)
        is_last = bucket.eq(self.cuts.buckets - 1)
        return low, f.chosen(is_last, lambda: greatest, lambda: greatest_key(splitters, bucket, coding))

    def _totals(self) -> tuple[Value, Value, Value]:
        """The first rank and the end of the ranks, and whether any chunk is lossy."""
        f, cuts = self.f, self.cuts
        start, stop = Variable(f.constant(0)), Variable(self.is_bucket.select(0, cuts.length))
        is_lossy = Variable(f.constant(False, bool_))
        with f.loop(0, cuts.chunks) as chunk:
            _, starts, flag = cuts.record(self.records, chunk)
            start.set(start.get() + starts[self.bucket].cast(int64))
            stop.set(stop.get() + starts[self.bucket + 1].cast(int64))
            is_lossy.set(is_lossy.get() | flag.load().ne(0))
        return start.get(), stop.get(), is_lossy.get()

    def emit(self) -> None:
        f, length, count = self.f, self.cuts.length, self.ranks.size
        with f.when((self.size > 0) & (~self.is_bucket | self.ranks.any_in(self.start, self.stop))):
            f.either(self.low.eq(self.high), self._fill, self._sort)
            with f.when(self.is_lossy.get(), rarely=True), f.loop(0, self.rows) as n:
                self._copy_ties(self.values + n * length, self.spare.where(self.is_selection, self.result) + n * length)
            with f.when(self.is_selection), f.loop(0, self.rows) as n, f.loop(n * count, (n + 1) * count) as i:
                rank = self.ranks.ranks[i]
                with f.when((rank >= self.start) & (rank < self.stop)):
                    self.result[i] = self._value_at(n * length + rank)

    def _run(self, keys: Pointer, size: Value) -> Run:
        return Run(keys, size, self.sort.lanes)

    def _fill(self) -> None:
        with self.f.when(~self.is_selection):
            self._run(self.result + self.start, self.size).fill(self.coding.bits(self.low))

    def _sort(self) -> None:
        f, length, (ranks, count) = self.f, self.cuts.length, self.ranks
        f.either(
            self.is_bucket,
            self._collect,
            lambda: self.is_lossy.set(self.coding.encode(self.values, self.spare, self.size)),
        )
        with f.loop(0, self.rows) as n:
            buffers = self.spare + n * length, self.sorted + n * length
            self.sort(*buffers, self.start, self.stop, Ranks(ranks + n * count, count))
        with f.when(~self.is_selection & ~self.coding.is_identity):
            self._run(self.result + self.start, self.size).copy(self.result + self.start, self.coding.bits)

    def _collect(self) -> None:
        """Bring the bucket's keys together from the chunks. Its pieces are short, so each fetches the next."""
        cuts, end = self.cuts, Variable(self.start)

        def piece(chunk: Value) -> Run:
            keys, starts, _ = cuts.record(self.records, chunk)
            start, stop = (starts[self.bucket + n].cast(int64) for n in (0, 1))
            return self._run(keys + start, stop - start)

        with self.f.loop(0, cuts.chunks) as chunk:
            own, following, target = piece(chunk), piece((chunk + 1).at_most(cuts.chunks - 1)), self.spare + end.get()

            def move(keys: Value, i: Value, mask: Value | None) -> None:
                (following.keys + i).prefetch()
                (target + i).store(keys, mask)

            own.each_vector(move)
            end.set(end.get() + own.size)

    def _copy_ties(self, values: Pointer, target: Pointer) -> None:
        """Put the task's zeros and NaNs at their ranks in the target, as they are in the row and in its order."""
        f, coding, row = self.f, self.coding, self._run(values, self.cuts.length)
        with f.loop(0, 2) as is_nan:
            key = is_nan.ne(0).select(coding.nan_key, coding.zero_key)
            with f.when((self.low <= key) & (key <= self.high)):
                tied, start, size = key.spread(row.lanes), Variable(self.start), Variable(self.size)

                def count(bits: Value, position: Value, mask: Value | None) -> None:
                    keys = coding.keys(bits)
                    for total, is_counted in ((start, keys < tied), (size, keys.eq(tied))):
                        total.set(total.get() + count_set(is_counted if mask is None else is_counted & mask))

                with f.when(self.low < self.high):
                    start.set(0)
                    size.set(0)
                    row.each_vector(count)
                with f.when(size.get() > 0):
                    row.compress(target + start.get(), size.get(), lambda bits: coding.keys(bits).eq(tied))

    def _value_at(self, place: Value) -> Value:
        f, coding = self.f, self.coding
        key = f.chosen(self.low.eq(self.high), lambda: self.low, lambda: self.sorted[place])
        is_copied = self.is_lossy.get() & (key.eq(coding.zero_key) | key.eq(coding.nan_key))
        return f.chosen(is_copied, lambda: self.spare[place], lambda: coding.bits(key).lane(0))
