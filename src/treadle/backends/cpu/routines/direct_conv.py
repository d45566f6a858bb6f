"""The code of direct convolution. Where an input lies in the padding, its address is swapped for that of some zeros."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.batches import batch_words, located
from treadle.backends.cpu.routines.registry import RoutineCode, read_sizes
from treadle.compiler.machine import Machine
from treadle.compiler.routines.direct_conv import Direct, Stencil
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import int32

#: Masked loads do not set a processor's own prefetcher going, so the planar code asks for what lies this far ahead.
_PREFETCH_BYTES = 4096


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
    #: The registers that a tile leaves for the gradient's sums.
    sum_registers: int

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
        dtypes = tuple(tensor.dtype for tensor, _ in stage.operands)
        code = cls(dtypes, stencil, machine.lanes(dtype), machine.vector_registers // 2 + 1)
        return code, [*map(measure, sizes), *batch_words(stage, measure)]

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
        self.zero = self.f.constant(0, code.dtypes[0])
        self.zeros = self.f.zeros(code.dtypes[1], code.lanes * code.stencil.strides[1])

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

    def slide(self, axis: int, length: int) -> list[tuple[int, list[tuple[int, int]]]]:
        """The offsets of a tile's inputs along an axis, and the (result, tap) that meet each."""
        stencil, meetings = self.stencil, defaultdict(list)
        for result in range(length):
            for tap in range(stencil.taps[axis]):
                meetings[result * stencil.strides[axis] + tap * stencil.dilations[axis]].append((result, tap))
        return sorted(meetings.items())

    def padded(self, place: Pointer, position: Value) -> Pointer:
        """`place`, or some zeros if `position`, along the tile's axis, is outside the image."""
        return place.where(position.is_within(self.size.second), self.zeros)

    def totals(self, count: int) -> list[Variable]:
        return [Variable(self.zero.spread(self.lanes)) for _ in range(count)]

    def accumulate(
        self,
        axis: int,
        length: int,
        load: Callable[[int, bool], Value],
        other: Callable[[int], Value],
        totals: list[Variable],
    ) -> None:
        """Slide along a tile. `load` takes an input's offset, and whether that may lie in the padding. `other` loads a
        tap's weight, or for the gradient, a result's cotangent."""
        loaded: dict[int, Value] = {}
        inputs, margin = self.slide(axis, length), self.stencil.margin
        for offset, meetings in inputs:
            x = load(offset, margin is None or not margin <= offset <= inputs[-1][0] - margin)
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
        lowest = y * stencil.strides[0] + (stencil.taps[0] - 1) * stencil.dilations[0] - size.top
        for new in range(stencil.strides[0]):  # the rows that the next row of results will be the first to read
            ahead = self.images + ((lowest + (new + 1)) * down + column * across + c)
            for offset in range(length * stencil.strides[1]):
                (ahead + across * offset).prefetch(level=2)
        with f.loop(0, stencil.taps[0]) as i:
            row = y * stencil.strides[0] + i * stencil.dilations[0] - size.top
            is_inside = row.is_within(size.first)
            start = (self.images + (row * down + column * across + c)).where(is_inside, self.zeros)
            apart = is_inside.select(across, 0)

            def load(offset: int, is_at_edge: bool) -> Value:
                place = start + apart * offset
                return (self.padded(place, column + offset) if is_at_edge else place).load(lanes, mask)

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
            with f.loop(0, size.first) as plane:
                inputs = _TileInputs(self, plane, y, x, length)
                with f.loop(0, width) as j:
                    weights = self.other + (plane * (height * width) + j)
                    self.accumulate(0, length, inputs.loader(j), lambda tap: weights[tap * width], results)

            def store(mask: Value | None) -> None:
                for number, total in enumerate(results):
                    (self.target + ((y - first + number) * size.columns + x)).store(total.get(), mask)

            f.either(x + self.lanes <= size.columns, lambda: store(None), lambda: store(mask))

        def correlate(y: Value, x: Value, length: int, mask: Value) -> None:
            down, inputs = self.strides[2][5], _TileInputs(self, plane, y, x, length)
            rows = [self.other + ((y + number) * down + x) for number in range(length)]
            cotangents = [_prefetched(row, self.lanes).load(self.lanes, mask) for row in rows]
            for j, own in enumerate(sums):
                self.accumulate(0, length, inputs.loader(leftmost + j), cotangents.__getitem__, own)

        if not self.stencil.is_gradient:
            over_tiles(convolve)
            return
        # As many columns of taps share a pass over the band as there are registers for their sums.
        most = self.code.sum_registers // height
        together = max((n for n in range(1, most + 1) if width % n == 0), default=1)
        with f.loop(0, size.first) as plane, f.loop(0, width, together) as leftmost:
            sums = [self.totals(height) for _ in range(together)]
            over_tiles(correlate)
            for j, own in enumerate(sums):
                for tap, total in enumerate(own):
                    self.target[(plane * height + tap) * width + leftmost + j] = total.get().folded(Value.__add__)


class _TileInputs:
    """The part of a plane that a planar tile reads."""

    def __init__(self, emitter: _Planar, plane: Value, y: Value, x: Value, length: int) -> None:
        size, stencil, (_, _, apart, self.down, *_) = emitter.size, emitter.stencil, emitter.strides[1]
        self.emitter, self.step, self.dilation = emitter, stencil.strides[1], stencil.dilations[1]
        self.count, self.row = self.step * emitter.lanes, y * stencil.strides[0] - size.top
        column = x * self.step - size.left
        self.start = emitter.images + (plane * apart + self.row * self.down + column)
        for offset, _ in emitter.slide(0, length)[-length * stencil.strides[0] :]:
            _prefetched(self.start + self.down * offset, self.count)

        reach = self.count + (stencil.taps[1] - 1) * self.dilation
        low, high = (edge.at_least(0).at_most(reach).cast(int32) for edge in (-column, size.third - column))
        #: The lanes' columns, from the first that is in the image, and how many are.
        self.columns, self.width = Value.lane_numbers(emitter.f, self.count, int32) - low, high - low
        self.is_wanted = ((size.columns - x) * self.step).first_lanes(self.count)

    def loader(self, j: Value) -> Callable[[int, bool], Value]:
        """What loads the inputs that tap `j` of a row meets, for a vector of results, by the row's offset."""
        shift = j * self.dilation
        mask = self.is_wanted & (self.columns + shift.cast(int32)).is_within(self.width.spread(self.count))

        def load(offset: int, is_at_edge: bool) -> Value:
            place = self.start + (self.down * offset + shift)
            line = (self.emitter.padded(place, self.row + offset) if is_at_edge else place).load(self.count, mask)
            return line.shuffle(line, range(0, self.count, self.step)) if self.step > 1 else line

        return load


def _prefetched(place: Pointer, count: int) -> Pointer:
    (place + _PREFETCH_BYTES // place.dtype.itemsize).prefetch(count)
    return place
