"""The scalar language, in which an elementwise primitive says what it does to one element.

A backend subclasses `Scalar` and implements `apply`. On the CPU a `Scalar` is a vector register.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from treadle.ir.dtypes import DType, Number


class Scalar(ABC):
    """A typed value in generated code. Operands share a dtype, which Python numbers take on."""

    dtype: DType

    @abstractmethod
    def apply(self, op: str, *others: Self | Number) -> Self:
        """Apply an operation with this value as its first operand.

        | dtypes            | operations                                                                    |
        |-------------------|-------------------------------------------------------------------------------|
        | all               | add sub mul neg eq ne                                                         |
        | real              | abs lt le gt ge                                                               |
        | float and complex | div pow sqrt exp expm1 log log2 log10 log1p, and the trigonometric and        |
        |                   | hyperbolic functions and their inverses, by their names in C                  |
        | float             | fma floor ceil trunc rint copysign fmod atan2 hypot erf erfc complex          |
        | complex           | real imag                                                                     |
        | integer           | and or xor, shl and shr (by less than the width), div and rem (which truncate,|
        |                   | and must not be given a divisor of 0, or of -1 with the least dividend)       |
        """

    @abstractmethod
    def literal(self, value: Number, dtype: DType | None = None) -> Self:
        """A constant, of this value's dtype by default."""

    @abstractmethod
    def cast(self, dtype: DType) -> Self:
        """Convert. Floats saturate on the way to an integer, and NaN becomes 0."""

    @abstractmethod
    def bitcast(self, dtype: DType) -> Self: ...

    @abstractmethod
    def select(self, if_true: Self | Number, if_false: Self | Number) -> Self:
        """Choose by this boolean. At least one choice is not a Python number."""

    def branch(self, then: Callable[[], Sequence[Self]], otherwise: Sequence[Self]) -> Sequence[Self]:
        """As `select` for several values, but a backend may skip `then` when no element needs it."""
        return [self.select(*pair) for pair in zip(then(), otherwise, strict=True)]

    @abstractmethod
    def iterate(self, step: Callable[..., Sequence[Self]], state: Sequence[Self], limit: int) -> Sequence[Self]:
        """The state after this loop, whose counter has the dtype of the first state:

            going = self
            for k in 1, 2, ..., limit:
                if going:
                    going, *state = step(k, *state)

        This boolean or the first state must be computed from every operand that `step` reads, which gives its lanes.
        """

    def fma(self, factor: Self | Number, addend: Self | Number) -> Self:
        return self.apply("fma", factor, addend)

    def eq(self, other: Self | Number) -> Self:
        return self.apply("eq", other)

    def ne(self, other: Self | Number) -> Self:
        return self.apply("ne", other)

    def at_least(self, floor: Self | Number) -> Self:
        """The larger of the two, or this value if either is NaN."""
        return (self < floor).select(floor, self)

    def at_most(self, ceiling: Self | Number) -> Self:
        return (self > ceiling).select(ceiling, self)

    def __add__(self, other: Self | Number) -> Self:
        return self.apply("add", other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply("sub", other)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply("mul", other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.apply("div", other)

    def __floordiv__(self, other: Self | Number) -> Self:
        return self.apply("div", other)

    def __mod__(self, other: Self | Number) -> Self:
        return self.apply("rem", other)

    def __and__(self, other: Self | Number) -> Self:
        return self.apply("and", other)

    def __or__(self, other: Self | Number) -> Self:
        return self.apply("or", other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.apply("xor", other)

    def __lshift__(self, other: Self | Number) -> Self:
        return self.apply("shl", other)

    def __rshift__(self, other: Self | Number) -> Self:
        return self.apply("shr", other)

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply("lt", other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply("le", other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply("gt", other)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply("ge", other)

    def __radd__(self, other: Number) -> Self:
        return self + other

    def __rmul__(self, other: Number) -> Self:
        return self * other

    def __rsub__(self, other: Number) -> Self:
        return self.literal(other) - self

    def __rtruediv__(self, other: Number) -> Self:
        return self.literal(other) / self

    def __neg__(self) -> Self:
        return self.apply("neg")

    def __abs__(self) -> Self:
        return self.apply("abs")

    def __invert__(self) -> Self:
        return self ^ (True if self.dtype.kind == "b" else -1)

    def __bool__(self) -> bool:
        raise TypeError("A value in generated code has no truth while the code is being generated.")


S = TypeVar("S", bound=Scalar)


def polynomial(x: S, coefficients: Sequence[float]) -> S:
    """The coefficients go from the highest power down. A long one is two interleaved chains, to halve its latency."""
    if len(coefficients) > 7:
        odd, even = (horner(x * x, coefficients[start::-2][::-1]) for start in (-2, -1))
        return odd.fma(x, even)
    return horner(x, coefficients)


def horner(x: S, coefficients: Sequence[float]) -> S:
    total = x.literal(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total
