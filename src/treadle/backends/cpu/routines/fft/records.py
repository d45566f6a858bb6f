"""What the parts of the FFT's code share: its sizes, its plan, and the buffer that holds a group of lines."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Pair, Value
from treadle.compiler.routines.fft import Layout
from treadle.ir.dtypes import DType, complex_dtype, int64


class Sizes(NamedTuple):
    """A call's first sizes, most of which are fields of `Lines`. A `Layout` follows. Strides count real numbers."""

    length: Any
    is_real: Any
    inverse: Any
    divisor: Any
    takes_root: Any
    twist: Any
    fold: Any
    lines: Any
    groups: Any
    target_line: Any
    target_point: Any
    source_line: Any
    source_point: Any
    has_kept_plan: Any
    scratch_bytes: Any
    #: The most points of a buffer that stay in L1.
    cached_points: Any


#: The words of a plan's header: whether it is complete, the points that its passes transform, and how many passes
#: there are. Then each pass has three: its radix, its span, and the position of its twiddle factors.
READY, POINTS, PASSES, FIRST_PASS = range(4)


class Plan:
    """A call's sizes and the tables of its plan, as one function sees them."""

    def __init__(self, sizes: Value, address: Value, dtype: DType) -> None:
        self.arguments, self.dtype = (sizes, address), dtype
        self.size, self.layout = sizes_at(sizes.pointer(int64))
        self.header = address.pointer(int64)
        #: For each point of a line, its digit-reversed place in a buffer.
        self.order = (address + self.layout.order).pointer(int64)
        #: Whether a real line is transformed as half as many complex points, and how many points that leaves.
        self.is_halved = self.size.is_real.ne(0) & (self.size.length & 1).eq(0)
        self.core = self.size.length >> self.is_halved.cast(int64)
        #: The points of a line's spectrum.
        self.spectrum = self.size.is_real.ne(0).select((self.size.length >> 1) + 1, self.size.length)

    def table(self, offset: Value) -> Pointer:
        return (self.arguments[1] + offset).pointer(complex_dtype(self.dtype))

    def pass_at(self, number: Value) -> Pointer:
        return self.header + (number * 3 + FIRST_PASS)


def sizes_at(words: Pointer) -> tuple[Sizes, Layout]:
    values = [words[position] for position in range(len(Sizes._fields) + len(Layout._fields))]
    return Sizes(*values[: len(Sizes._fields)]), Layout(*values[len(Sizes._fields) :])


class Buffer(NamedTuple):
    """Points, each a vector of real parts and then a vector of imaginary ones."""

    start: Pointer
    lanes: int

    @property
    def function(self) -> Function:
        return self.start.function

    def part(self, point: Value | int, part: Value | int = 0) -> Pointer:
        return self.start + self.function.word(point) * (2 * self.lanes) + self.function.word(part) * self.lanes

    def after(self, points: Value | int) -> Buffer:
        return Buffer(self.part(points), self.lanes)

    def get(self, point: Value | int) -> Pair:
        place = self.part(point)
        return Pair(place.load(self.lanes), (place + self.lanes).load(self.lanes))

    def set(self, point: Value | int, z: Value) -> None:
        place, (real, imag) = self.part(point), z.spread(self.lanes).parts
        place.store(real)
        (place + self.lanes).store(imag)


def times(z: Value, w: Value) -> Pair:
    (a, b), (c, d) = z.parts, w.parts
    return Pair(a.apply("fmuladd", c, -(b * d)), a.apply("fmuladd", d, b * c))


def conjugate(z: Value) -> Pair:
    return Pair(z.parts[0], -z.parts[1])


def turned(z: Value) -> Pair:
    """`z` times `-i`."""
    return Pair(z.parts[1], -z.parts[0])


def swapped(z: Value) -> Pair:
    """`z` with its parts exchanged. A forward transform between two of these is an inverse one."""
    return Pair(*z.parts[::-1])


def scaled(z: Value, factor: Value | float, onto: Value | None = None) -> Pair:
    """`z` times a real number, plus `onto`."""
    if onto is None:
        return Pair(*(part * factor for part in z.parts))
    return Pair(*(part.apply("fmuladd", factor, total) for part, total in zip(z.parts, onto.parts)))
