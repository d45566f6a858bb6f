"""Sizes: plain ints, or polynomials in named sizes that are known only when a program runs.

A named size stands for an integer of at least 1. `==` is structural, and the other questions that
the compiler asks (`at_most`, `exact_quotient`, `common_factor`) answer only what they can prove.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain, combinations
from typing import TypeAlias

#: Sorted factors. A factor is a name, or (dividend, divisor) for a quotient that is rounded down.
Monomial: TypeAlias = tuple["str | tuple[Size, int]", ...]

#: What heuristics assume of a named size.
TYPICAL_SIZE = 256


class Symbolic:
    """A polynomial with integer coefficients that is not a constant."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    def __add__(self, other: Size) -> Size:
        return _collect(chain(self.terms.items(), _terms(other).items()))

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(left + right, key=str)), a * b)
            for left, a in self.terms.items()
            for right, b in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        exact = exact_quotient(self, divisor)
        if exact is not None:
            return exact
        return Symbolic({((self, divisor),): 1}) if isinstance(divisor, int) else NotImplemented

    def __rfloordiv__(self, dividend: int) -> Size:
        return NotImplemented if dividend else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        def term(monomial: Monomial, scale: int) -> str:
            factors = [f if isinstance(f, str) else f"(({f[0]})//{f[1]})" for f in monomial]
            return "*".join(factors if scale == 1 and factors else [str(scale), *factors])

        return " + ".join(sorted((term(*item) for item in self.terms.items()), reverse=True))


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Symbolic):
        return size.terms
    return {(): size} if size else {}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: Counter[Monomial] = Counter()
    for monomial, scale in terms:
        total[monomial] += scale
    kept = {monomial: scale for monomial, scale in total.items() if scale}
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def symbol(name: str) -> Symbolic:
    return Symbolic({(name,): 1})


def resolve(size: Size, values: Mapping[str, int] | None) -> int:
    """The value of a size, given those of its names. With None, each name has its typical value."""
    if not isinstance(size, Symbolic):
        return size

    def value(factor: str | tuple[Size, int]) -> int:
        if isinstance(factor, str):
            return TYPICAL_SIZE if values is None else values[factor]
        return resolve(factor[0], values) // factor[1]

    return sum(scale * math.prod(map(value, monomial)) for monomial, scale in size.terms.items())


def hint(size: Size) -> int:
    """A typical value, which may steer speed but never correctness."""
    return resolve(size, None) if isinstance(size, Symbolic) else size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    strides: list[Size] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def at_most(low: Size, high: Size) -> bool:
    """Whether `low <= high` is certain."""
    gap = high - low
    if not isinstance(gap, Symbolic):
        return gap >= 0
    # Write each name as 1 + t with t >= 0. The gap cannot be negative if no coefficient then is.
    shifted: list[tuple[Monomial, int]] = []
    for monomial, scale in gap.terms.items():
        names = [factor for factor in monomial if isinstance(factor, str)]
        quotients = tuple(factor for factor in monomial if not isinstance(factor, str))
        for count in range(len(names) + 1):
            shifted += [(chosen + quotients, scale) for chosen in combinations(names, count)]
    return all(scale >= 0 for scale in _terms(_collect(shifted)).values())


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is certainly whole, or else None."""
    if not isinstance(size, Symbolic) and not isinstance(divisor, Symbolic):
        return size // divisor if divisor and size % divisor == 0 else None
    # Long division, which ends because each step cancels the leading term of what remains.
    quotient: Size = 0
    if divisor == 0:
        return None
    factors, scale = _leading_term(divisor)
    while size != 0:
        monomial, coefficient = _leading_term(size)
        if coefficient % scale or Counter(factors) - Counter(monomial):
            return None
        step = _collect([(tuple((Counter(monomial) - Counter(factors)).elements()), coefficient // scale)])
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(_terms(size).items(), key=lambda term: (len(term[0]), list(map(str, term[0][::-1]))))


def common_factor(first: Size, second: Size) -> Size:
    """A size that divides both: for ints, the greatest."""
    if not isinstance(first, Symbolic) and not isinstance(second, Symbolic):
        return math.gcd(first, second)
    for small, large in ((first, second), (second, first)):
        if exact_quotient(large, small) is not None:
            return small
    terms = [*_terms(first).items(), *_terms(second).items()]
    shared = Counter(terms[0][0])
    for monomial, _ in terms:
        shared &= Counter(monomial)
    return _collect([(tuple(shared.elements()), math.gcd(*(scale for _, scale in terms)))])
