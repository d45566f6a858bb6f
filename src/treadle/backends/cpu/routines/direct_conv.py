"""The code of direct convolution. Where an input lies in the padding, its address is swapped for that of some zeros."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Pointer, Value
from treadle.backends.cpu.routines.batches import batch_words, located
from treadle.backends.cpu.routines.registry import RoutineCode, read_sizes
from treadle.compiler.machine import Machine
from treadle.compiler.routines.direct_conv import Direct, Stencil
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number


class _Sizes(NamedTuple):
    """The function's sizes. Each operand's strides along the first seven follow, and then the `batch_words`."""

    bands: Any
    outputs: Any
    #: The axes of an image: `(y, x, channels)`, or if it is planar, `(inputs, y, x)`.
    first: Any
    second: Any
    third: Any
    rows: Any
    columns: Any
    top: Any
    left: Any
    band: Any


@dataclass(frozen=True)
class DirectCode(RoutineCode, routine=Direct):
    stencil: Stencil
    lanes: int

    @classmethod
    def describe(
        cls, stage: Direct, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        dtype, (stencil, _, before, band) = stage.target.dtype, stage.nodes[0].attrs
        sizes = [
            *stage.extents[-7:],
            *before,
            band,
            *(stride for _, at in stage.operands for stride in at.strides[-7:]),
        ]
        return cls((dtype,) * 3, stencil, machine.lanes(dtype)), [*map(measure, sizes), *batch_words(stage, measure)]

    def emit(self, entry: Entry) -> None:
        (_Planar if self.stencil.is_planar else _ChannelsLast)(self, entry).emit()


class _Emitter:
    def __init__(self, code: DirectCode, entry: Entry) -> None:
        self.code, self.entry, self.f, self.stencil, self.lanes = code, entry, entry.f, code.stencil, code.lanes
        self.size, words = read_sizes(entry, _Sizes)
        self.strides, self.words = (
            [[words[7 * operand + axis] for axis in range(7)] for operand in range(3)],
            words + 21,
        )
        self.zero, count = self.f.constant(0, code.dtypes[0]), code.lanes * code.stencil.strides[1]
        self.zeros = self.f.array(code.dtypes[0], count)
        self.zeros.store(self.zero.spread(count))

    def emit(self) -> None:
        f, size, count = self.f, self.size, self.size.bands * self.size.outputs
        with f.loop(self.entry.begin // count, (self.entry.end + count - 1) // count) as index:
            starts = located(self.entry, self.words, self.code.dtypes, index)
            with f.loop(
                (self.entry.begin - index * count).at_least(0), (self.entry.end - index * count).at_most(count)
            ) as task:
                band, output = (
                    (task // size.outputs, task % size.outputs) if self.stencil.is_planar else (task, f.constant(0))
                )
                self.target, self.images, self.other = (
                    start + (band * own[0] + output * own[1]) for start, own in zip(starts, self.strides)
                )
                self.band(band * size.band, ((band + 1) * size.band).at_most(size.rows))

    def band(self, first: Value, end: Value) -> None:
        raise NotImplementedError

    def tiles(self, first: Value, end: Value, body: Callable[[Value, int], None]) -> None:
        """Cover a range by whole tiles, and the rest by tiles of one."""
        tile = self.stencil.tile
        rest = end - (end - first) % tile
        for start, stop, length in ((first, rest, tile), (rest, end, 1))[: 1 + (tile > 1)]:
            with self.f.loop(start, stop, length) as position:
                body(position, length)

    def slide(self, axis: int, length: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """The offsets of a tile's inputs along an axis, and the (result, tap) that meet each."""
        stencil, meetings = self.stencil, defaultdict(list)
        for result in range(length):
            for tap in range(stencil.taps[axis]):
                meetings[result * stencil.strides[axis] + tap * stencil.dilations[axis]].append((result, tap))
        return iter(sorted(meetings.items()))

    def totals(self, count: int) -> list[Variable]:
        return [Variable(self.zero.spread(self.lanes)) for _ in range(count)]

    def accumulate(
        self,
        axis: int,
        length: int,
        load: Callable[[int], Value],
        other: Callable[[int], Value],
        totals: list[Variable],
    ) -> None:
        """Slide along a tile. `other` loads a tap's weight, or for the gradient, a result's cotangent."""
        loaded: dict[int, Value] = {}
        for offset, meetings in self.slide(axis, length):
            x = load(offset)
            for total, factor in (pair[::-1] if self.stencil.is_gradient else pair for pair in meetings):
                if factor not in loaded:
                    loaded[factor] = other(factor)
                totals[total].set(x.apply("fmuladd", loaded[factor], totals[total].get()))


class _ChannelsLast(_Emitter):
    def band(self, first: Value, end: Value) -> None:
        f, channels = self.f, self.size.third
        if self.stencil.is_gradient:
            count = channels * (self.stencil.taps[0] * self.stencil.taps[1])
            f.vectors(count, self.lanes, lambda at, mask: (self.target + at).store(self.zero.spread(self.lanes), mask))
        with f.loop(first, end) as y:
            self.tiles(
                f.constant(0),
                self.size.columns,
                lambda x, length: f.vectors(channels, self.lanes, lambda c, mask: self.tile(y, x, length, c, mask)),
            )

    def tile(self, y: Value, x: Value, length: int, c: Value, mask: Value | None) -> None:
        f, size, stencil, lanes, (_, _, down, across, *_) = self.f, self.size, self.stencil, self.lanes, self.strides[1]
        column, taps = x * stencil.strides[1] - size.left, stencil.taps[1]
        results = [] if stencil.is_gradient else self.totals(length)
        with f.loop(0, stencil.taps[0]) as i:
            row = y * stencil.strides[0] + i * stencil.dilations[0] - size.top
            width, start = (
                row.is_within(size.first).select(size.second, 0),
                self.images + (row * down + column * across + c),
            )

            def load(offset: int) -> Value:
                return (start + across * offset).where((column + offset).is_within(width), self.zeros).load(lanes, mask)

            def of_tap(filters: Pointer, tap: int) -> Pointer:
                return filters + ((i * taps + tap) * size.third + c)

            if not stencil.is_gradient:
                self.accumulate(1, length, load, lambda tap: of_tap(self.other, tap).load(lanes, mask), results)
            else:
                sums, (*_, down_other, across_other) = self.totals(taps), self.strides[2]
                cotangents = self.other + (y * down_other + x * across_other + c)
                self.accumulate(1, length, load, lambda n: (cotangents + across_other * n).load(lanes, mask), sums)
                for tap, total in enumerate(sums):
                    place = of_tap(self.target, tap)
                    place.store(place.load(lanes, mask) + total.get(), mask)
        for number, total in enumerate(results):
            (self.target + ((x + number) * size.third + c)).store(total.get(), mask)


class _Planar(_Emitter):
    def band(self, first: Value, end: Value) -> None:
        f, size, (height, width) = self.f, self.size, self.stencil.taps

        def over_tiles(body: Callable[[Value, Value, int, Value], None]) -> None:
            def row_of_tiles(y: Value, length: int) -> None:
                with f.loop(0, size.columns, self.lanes) as x:
                    body(y, x, length, (size.columns - x).first_lanes(self.lanes))

            self.tiles(first, end, row_of_tiles)

        def convolve(y: Value, x: Value, length: int, mask: Value) -> None:
            results = self.totals(length)
            with f.loop(0, size.first) as plane, f.loop(0, width) as j:
                weights = self.other + (plane * (height * width) + j)
                self.accumulate(0, length, self.loader(plane, y, x, j), lambda tap: weights[tap * width], results)

            def store(mask: Value | None) -> None:
                for number, total in enumerate(results):
                    (self.target + ((y - first + number) * size.columns + x)).store(total.get(), mask)

            f.either(x + self.lanes <= size.columns, lambda: store(None), lambda: store(mask))

        def correlate(y: Value, x: Value, length: int, mask: Value) -> None:
            cotangents, down = self.other + (y * self.strides[2][5] + x), self.strides[2][5]
            load = self.loader(plane, y, x, j)
            self.accumulate(0, length, load, lambda n: (cotangents + down * n).load(self.lanes, mask), sums)

        if not self.stencil.is_gradient:
            over_tiles(convolve)
            return
        with f.loop(0, size.first) as plane, f.loop(0, width) as j:
            sums = self.totals(height)
            over_tiles(correlate)
            for tap, total in enumerate(sums):
                self.target[(plane * height + tap) * width + j] = total.get().folded(Value.__add__)

    def loader(self, plane: Value, y: Value, x: Value, j: Value) -> Callable[[int], Value]:
        """What loads the inputs that tap `j` of a row meets, for a vector of results, by the row's offset."""
        size, stencil, (_, _, apart, down, *_) = self.size, self.stencil, self.strides[1]
        step, count = stencil.strides[1], stencil.strides[1] * self.lanes
        row, column = y * stencil.strides[0] - size.top, x * step + j * stencil.dilations[1] - size.left
        end = (size.third - column).at_most((size.columns - x) * step)
        mask, start = (
            end.first_lanes(count) & ~(-column).first_lanes(count),
            self.images + (plane * apart + row * down + column),
        )

        def load(offset: int) -> Value:
            line = (start + down * offset).where((row + offset).is_within(size.second), self.zeros).load(count, mask)
            return line.shuffle(line, range(0, count, step)) if step > 1 else line

        return load
