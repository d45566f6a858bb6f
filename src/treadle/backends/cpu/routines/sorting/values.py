"""Sorting values with no positions, whole or at a few ranks.

The values become signed keys, which are sorted and turned back. Equal keys are alike, so the order among them cannot be
seen, but for the two zeros and the many NaNs. Where a row has unusual ones, they are copied from it in their order.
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
from treadle.backends.cpu.routines.sorting.quicksort import ALL_RANKS, Quicksort
from treadle.backends.cpu.routines.sorting.shares import Row, Share
from treadle.compiler.machine import Machine
from treadle.compiler.routines.quicksort import SortValues
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number, larger, less, quotient, select
from treadle.ir.dtypes import KIND, SIGNED, DType, int64


class _Sizes(NamedTuple):
    length: Value
    rank_count: Value
    parts: Value  # the tasks in a row
    samples: Value  # or 0, to take rows whole
    group: Value  # how many rows are turned into keys at a time
    is_float: Value
    is_unsigned: Value
    descending: Value


class _Coding:
    """From the bits of values to keys that sort as the values should, and back. Masks make one code serve each dtype.

    Both zeros have the key of 0.0, and every NaN has that of the usual one.
    """

    def __init__(self, sizes: _Sizes, dtype: DType, lanes: int) -> None:
        floats, unsigned, descending = (-x.cast(dtype) for x in (sizes.is_float, sizes.is_unsigned, sizes.descending))
        self._sign = int(np.iinfo(dtype).min)
        infinity, self._nan = map(int, np.array([np.inf, np.nan], f"f{dtype.itemsize}").view(dtype))
        largest = sizes.is_float.ne(0).select(floats.literal(infinity), ~self._sign)
        flip = (unsigned & self._sign) ^ descending
        masks = floats, ~(floats & self._sign), largest, flip
        self._floats, self._magnitude, self._largest, self._flip = (x.spread(lanes) for x in masks)
        self.is_identity, self.zero_key, self.nan_key = (floats | flip).eq(0), flip, flip ^ self._nan

    def key(self, bits: Value) -> Value:
        magnitude, negative = bits & self._magnitude, self._negative(bits)
        return (magnitude > self._largest).select(self._nan, (magnitude ^ negative) - negative) ^ self._flip

    def bits(self, keys: Value) -> Value:
        signed = keys ^ self._flip
        negative = self._negative(signed)
        return ((signed ^ negative) - negative) | (negative & self._sign)

    def lost(self, bits: Value, keys: Value) -> Value:
        """Not zero if the keys would not give the bits back. Only a negative key should differ from its bits."""
        signed = keys ^ self._flip
        return (signed < 0).select(0, signed ^ bits)

    def _negative(self, bits: Value) -> Value:
        return -(bits < 0).cast(bits.dtype) & self._floats


@dataclass(frozen=True)
class SortValuesCode(RoutineCode, routine=SortValues):
    lanes: int

    @classmethod
    def describe(
        cls, stage: SortValues, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[SortValuesCode, Sequence[Number]]:
        dtype, length, parts = stage.target.dtype, measure(stage.length), blocking.detail or 1
        fitting = quotient(machine.l1_budget // 4, larger(length * dtype.itemsize, 1))
        is_sampled = less(1, parts)
        if stage.rank_count is not None:
            is_sampled = larger(is_sampled, less(fitting, 1))
        ranks = ALL_RANKS if stage.rank_count is None else measure(stage.rank_count)
        samples, group = is_sampled * stage.samples(measure), select(is_sampled, 1, larger(fitting, 1))
        flags = KIND[dtype] == "f", KIND[dtype] == "u", stage.descending
        keys = SIGNED[dtype.itemsize]
        return cls((keys,), machine.lanes(keys)), [length, ranks, parts, samples, group, *map(int, flags)]

    def emit(self, entry: Entry) -> None:
        f, (sizes, _) = entry.f, read_sizes(entry, _Sizes)
        sort = Quicksort(f.module, self.dtypes[0], self.lanes)
        with f.when(sizes.length > 0), f.loop(entry.begin, entry.end, sizes.group) as number:
            _Task(entry, sizes, sort, number).emit()


class _Task:
    """One share of a row, or else a group of whole rows."""

    def __init__(self, entry: Entry, sizes: _Sizes, sort: Quicksort, number: Value) -> None:
        self.f: Function = entry.f
        self.sizes, self.sort, self.coding = sizes, sort, _Coding(sizes, sort.dtype, sort.lanes)
        first, self.part = number // sizes.parts, number % sizes.parts
        self.rows = (entry.end - number).at_most(sizes.group)
        self.is_selection = sizes.rank_count.ne(ALL_RANKS)

        result, spare, values = (entry.operands[n].pointer(sort.dtype) for n in range(3))
        self.values = values + first * sizes.length
        self.result = result + first * self.is_selection.select(sizes.rank_count, sizes.length)
        # The rows of a block take turns with the first one's spare memory, which stays in the cache.
        owner = (sizes.parts > 1).select(first, entry.begin)
        self.spare = spare + owner * self.is_selection.select(2 * sizes.length, sizes.length)
        self.sorted = (self.spare + self.rows * sizes.length).where(self.is_selection, self.result)
        self.ranks = entry.operands[self.is_selection.select(3, self.f.constant(0))].pointer(int64)
        self.ranks += first * sizes.rank_count
        self.lost = Variable(self.f.constant(0, sort.dtype).spread(sort.lanes))

    def _row(self, number: Value | int = 0) -> Row:
        return Row(self.values + self.sizes.length * number, self.sizes.length, self.sort, self.coding.key)

    def emit(self) -> None:
        f, sizes = self.f, self.sizes
        is_done = (self.rows * sizes.length).eq(sizes.length) & ~self.is_selection
        f.either(f.chosen(is_done, self._row().is_ordered, lambda: is_done), self._copy_part, self._sort)

    def _copy_part(self) -> None:
        start, stop = (self.sizes.length * n // self.sizes.parts for n in (self.part, self.part + 1))
        part = Row(self.values + start, stop - start, self.sort)
        part.each_vector(lambda bits, i, mask: (self.result + (start + i)).store(bits, mask))

    def _sort(self) -> None:
        f, length, count = self.f, self.sizes.length, self.sizes.rank_count
        share = self._row().whole.unless(self.sizes.samples > 0, self._take_share)
        with f.when(self.sizes.samples.eq(0)):
            self._take_rows()
        is_lossy = self.lost.get().ne(0).any()
        with f.loop(0, self.rows) as n:
            buffers = self.spare + n * length, self.sorted + n * length
            self.sort(*buffers, share.start, share.stop, self.ranks + n * count, count)
        with f.when(~self.is_selection & ~self.coding.is_identity):
            keys = Row(self.result + share.start, share.stop - share.start + (self.rows - 1) * length, self.sort)
            keys.each_vector(lambda x, i, mask: (keys.elements + i).store(self.coding.bits(x), mask))
        with f.when(is_lossy, rarely=True), f.loop(0, self.rows) as n:
            self._copy_ties(self._row(n), share, self.spare.where(self.is_selection, self.result) + n * length)
        with f.when(self.is_selection), f.loop(0, self.rows) as n, f.loop(n * count, (n + 1) * count) as i:
            rank = self.ranks[i]
            with f.when((rank >= share.start) & (rank < share.stop)):
                self.result[i] = self._value_at(n * length + rank, is_lossy)

    def _noted(self, bits: Value, keys: Value) -> Value:
        self.lost.set(self.lost.get() | self.coding.lost(bits, keys))
        return keys

    def _take_rows(self) -> None:
        rows = Row(self.values, self.rows * self.sizes.length, self.sort)
        rows.each_vector(lambda x, i, mask: (self.spare + i).store(self._noted(x, self.coding.key(x)), mask))

    def _take_share(self) -> Share:
        f, sizes, row = self.f, self.sizes, self._row()
        end = sizes.length - 1
        first, last = Variable(self.is_selection.select(end, 0)), Variable(self.is_selection.select(0, end))
        with f.loop(0, sizes.rank_count) as i:
            rank = self.ranks[i].at_least(0).at_most(end)
            first.set(first.get().at_most(rank))
            last.set(last.get().at_least(rank))
        share = row.share(sizes.samples, self.part, sizes.parts, first.get().at_most(last.get()), last.get())
        row.copy(share, self.spare, lambda bits, keys, _: self._noted(bits, keys))
        return share

    def _copy_ties(self, row: Row, share: Share, target: Pointer) -> None:
        """Put the share's zeros and NaNs at their ranks in the target, as they are and in their order."""
        with self.f.loop(0, 2) as is_nan:
            key = is_nan.ne(0).select(self.coding.nan_key, self.coding.zero_key)
            with self.f.when((share.low <= key) & (key <= share.high)):
                ties = row.between(key, key)
                with self.f.when(ties.start < ties.stop):
                    row.copy(ties, target, lambda bits, keys, _: bits)

    def _value_at(self, place: Value, is_lossy: Value) -> Value:
        key = self.sorted[place]
        is_copied = is_lossy & (key.eq(self.coding.zero_key) | key.eq(self.coding.nan_key))
        return self.f.chosen(is_copied, lambda: self.spare[place], lambda: self.coding.bits(key).lane(0))
