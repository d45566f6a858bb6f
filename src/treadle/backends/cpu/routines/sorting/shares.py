"""Cutting a long row into shares by value, for threads or for a selection.

A sorted sample gives each share an interval of keys. Its task reads the whole row twice: to count the keys below the
interval, which tells it where its share begins, and to copy out those inside. So tasks never wait for each other, and
nothing is merged. A bad sample only makes the shares uneven.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.compression import count_set, moved_back
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.sorting.quicksort import Quicksort, bit_length
from treadle.compiler.routines.quicksort import MAX_SAMPLES
from treadle.ir.dtypes import int64

#: The golden ratio in 32 bits, whose multiples keep the samples out of step with any period in the row.
_GOLDEN = 0x9E3779B9


class Share(NamedTuple):
    """The keys from `low` to `high`, which have the ranks from `start` to before `stop`."""

    low: Value
    high: Value
    start: Value
    stop: Value

    def unless(self, condition: Value, other: Callable[[], Share]) -> Share:
        """This share, or another that is computed only if the condition holds."""
        fields = [Variable(x) for x in self]
        with condition.function.when(condition):
            for field, value in zip(fields, other()):
                field.set(value)
        return Share(*(field.get() for field in fields))


class Row(NamedTuple):
    elements: Pointer
    length: Value
    sort: Quicksort
    key_of: Callable[[Value], Value] = lambda elements: elements

    @property
    def whole(self) -> Share:
        f, sort = self.length.function, self.sort
        return Share(*(f.constant(x, sort.dtype) for x in (sort.least, sort.greatest)), f.constant(0), self.length)

    def each_vector(self, visit: Callable[[Value, Value, Value | None], object]) -> None:
        """Emit `visit(elements, position of the first, mask)`."""
        lanes = self.sort.lanes
        self.length.function.vectors(
            self.length, lanes, lambda i, mask: visit((self.elements + i).load(lanes, mask), i, mask)
        )

    def is_ordered(self) -> Value:
        """Whether no key is less than the one before it. Most rows show that they are not at once."""
        f, lanes = self.length.function, self.sort.lanes
        i, last = Variable(f.constant(0)), self.length - (lanes + 1)
        holds = Variable(last >= 0)
        with f.repeat(lambda: holds.get() & (i.get() < last + lanes)):
            before, after = (self.key_of((self.elements + (i.get().at_most(last) + n)).load(lanes)) for n in (0, 1))
            holds.set(~(after < before).any())
            i.set(i.get() + lanes)
        return holds.get()

    def between(self, low: Value, high: Value) -> Share:
        below, above = (Variable(low.literal(0).spread(self.sort.lanes)) for _ in range(2))
        lows, highs = low.spread(self.sort.lanes), high.spread(self.sort.lanes)

        def count(elements: Value, position: Value, mask: Value | None) -> None:
            keys = self.key_of(elements)
            for total, is_outside in ((below, keys < lows), (above, keys > highs)):
                total.set(total.get() + (is_outside if mask is None else is_outside & mask).cast(low.dtype))

        self.each_vector(count)
        start, beyond = (total.get().cast(int64).folded(Value.__add__) for total in (below, above))
        return Share(low, high, start, self.length - beyond)

    def share(self, samples: Value, part: Value, parts: Value, first: Value | int, last: Value) -> Share:
        """One of `parts` shares, which between them hold at least the ranks from `first` to `last`."""
        f, sort, length, whole = self.length.function, self.sort, self.length, self.whole
        drawn, sample = f.array(sort.dtype, MAX_SAMPLES), f.array(sort.dtype, MAX_SAMPLES)
        with f.loop(0, samples) as i:
            drawn[i] = self.key_of(self.elements[(((i * _GOLDEN) & 0xFFFFFFFF) >> 1) * length >> 31]).lane(0)
        sort(drawn, sample, 0, samples)

        margin = f.constant(2) << (bit_length(samples - 1) >> 1)  # about four standard deviations
        begin = (first * samples // length - margin).at_least(0)
        end = (last * samples // length + margin).at_most(samples - 1)
        lower, upper = (sample[begin + (end - begin) * n // parts] for n in (part, part + 1))
        is_first, is_last = part.eq(0), part.eq(parts - 1)
        # A key that equals a splitter goes to the share above it.
        low, high = lower, is_last.select(upper, upper - 1)
        is_empty = ~is_last & upper.eq(sort.least)
        found = self.between(low, high)
        stop = is_empty.select(0, found.stop)
        opens, closes = is_first & (first < found.start), is_last & (last >= stop)
        return Share(
            is_empty.select(whole.high, opens.select(whole.low, low)),
            is_empty.select(whole.low, closes.select(whole.high, high)),
            opens.select(0, found.start),
            closes.select(length, stop),
        )

    def copy(self, share: Share, target: Pointer, written: Callable[[Value, Value, Value], Value]) -> None:
        """Store `written(elements, keys, position of the first)` at the share's ranks, in the order of the row."""
        f, lanes, end = self.length.function, self.sort.lanes, Variable(share.start)
        lows, highs = share.low.spread(lanes), share.high.spread(lanes)

        def append(elements: Value, position: Value, mask: Value | None) -> None:
            keys = self.key_of(elements)
            is_outside = (keys < lows) | (keys > highs)
            is_outside = is_outside if mask is None else is_outside | ~mask
            kept, room = moved_back(written(elements, keys, position), is_outside), share.stop - end.get()
            place = target + end.get()
            f.either(room >= lanes, lambda: place.store(kept), lambda: place.store(kept, room.first_lanes(lanes)))
            end.set(end.get() + lanes - count_set(is_outside))

        self.each_vector(append)
