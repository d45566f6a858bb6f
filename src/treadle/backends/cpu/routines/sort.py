"""Sorting rows of 32-bit keys. Each key is joined to its position in one word, which settles ties."""

from __future__ import annotations

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Function, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.routines.sort import Sort
from treadle.ir.dtypes import bool_, int64, uint32, uint64

#: Up to this length, comparing every pair costs less than clearing and summing the counts of digits.
_SHORT = 160
_LANES = 8
_DIGITS, _RADIX = 4, 256


class SortCode(RoutineCode, routine=Sort):
    def emit(self, entry: Entry) -> None:
        f, length = entry.f, entry.sizes[1]
        with f.loop(entry.begin, entry.end) as row:
            positions, keys, spare = (
                entry.operands[n].pointer(uint32 if n == 1 else uint64) + row * length for n in range(3)
            )
            f.either(
                length <= _SHORT,
                lambda: _by_counting(f, positions, keys, spare, length),
                lambda: _unless_monotonic(f, positions, keys, spare, length),
            )


def _word(keys: Pointer, position: Value) -> Value:
    return (keys[position].cast(uint64) << 32) | position.cast(uint64)


def _by_counting(f: Function, positions: Pointer, keys: Pointer, words: Pointer, length: Value) -> None:
    """A rank sort: each word's position is the number of words less than it."""
    with f.loop(0, length) as i:
        words[i] = _word(keys, i)
    with f.loop(0, length, _LANES) as first:
        mask = (length - first).first_lanes(_LANES)
        own, places = (words + first).load(_LANES, mask), Variable(f.constant(0).spread(_LANES))
        with f.loop(0, length) as other:
            places.set(places.get() + (words[other] < own).cast(int64))
        (positions + places.get()).store(own & 0xFFFFFFFF, mask)


def _unless_monotonic(f: Function, positions: Pointer, keys: Pointer, spare: Pointer, length: Value) -> None:
    """Sort by digits, unless the keys never fall or never rise. The high halves of small integers are all equal."""
    falls, rises, i = Variable(f.constant(False, bool_)), Variable(f.constant(False, bool_)), Variable(f.constant(1))
    with f.repeat(lambda: (i.get() < length) & ~(falls.get() & rises.get())):
        mask = (length - i.get()).first_lanes(_LANES)
        before, after = ((keys + (i.get() - back)).load(_LANES, mask) for back in (1, 0))
        falls.set(falls.get() | (after < before).any())
        rises.set(rises.get() | (after > before).any())
        i.set(i.get() + _LANES)

    def keep() -> None:
        with f.loop(0, length) as position:
            positions[position] = position

    def reorder() -> None:
        f.either(
            rises.get(),
            lambda: _by_digits(f, positions, keys, spare, length),
            lambda: _reverse_runs(f, positions, keys, length),
        )

    f.either(falls.get(), reorder, keep)


def _reverse_runs(f: Function, positions: Pointer, keys: Pointer, length: Value) -> None:
    """Sort keys that never rise: the runs of equal keys change places, and each keeps its own order."""
    start = Variable(f.constant(0))
    with f.loop(1, length + 1) as end, f.when(end.eq(length) | keys[end.at_most(length - 1)].ne(keys[end - 1])):
        with f.loop(start.get(), end) as position:
            positions[length - end + position - start.get()] = position
        start.set(end)


def _by_digits(f: Function, positions: Pointer, keys: Pointer, spare: Pointer, length: Value) -> None:
    """A radix sort, from the least digit up. Its even number of passes ends where it began."""
    counts = f.array(int64, _DIGITS * _RADIX)

    def count_for(word: Value, digit: int) -> Pointer:
        return counts + (((word >> (32 + 8 * digit)) & (_RADIX - 1)).cast(int64) + digit * _RADIX)

    with f.loop(0, _DIGITS * _RADIX, _LANES) as slot:
        (counts + slot).store(f.constant(0).spread(_LANES))
    with f.loop(0, length) as i:
        positions[i] = word = _word(keys, i)
        for count in (count_for(word, digit) for digit in range(_DIGITS)):
            count.store(count.load() + 1)
    for digit in range(_DIGITS):
        source, target = (spare, positions) if digit % 2 else (positions, spare)
        total = Variable(f.constant(0))
        with f.loop(digit * _RADIX, (digit + 1) * _RADIX) as slot:
            start = total.get()
            total.set(start + counts[slot])
            counts[slot] = start
        with f.loop(0, length) as i:
            word = source[i]
            place = (count := count_for(word, digit)).load()
            count.store(place + 1)
            target[place] = word & 0xFFFFFFFF if digit == _DIGITS - 1 else word
