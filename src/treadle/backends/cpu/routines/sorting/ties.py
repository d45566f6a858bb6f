"""The end of an argsort of 64-bit keys: ordering each run of sorted words that tie, by the key bits that they lack.

A task takes the runs that begin in its part of the row. Most are one word long, and at worst they are a second sort.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.backends.cpu.routines.sorting.quicksort import Quicksort, bit_length
from treadle.backends.cpu.routines.sorting.runs import Run, part_of_row
from treadle.compiler.machine import Machine
from treadle.compiler.routines.quicksort import TieBreak
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import bool_, int64


@dataclass(frozen=True)
class TieBreakCode(RoutineCode, routine=TieBreak):
    lanes: int

    @classmethod
    def describe(
        cls, stage: TieBreak, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[TieBreakCode, Sequence[Number]]:
        return cls((*[int64] * 4, bool_), machine.lanes(int64)), [measure(stage.parts), measure(stage.length)]

    def emit(self, entry: Entry) -> None:
        f, parts, length, sort = entry.f, entry.sizes[0], entry.sizes[1], Quicksort(entry.f.module, int64, self.lanes)
        *pointers, is_exact = self.pointers(entry)
        with f.loop(entry.begin, entry.end) as task:
            number, first, stop = part_of_row(task, parts, length)
            row = _Row(sort, length, *(x + number * length for x in pointers))
            f.either(is_exact[number], lambda: row.unpack(row.words, first, stop), lambda: row.order(first, stop))


class _Row:
    def __init__(self, sort: Quicksort, length: Value, *pointers: Pointer) -> None:
        self.f, self.sort, self.length = length.function, sort, length
        self.positions, self.spare, self.words, self.keys = pointers
        self.bits = bit_length((length - 1).at_least(1))
        self.low_bits = (self.f.constant(1) << self.bits) - 1

    def unpack(self, words: Pointer, start: Value, stop: Value) -> None:
        """Store the positions that a range of words hold."""
        low_bits = self.low_bits.spread(self.sort.lanes)
        Run(words + start, stop - start, self.sort.lanes).copy(self.positions + start, lambda word: word & low_bits)

    def order(self, first: Value, stop: Value) -> None:
        """Store the positions for the runs that begin in a range."""
        f, i = self.f, Variable(first)
        with f.when(first > 0), f.repeat(lambda: (i.get() < stop) & self._ties(self.words[first - 1], i.get())):
            i.set(i.get() + 1)
        with f.repeat(lambda: i.get() < stop):
            start = i.get()
            word = self.words[start]
            self.positions[start] = word & self.low_bits
            i.set(start + 1)
            with f.when(self._ties(word, start + 1), rarely=True):
                i.set(self._order_run(word, start))

    def _ties(self, word: Value, place: Value) -> Value:
        return (place < self.length) & ((self.words[place.at_most(self.length - 1)] ^ word) >> self.bits).eq(0)

    def _order_run(self, word: Value, start: Value) -> Value:
        """Order a run, and give its end. One of equal keys is in order already."""
        f, low_bits, least = self.f, self.low_bits, self.sort.least
        end, previous, falls = Variable(start), Variable(f.constant(least)), Variable(f.constant(False, bool_))
        with f.repeat(lambda: self._ties(word, end.get())):
            self.positions[end.get()] = position = self.words[end.get()] & low_bits
            self.spare[end.get()] = finer = ((self.keys[position] & low_bits) << self.bits | position) ^ least
            falls.set(falls.get() | (finer < previous.get()))
            previous.set(finer)
            end.set(end.get() + 1)
        with f.when(falls.get()):
            self.sort(self.spare, self.positions, start, end.get())
            self.unpack(self.positions, start, end.get())
        return end.get()
