"""Selecting the `k` largest keys of each row: bisection finds the least of them, and one more pass collects them.

For a small `k`, the maxima of the vectors' lanes give so good a first bound that few keys pass it. Those are copied to
a shortlist, which stands in for the row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Function, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.routines.selection import Selection
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import int64

_LANES = 16
#: How many of the `k` keys each set of lanes vouches for, at most, and the largest `k` that is worth it.
_SHARE, _SMALL_K = 8, 128
#: The places on the shortlist. If it fills up, the whole row is searched.
_SHORTLIST = 4 * _SMALL_K


class SelectionCode(RoutineCode, routine=Selection):
    @classmethod
    def describe(
        cls, stage: Selection, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[SelectionCode, Sequence[Number]]:
        code, extents = super().describe(stage, machine, blocking, measure)
        return code, [*extents, measure(stage.k)]

    def emit(self, entry: Entry) -> None:
        f, length, k, (positions, keys) = entry.f, entry.sizes[1], entry.sizes[2], self.pointers(entry)
        with f.when(k > 0), f.loop(entry.begin, entry.end) as row:
            _select(f, _Row(keys + row * length, length), k, positions + row * k)


class _Row:
    """A row as whole vectors. Zeros fill out the last, and are never selected, since they lose every tie."""

    def __init__(self, keys: Pointer, length: Value) -> None:
        self.keys, self.length, self._last_start = keys, length, (length - 1) & -_LANES
        self._last = (keys + self._last_start).load(_LANES, (length - self._last_start).first_lanes(_LANES))

    def each_vector(self, visit: Callable[[Value, Value], None], first: Value | int = 0, step: Value | int = 1) -> None:
        """Emit `visit(keys, position of the first)` for every `step`-th vector, in order."""
        f = self.keys.function
        start = Variable(f.word(first * _LANES))
        with f.repeat(lambda: start.get() < self._last_start):
            visit((self.keys + start.get()).load(_LANES), start.get())
            start.set(start.get() + step * _LANES)
        with f.when(start.get().eq(self._last_start)):
            visit(self._last, self._last_start)


def _select(f: Function, row: _Row, k: Value, positions: Pointer) -> None:
    low, high = _first_bounds(f, row, k)
    shortlist, origins = f.array(row.keys.dtype, _SHORTLIST), f.array(int64, _SHORTLIST)
    listed = Variable(f.constant(0))
    with f.when((k <= _SMALL_K) & (row.length > 16 * k) & (low < high)):
        listed.set(_collect(f, row, low, k, origins, f.constant(_SHORTLIST)))
    count = listed.get()

    def search(row: _Row) -> None:
        _collect(f, row, *_threshold(f, row, k, low, high), positions, k)

    def search_shortlist() -> None:
        with f.loop(0, count) as i:
            shortlist[i] = row.keys[origins[i]]
        search(_Row(shortlist, count))
        with f.loop(0, k) as i:
            positions[i] = origins[positions[i]]

    f.either((k <= count) & (count < _SHORTLIST), search_shortlist, lambda: search(row))


def _first_bounds(f: Function, row: _Row, k: Value) -> tuple[Value, Value]:
    """A value that at least `k` keys reach, and the largest key.

    The vectors are dealt out to sets, each of which has `_SHARE` lanes, or `k`, whose maxima reach that value.
    """
    zero = f.constant(0, row.keys.dtype)
    sets, share = (k <= _SMALL_K).select((k + (_SHARE - 1)) // _SHARE, 1), k.at_most(_SHARE).cast(zero.dtype)
    low, high = Variable((k <= _SMALL_K).select(~zero, 0)), Variable(zero)
    with f.loop(0, sets) as first:
        running = Variable(zero.spread(_LANES))
        row.each_vector(lambda keys, start: running.set(running.get().at_least(keys)), first, sets)
        maxima = running.get()
        ranks = reduce(Value.__add__, ((maxima < maxima.lane(n)).cast(zero.dtype) for n in range(_LANES)))
        low.set(low.get().at_most((ranks < share).select(maxima, -1).folded(Value.at_most)))
        high.set(high.get().at_least(maxima.folded(Value.at_least)))
    return low.get(), high.get()


def _threshold(f: Function, row: _Row, k: Value, *bounds: Value) -> tuple[Value, Value]:
    """The `k`-th largest key, which lies within the bounds, and how many of the keys that equal it may be taken.

    At least `k` keys are `low` or more, and the `above` keys that exceed `high` are fewer than `k`. Each pass halves
    the gap. It moves one end on to a key, so a row with few distinct keys takes few passes.
    """
    low, high, above = map(Variable, (*bounds, f.constant(0)))
    with f.repeat(lambda: low.get() < high.get()):
        count, next_up, next_down = _split(row, high.get() - ((high.get() - low.get()) >> 1))
        low.set((count >= k).select(next_up, low.get()))
        high.set((count < k).select(next_down, count.eq(k).select(next_up, high.get())))
        above.set((count < k).select(count, above.get()))
    return low.get(), k - above.get()


def _split(row: _Row, pivot: Value) -> tuple[Value, Value, Value]:
    """How many keys are `pivot` or more, the least of those, and the greatest of the others.

    Subtracting the pivot wraps the others around to the top, so the two keys are one minimum and one maximum.
    """
    counts, least, greatest = (Variable(pivot.literal(start).spread(_LANES)) for start in (0, -1, 0))

    def visit(keys: Value, start: Value) -> None:
        counts.set(counts.get() + (keys >= pivot).cast(keys.dtype))
        least.set(least.get().at_most(offsets := keys - pivot))
        greatest.set(greatest.get().at_least(offsets))

    row.each_vector(visit)
    count = counts.get().cast(int64).folded(Value.__add__)
    return count, least.get().folded(Value.at_most) + pivot, greatest.get().folded(Value.at_least) + pivot


def _collect(f: Function, row: _Row, threshold: Value, ties: Value, positions: Pointer, room: Value) -> Value:
    """Write the positions of the keys above the threshold and of the first `ties` that equal it, and count them."""
    found, ties_left = Variable(f.constant(0)), Variable(ties)

    def visit(keys: Value, start: Value) -> None:
        with f.when((keys >= threshold).any()):
            larger, equal = (keys > threshold).bits(), keys.eq(threshold).bits()
            waiting = Variable((ties_left.get() > 0).select(larger | equal, larger))
            with f.repeat(lambda: waiting.get().ne(0) & (found.get() < room)):
                lane = waiting.get().trailing_zeros()
                positions[found.get()] = start + lane
                found.set(found.get() + 1)
                ties_left.set(ties_left.get() - ((equal >> lane) & 1))
                rest = waiting.get() & (waiting.get() - 1)
                waiting.set((ties_left.get() > 0).select(rest, rest & larger))

    row.each_vector(visit)
    return found.get()
