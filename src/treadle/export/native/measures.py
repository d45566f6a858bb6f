"""Arithmetic on sizes: done here where they are known, and otherwise by generated code, once for each call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import TypeAlias

from treadle.backends.cpu.llvm.builder import Module
from treadle.backends.cpu.llvm.values import Pointer, Value
from treadle.export.native.statuses import TOO_LARGE
from treadle.ir.dtypes import bool_, int64
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size, Terms, evaluate, terms_of
from treadle.program.tracing import SizeGuard

Count: TypeAlias = "int | Measured"

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "max": max,
    "min": min,
}
#: The second operand that leaves the first as it is.
_IDENTITIES = {"add": 0, "mul": 1, "div": 1}


class Measured:
    """A number that depends on the call's sizes. The same arithmetic always gives the same object."""

    def __init__(self, measures: Measures, value: Value) -> None:
        self.measures, self.value = measures, value

    def __add__(self, other: Count) -> Count:
        return self.measures.apply("add", self, other)

    def __mul__(self, other: Count) -> Count:
        return self.measures.apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: Count) -> Count:
        return self.measures.apply("div", self, divisor)

    def __rfloordiv__(self, dividend: int) -> Count:
        return self.measures.apply("div", dividend, self)


class Measures:
    """Emits `measure(table, sizes...)`, which fills a table with the numbers that other functions read.

    It returns a status, and stops at the first broken guard or overflow.
    """

    def __init__(self, module: Module, names: Sequence[str]) -> None:
        self.function = f = module.function("measure", 1 + len(names))
        self._table = f.parameters[0].pointer(int64)
        self._names = {name: Measured(self, value) for name, value in zip(names, f.parameters[1:])}
        self._sizes: dict[Terms, Count] = {}
        self._results: dict[tuple[str, Count, Count], Measured] = {}
        self.slots: dict[Measured, int] = {}

    def of(self, size: Size) -> Count:
        terms = terms_of(size)
        if terms not in self._sizes:
            self._sizes[terms] = evaluate(terms, self._names.__getitem__)
        return self._sizes[terms]

    def read(self, table: Pointer, count: Count) -> Value:
        """The number, in a function that has the table."""
        if isinstance(count, int):
            return table.function.constant(_fitting(count))
        if count not in self.slots:
            self._table[self.slots.setdefault(count, len(self.slots))] = count.value
        return table[self.slots[count]]

    def require(self, guard: SizeGuard, status: int) -> None:
        value = self._value(self.of(guard.size))
        self._fail_if(value < 0 if guard.is_nonnegative else value.eq(0), status)

    def largest(self, counts: Iterable[Count]) -> Count:
        return reduce(lambda first, second: self.apply("max", first, second), dict.fromkeys(counts))

    def apply(self, operation: str, first: Count, second: Count) -> Count:
        """A divisor must be positive."""
        if isinstance(first, int) and isinstance(second, int):
            return _OPERATIONS[operation](first, second)
        if second == _IDENTITIES.get(operation):
            return first
        key = operation, first, second
        if key not in self._results:
            self._results[key] = Measured(self, self._emit(operation, self._value(first), self._value(second)))
        return self._results[key]

    def _emit(self, operation: str, first: Value, second: Value) -> Value:
        if operation == "div":  # the instruction rounds towards zero
            return first // second - (first % second < 0).cast(int64)
        if operation in ("max", "min"):
            return first.at_least(second) if operation == "max" else first.at_most(second)
        both = self.function.external(f"llvm.s{operation}.with.overflow.i64", "{i64, i1}", [first, second])
        self._fail_if(first.emit(f"extractvalue {{i64, i1}} {both}, 1", bool_), TOO_LARGE)
        return first.emit(f"extractvalue {{i64, i1}} {both}, 0")

    def _value(self, count: Count) -> Value:
        return self.function.constant(_fitting(count)) if isinstance(count, int) else count.value

    def _fail_if(self, condition: Value, status: int) -> None:
        with self.function.when(condition, rarely=True):
            self.function.ret(status)


def _fitting(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise MemoryError(f"export_native cannot work on an array whose size does not fit in 64 bits.{here()}")
    return number
