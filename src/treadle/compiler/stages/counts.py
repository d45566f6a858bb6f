"""Numbers that depend on a call's sizes, such as offsets and block sizes, as a straight-line program.

Code that plans with them is written once. On ints it simply computes, and on a `Count` it adds to a `SizeProgram`,
which native code evaluates on each call. So it chooses with `select`, and never with `if`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import NamedTuple, TypeAlias

from treadle.ir.shapes.sizes import Size, Symbolic, Terms, evaluate

Number: TypeAlias = "int | Count"
#: Gives a size as a number.
Measure: TypeAlias = Callable[[Size], Number]

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda dividend, divisor: dividend // max(divisor, 1),
    "min": min,
    "max": max,
    "less": lambda first, second: int(first < second),
}
#: The second operand that leaves the first as it is.
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class Count:
    """The value at a `position` of a size program. The same arithmetic always gives the same object."""

    __slots__ = ("example", "position", "size_program")

    def __init__(self, size_program: SizeProgram, position: int, example: int) -> None:
        self.size_program, self.position, self.example = size_program, position, example

    def __add__(self, other: Number) -> Number:
        return self.size_program.apply("add", self, other)

    def __sub__(self, other: Number) -> Number:
        return self.size_program.apply("sub", self, other)

    def __rsub__(self, other: int) -> Number:
        return self.size_program.apply("sub", other, self)

    def __mul__(self, other: Number) -> Number:
        return self.size_program.apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Number:
        return 0 - self

    def __floordiv__(self, divisor: Number) -> Number:
        """A divisor below 1 counts as 1."""
        return self.size_program.apply("div", self, divisor)

    def __rfloordiv__(self, dividend: int) -> Number:
        return self.size_program.apply("div", dividend, self)

    def at_most(self, ceiling: Number) -> Number:
        return self.size_program.apply("min", self, ceiling)

    def at_least(self, floor: Number) -> Number:
        return self.size_program.apply("max", self, floor)

    def __bool__(self) -> bool:
        raise TypeError("A count has no value until a call.")


class Operation(NamedTuple):
    name: str
    first: Number
    second: Number


class SizeProgram:
    """Straight-line integer code. The values of the named sizes come first, and then the result of each operation."""

    def __init__(self, examples: Mapping[str, int]) -> None:
        self.names = {name: Count(self, position, examples[name]) for position, name in enumerate(examples)}
        self.results: dict[Operation, Count] = {}
        self._sizes: dict[Terms, Number] = {}

    def __len__(self) -> int:
        return len(self.names) + len(self.results)

    def measure(self, size: Size) -> Number:
        if not isinstance(size, Symbolic):
            return size
        if size.terms not in self._sizes:
            self._sizes[size.terms] = evaluate(size.terms, self.names.__getitem__)
        return self._sizes[size.terms]

    def apply(self, name: str, first: Number, second: Number) -> Number:
        if second == _IDENTITIES.get(name) or (name in ("min", "max") and first is second):
            return first
        if name == "mul" and second == 0:
            return 0
        operation = Operation(name, first, second)
        if operation not in self.results:
            self.results[operation] = Count(self, len(self), OPERATIONS[name](typical(first), typical(second)))
        return self.results[operation]


def typical(number: Number) -> int:
    """The number's value at the example's sizes, which may steer speed but never correctness."""
    return number.example if isinstance(number, Count) else number


def _applied(name: str, first: Number, second: Number) -> Number:
    if isinstance(first, Count):
        return first.size_program.apply(name, first, second)
    return (
        second.size_program.apply(name, first, second) if isinstance(second, Count) else OPERATIONS[name](first, second)
    )


def smaller(first: Number, second: Number) -> Number:
    return _applied("min", first, second)


def larger(first: Number, second: Number) -> Number:
    return _applied("max", first, second)


def largest(numbers: Iterable[Number]) -> Number:
    return reduce(larger, dict.fromkeys(numbers))


def less(first: Number, second: Number) -> Number:
    """1 if `first < second`, or else 0. On such flags `*` is "and", and `larger` is "or"."""
    return _applied("less", first, second)


def select(condition: Number, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, Count):
        return if_false + condition * (if_true - if_false)
    return if_true if condition else if_false


def quotient(dividend: Number, divisor: Number) -> Number:
    """Floor division. A divisor below 1 counts as 1."""
    return _applied("div", dividend, divisor) if divisor != 1 else dividend


def ceiling(dividend: Number, divisor: Number) -> Number:
    return quotient(dividend + (divisor - 1), divisor)


def rounded_up(number: Number, multiple: Number) -> Number:
    return ceiling(number, multiple) * multiple
