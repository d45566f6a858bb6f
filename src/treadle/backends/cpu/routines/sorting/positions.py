"""A stable argsort of int64 keys, as a sort of words that hold a key above its position.

A key is counted from the least in its share. If it is still too long for the word, its low bits are left out, and each
run of words that agree without them is then sorted by them. Such runs are rare, and at worst they double the work.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode, read_sizes
from treadle.backends.cpu.routines.sorting.quicksort import Quicksort, bit_length
from treadle.backends.cpu.routines.sorting.shares import Row, Share
from treadle.compiler.machine import Machine
from treadle.compiler.routines.quicksort import SortPositions
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import bool_, int64, uint64


class _Sizes(NamedTuple):
    length: Value
    parts: Value  # the tasks in a row
    samples: Value


@dataclass(frozen=True)
class SortPositionsCode(RoutineCode, routine=SortPositions):
    lanes: int

    @classmethod
    def describe(
        cls, stage: SortPositions, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[SortPositionsCode, Sequence[Number]]:
        sizes = [measure(stage.length), blocking.detail or 1, stage.samples(measure)]
        return cls((int64,) * 3, machine.lanes(int64)), sizes

    def emit(self, entry: Entry) -> None:
        f, (sizes, _), (positions, spare, keys) = entry.f, read_sizes(entry, _Sizes), self.pointers(entry)
        sort, length, parts = Quicksort(f.module, int64, self.lanes), sizes.length, sizes.parts
        with f.when(length > 0), f.loop(entry.begin, entry.end) as task:
            number, part = task // parts, task % parts
            row, target = Row(keys + number * length, length, sort), positions + number * length

            def keep() -> None:
                with f.loop(length * part // parts, length * (part + 1) // parts) as i:
                    target[i] = i

            def reorder() -> None:
                share = row.whole.unless(parts > 1, lambda: row.share(sizes.samples, part, parts, 0, length - 1))
                _sort_share(row, share, spare + (parts > 1).select(number, entry.begin) * length, target)

            f.either(row.is_ordered(), keep, reorder)


class _Words:
    """The layout of a share's words."""

    def __init__(self, row: Row, share: Share) -> None:
        low, high = (Variable(row.elements[0].spread(row.sort.lanes)) for _ in range(2))

        def bound(keys: Value, position: Value, mask: Value | None) -> None:
            keys = keys if mask is None else mask.select(keys, row.elements[0])
            low.set(low.get().at_most(keys))
            high.set(high.get().at_least(keys))

        row.each_vector(bound)
        self.least = low.get().folded(Value.at_most).at_least(share.low)
        spread = high.get().folded(Value.at_least).at_most(share.high) - self.least
        self.position_bits = bit_length(row.length - 1)
        self.dropped_bits = (bit_length(spread) + self.position_bits - 64).at_least(0)

    def of_high_bits(self, keys: Value, positions: Value) -> Value:
        return self._joined(((keys - self.least).cast(uint64) >> self.dropped_bits.cast(uint64)).cast(int64), positions)

    def of_low_bits(self, keys: Value, positions: Value) -> Value:
        return self._joined(_lowest(keys - self.least, self.dropped_bits), positions)

    def position(self, words: Value) -> Value:
        return _lowest(words, self.position_bits)

    def agree(self, first: Value, second: Value) -> Value:
        return ((first ^ second) >> self.position_bits).eq(0)

    def _joined(self, bits: Value, positions: Value) -> Value:
        return ((bits << self.position_bits) | positions) ^ -(1 << 63)


def _lowest(numbers: Value, bits: Value) -> Value:
    return numbers & ((bits.literal(1) << bits) - 1)


def _sort_share(row: Row, share: Share, spare: Pointer, target: Pointer) -> None:
    f, words, numbers = spare.function, _Words(row, share), Value.lane_numbers(spare.function, row.sort.lanes)
    row.copy(share, spare, lambda _, keys, first: words.of_high_bits(keys, numbers + first))
    row.sort(spare, target, share.start, share.stop)
    with f.when(words.dropped_bits > 0):
        _sort_runs(row, share, words, spare, target)
    found = Row(target + share.start, share.stop - share.start, row.sort)
    found.each_vector(lambda vector, i, mask: (found.elements + i).store(words.position(vector), mask))


def _sort_runs(row: Row, share: Share, words: _Words, spare: Pointer, target: Pointer) -> None:
    """Order each run of words that agree, by the bits that they lack. A run of equal keys is in order already."""
    f, end = spare.function, Variable(share.start)
    with f.repeat(lambda: end.get() + 1 < share.stop):
        start = end.get()
        end.set(start + 1)
        with f.when(words.agree(first := target[start], target[start + 1]), rarely=True):
            previous, falls = Variable(f.constant(row.sort.least)), Variable(f.constant(False, bool_))
            end.set(start)
            last = share.stop - 1
            with f.repeat(lambda: (end.get() <= last) & words.agree(first, target[end.get().at_most(last)])):
                position = words.position(target[end.get()])
                spare[end.get()] = word = words.of_low_bits(row.elements[position], position)
                falls.set(falls.get() | (word < previous.get()))
                previous.set(word)
                end.set(end.get() + 1)
            with f.when(falls.get()):
                row.sort(spare, target, start, end.get())
