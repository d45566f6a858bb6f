"""Moving a group of lines between memory and a buffer. Loading puts the points in digit-reversed order.

A line is a run of real numbers, which pair up into points unless it is a real line of odd length. Lines that lie side
by side move as they are, lines that are each contiguous are transposed in registers, and any others move a number at
a time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.shuffles import transposed
from treadle.backends.cpu.llvm.values import Pair, Value
from treadle.backends.cpu.routines.fft.records import Buffer
from treadle.ir.dtypes import DType, complex_dtype, int64

#: How many points ahead to prefetch, where each is in another cache line.
_AHEAD = 8


class Move(NamedTuple):
    """Strides count real numbers."""

    memory: Any
    lines: Any
    line_stride: Any
    points: Any
    point_stride: Any
    is_complex: Any
    is_paired: Any
    #: Whether the parts of each point are exchanged.
    swaps: Any
    buffer: Any
    #: For a load, the place of each point. For a store, the address of a factor for all of them.
    detail: Any


def emit_move(module: Module, dtype: DType, lanes: int, *, is_store: bool) -> Function:
    f, move = module.helper("store" if is_store else "load", Move)
    mover = _Mover(f, move, dtype, lanes, is_store)
    if lanes > 1:
        is_complex, width = move.is_complex.ne(0), move.is_complex + 1
        for condition, emit in (
            (move.point_stride.eq(width) & (mover.numbers >= lanes), mover.rows),
            (move.line_stride.eq(2) & is_complex, mover.complex_columns),
            (move.line_stride.eq(1) & ~is_complex, mover.real_columns),
            (move.line_stride.eq(-2) & is_complex & move.lines.eq(lanes), mover.reversed_columns),
        ):
            with f.when(condition):
                emit()
                f.ret()
    mover.singly()
    return f


class _Mover:
    def __init__(self, f: Function, move: Move, dtype: DType, lanes: int, is_store: bool) -> None:
        self.f, self.move, self.lanes, self.is_store = f, move, lanes, is_store
        self.memory: Pointer = move.memory.pointer(dtype)
        self.numbers: Value = move.points << move.is_complex
        self.scale: Value | None = move.detail.pointer(dtype).load() if is_store else None
        start = move.buffer.pointer(dtype)
        #: The buffer, as the even and the odd numbers of a line see it.
        self.halves = [Buffer(start + (move.swaps ^ odd) * lanes, lanes) for odd in (0, move.is_paired)]

    def _point(self, first: Value, later: int = 0) -> Value:
        """Where the buffer has a point of the line."""
        return first + later if self.is_store else (self.move.detail.pointer(int64) + first)[later]

    def _place(self, number: Value) -> Pointer:
        """Where the buffer has a number of the line."""
        point = self._point(number >> self.move.is_paired)
        return self.halves[1].part(point).where((number & 1).ne(0), self.halves[0].part(point))

    def _get(self, place: Pointer, lanes: int) -> Value:
        assert self.scale is not None
        return place.load(lanes) * self.scale

    def _lines(self) -> list[Pointer]:
        """Where each lane's line begins. Lanes with none repeat the last, so they must be stored before it."""
        return [self.memory + (self.move.lines - 1).at_most(n) * self.move.line_stride for n in range(self.lanes)]

    def _fetch_ahead(self, there: Pointer) -> None:
        (there + self.move.point_stride * _AHEAD).prefetch(for_writing=self.is_store)

    def rows(self) -> None:
        self.f.either(self.move.is_paired.ne(0), lambda: self._rows(2), lambda: self._rows(1))

    def _rows(self, width: int) -> None:
        """A point has `width` numbers. The last square overlaps the one before it."""
        lanes, lines = self.lanes, self._lines()
        with self.f.loop(0, self.numbers, lanes) as wanted:
            first = wanted.at_most(self.numbers - lanes)
            points = [self._point(first >> width - 1, n) for n in range(lanes // width)]
            places = [half.part(point) for point in points for half in self.halves[:width]]
            if self.is_store:
                for line, vector in zip(lines[::-1], transposed([self._get(x, lanes) for x in places])[::-1]):
                    (line + first).store(vector)
            else:
                for place, vector in zip(places, transposed([(line + first).load(lanes) for line in lines])):
                    place.store(vector)

    def complex_columns(self) -> None:
        self.f.either(
            self.move.lines.eq(self.lanes),
            lambda: self._complex_columns(None),
            lambda: self._complex_columns(self.move.lines.first_lanes(self.lanes)),
        )

    def reversed_columns(self) -> None:
        self._complex_columns(None, is_reversed=True)

    def _complex_columns(self, mask: Value | None, *, is_reversed: bool = False) -> None:
        lanes, start = self.lanes, self.memory + (2 - 2 * self.lanes) * is_reversed

        def ordered(z: Value) -> Value:
            return z.shuffle(z, range(lanes)[::-1]) if is_reversed else z

        with self.f.loop(0, self.move.points) as point:
            there = (start + point * self.move.point_stride).of(complex_dtype(start.dtype))
            self._fetch_ahead(there.of(start.dtype))
            places = [half.part(self._point(point)) for half in self.halves]
            if self.is_store:
                there.store(ordered(Pair(*(self._get(place, lanes) for place in places))), mask)
            else:
                for place, part in zip(places, ordered(there.load(lanes, mask)).parts):
                    place.store(part)

    def real_columns(self) -> None:
        move, lanes = self.move, self.lanes

        def emit(mask: Value | None) -> None:
            with self.f.loop(0, self.numbers) as number:
                there, place = (
                    self.memory + number * move.point_stride,
                    self._place(number),
                )
                self._fetch_ahead(there)
                if self.is_store:
                    there.store(self._get(place, lanes), mask)
                else:
                    place.store(there.load(lanes, mask))

        self.f.either(move.lines.eq(lanes), lambda: emit(None), lambda: emit(move.lines.first_lanes(lanes)))

    def singly(self) -> None:
        move, lines = self.move, self._lines()
        with self.f.loop(0, self.numbers) as number:
            offset = (number >> move.is_complex) * move.point_stride + (number & move.is_complex)
            place = self._place(number)
            for lane in reversed(range(self.lanes)):
                if self.is_store:
                    lines[lane][offset] = self._get(place + lane, 1)
                else:
                    place[lane] = lines[lane][offset]
