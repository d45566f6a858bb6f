"""Passes over consecutive keys, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.compression import count_set, moved_back
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value

#: The vectors that a partition takes in each step. It needs at least so many.
PARTITION_VECTORS = 4


def part_of_row(task: Value, parts: Value, length: Value) -> tuple[Value, Value, Value]:
    """The row of a task, and the range of it that is the task's, if each row is cut evenly."""
    part = task % parts
    return task // parts, length * part // parts, length * (part + 1) // parts


class Run(NamedTuple):
    keys: Pointer
    size: Value
    lanes: int

    def each_vector(self, visit: Callable[[Value, Value, Value | None], object]) -> None:
        """Emit `visit(keys, position of the first, mask)`."""
        self.size.function.vectors(
            self.size, self.lanes, lambda i, mask: visit((self.keys + i).load(self.lanes, mask), i, mask)
        )

    def copy(self, target: Pointer, convert: Callable[[Value], Value] = lambda keys: keys) -> None:
        self.each_vector(lambda keys, i, mask: (target + i).store(convert(keys), mask))

    def fill(self, key: Value) -> None:
        keys = key.spread(self.lanes)
        self.size.function.vectors(self.size, self.lanes, lambda i, mask: (self.keys + i).store(keys, mask))

    def is_ordered(self) -> Value:
        """Whether there are more keys than fill a vector, and none is less than the one before it."""
        f, lanes, last = self.size.function, self.lanes, self.size - (self.lanes + 1)
        i, holds = Variable(f.constant(0)), Variable(last >= 0)
        with f.repeat(lambda: holds.get() & (i.get() < last + lanes)):
            before = self.keys + i.get().at_most(last)
            holds.set(~((before + 1).load(lanes) < before.load(lanes)).any())
            i.set(i.get() + lanes)
        return holds.get()

    def extremes(self) -> tuple[Value, Value]:
        """The least and the greatest key. There must be two vectors of them."""
        lanes = 2 * self.lanes
        low, high = Variable(self.keys.load(lanes)), Variable(self.keys.load(lanes))
        with self.size.function.loop(lanes, self.size, lanes) as i:
            vector = (self.keys + i.at_most(self.size - lanes)).load(lanes)
            low.set(low.get().at_most(vector))
            high.set(high.get().at_least(vector))
        return low.get().folded(Value.at_most), high.get().folded(Value.at_least)

    def partition(self, target: Pointer, pivot: Value) -> Value:
        """Copy the keys above the pivot to the end of the target and the others to its start, and count those others.

        Each vector is stored whole at both sides of the gap. The ragged step goes first, so the last fills the gap.
        """
        f, lanes, step = self.size.function, self.lanes, PARTITION_VECTORS * self.lanes
        pivots, front, back = pivot.spread(lanes), Variable(f.constant(0)), Variable(self.size - lanes)

        def place(keys: Value, is_above: Value, count: Value | int) -> None:
            split, above = moved_back(keys, is_above), count_set(is_above)
            (target + front.get()).store(split)
            (target + back.get()).store(split)
            front.set(front.get() + count - above)
            back.set(back.get() - above)

        ragged, numbers = self.size & (step - 1), Value.lane_numbers(f, lanes, pivot.dtype)
        for i in range(0, step, lanes):
            keys, is_own = (self.keys + i).load(lanes), numbers + i < ragged.cast(pivot.dtype)
            place(keys, (keys > pivots) & is_own, count_set(is_own))
        with f.loop(ragged, self.size, step) as start:
            for keys in [(self.keys + (start + i)).load(lanes) for i in range(0, step, lanes)]:
                place(keys, keys > pivots, lanes)
        return front.get()

    def compress(
        self, target: Pointer, room: Value, picks: Callable[[Value], Value], first: Value | None = None
    ) -> None:
        """Copy the keys that a function picks, in order. The target has `room` for those and no more.

        Given the position of the `first` key, it stores their positions instead.
        """
        f, lanes = self.size.function, self.lanes
        end = Variable(f.constant(0))

        def append(keys: Value, position: Value, mask: Value | None) -> None:
            is_picked = picks(keys) if mask is None else picks(keys) & mask
            stored = keys if first is None else Value.lane_numbers(f, lanes) + (first + position)
            picked, place, left = moved_back(stored, ~is_picked), target + end.get(), room - end.get()
            f.either(left >= lanes, lambda: place.store(picked), lambda: place.store(picked, left.first_lanes(lanes)))
            end.set(end.get() + count_set(is_picked))

        self.each_vector(append)
