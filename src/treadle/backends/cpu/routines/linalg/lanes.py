"""Writing an algorithm for one small matrix, so that it runs on one matrix in each lane.

An element is a vector, with a lane from each matrix. The loops are `Lanes.steps`, which are Python's own if the code is
to be unrolled. Every index is then a constant, and LLVM keeps the elements in registers.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

from treadle.backends.cpu.llvm.builder import Function, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Pair, Value, llvm_type
from treadle.ir.dtypes import DType, Number, bool_, float64, is_complex, real_dtype

#: An int, or a loop's counter.
Position: TypeAlias = Any
#: The relative error of one rounding.
EPSILON = 2.0**-53


@dataclass(frozen=True)
class Lanes:
    f: Function
    count: int
    is_unrolled: bool

    def steps(self, start: Position, stop: Position) -> Iterator[Position]:
        if self.is_unrolled:
            yield from range(start, stop)
        else:
            with self.f.loop(start, stop) as counter:
                yield counter

    def grid(self, rows: int, columns: int) -> Iterator[tuple[Position, Position]]:
        return ((i, j) for i in self.steps(0, rows) for j in self.steps(0, columns))

    def constant(self, value: Number, dtype: DType = float64) -> Value:
        return self.f.constant(value, dtype).spread(self.count)

    def variable(self, value: Number) -> Variable:
        return Variable(self.constant(value, bool_ if isinstance(value, bool) else float64))

    def if_any(self, wanted: Value) -> AbstractContextManager[None]:
        """Skip work that changes only the `wanted` lanes, unless a branch would cost more than the work."""
        return nullcontext() if self.is_unrolled and self.count > 1 else self.f.when(wanted.any())


class Matrices:
    """A matrix for each lane, on the stack."""

    def __init__(self, lanes: Lanes, rows: int, columns: int, dtype: DType) -> None:
        self.lanes, self.rows, self.columns, self.dtype = lanes, rows, columns, dtype
        part, self._strides = real_dtype(dtype), (columns * lanes.count, lanes.count)
        room = f"[{rows * columns} x {llvm_type(part, lanes.count)}]"
        self._parts = [Pointer(lanes.f, lanes.f.reserve(room), part) for _ in range(1 + is_complex(dtype))]

    @classmethod
    def of(cls, lanes: Lanes, rows: int, columns: int, dtype: DType, element: Callable[..., Value]) -> Matrices:
        matrices = cls(lanes, rows, columns, dtype)
        for i, j in lanes.grid(rows, columns):
            matrices[i, j] = element(i, j)
        return matrices

    @classmethod
    def identity(cls, lanes: Lanes, rows: int, columns: int, dtype: DType) -> Matrices:
        return cls.of(lanes, rows, columns, dtype, lambda i, j: lanes.f.word(i).eq(j).cast(dtype))

    @property
    def T(self) -> Matrices:
        """A view of the transposes."""
        view = copy.copy(self)
        view.rows, view.columns, view._strides = self.columns, self.rows, self._strides[::-1]
        return view

    def _places(self, at: tuple[Position, Position]) -> list[Pointer]:
        return [part + (at[0] * self._strides[0] + at[1] * self._strides[1]) for part in self._parts]

    def __getitem__(self, at: tuple[Position, Position]) -> Value:
        return Value.of_parts(*(place.load(self.lanes.count) for place in self._places(at)))

    def __setitem__(self, at: tuple[Position, Position], value: Value) -> None:
        for place, part in zip(self._places(at), value.cast(self.dtype).parts):
            place.store(part.spread(self.lanes.count))

    def swap(self, wanted: Value, first: tuple[Position, Position], second: tuple[Position, Position]) -> None:
        x, y = self[first], self[second]
        self[first], self[second] = wanted.select(y, x), wanted.select(x, y)


def less_product(total: Value, x: Value, y: Value) -> Value:
    return total - x * y if is_complex(total.dtype) else (-x).apply("fmuladd", y, total)


def less_products(total: Value, factors: Iterable[tuple[Value, Value]]) -> Value:
    """`total` minus a sum of products, whose factors may come from `Lanes.steps`.

    The products are rounded and summed first. Then the pivot of a singular matrix of small integers is as a rule
    exactly zero, as it is in LAPACK. A fused multiply-add would keep the rounding error of the multiplier.
    """
    products = Variable((-total.literal(0)).spread(total.lanes))
    for x, y in factors:
        products.set(products.get() + x * y)
    return total - products.get()


def conjugate(x: Value) -> Value:
    return Pair(x.real, -x.imag) if isinstance(x, Pair) else x


def real(x: Value) -> Value:
    return x.parts[0]


def magnitude(x: Value) -> Value:
    return x.real.apply("hypot", x.imag) if isinstance(x, Pair) else abs(x)


def rough_size(x: Value) -> Value:
    """The size by which LAPACK chooses a pivot."""
    return abs(x.real) + abs(x.imag) if isinstance(x, Pair) else abs(x)


def times(x: Value, factor: Value) -> Value:
    """A product with a real number."""
    return Value.of_parts(*(part * factor for part in x.parts))


def over(x: Value, divisor: Value) -> Value:
    """A quotient by a real number."""
    return Value.of_parts(*(part / divisor for part in x.parts))


def scale_for_squares(largest: Value) -> Value:
    """A power of two that keeps the squares of numbers up to this size from overflowing or losing digits."""
    return (largest > 2.0**300).select(2.0**-600, (largest < 2.0**-300).select(largest.literal(2.0**700), 1))


def normalized(a: Matrices) -> tuple[Value, Value]:
    """Scale the matrices so that their elements can be squared. Gives that scale, and whether they are finite."""
    largest, zero = a.lanes.variable(0), a.lanes.variable(0)
    for at in a.lanes.grid(a.rows, a.columns):
        for part in a[at].parts:
            largest.set(largest.get().at_least(abs(part)))
            zero.set(part.apply("fmuladd", 0, zero.get()))
    scale = scale_for_squares(largest.get())
    for at in a.lanes.grid(a.rows, a.columns):
        a[at] = times(a[at], scale)
    return scale, zero.get().eq(0)
