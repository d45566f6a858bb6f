"""Polynomials with integer coefficients, whose factors are names, quotients, minima and maxima.

They are immutable and know nothing of any trace, so their arithmetic is cached. No factor is ever negative:
names are not, and `quotient` and `extremum` leave only positive coefficients inside the factors that they make.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal, TypeAlias

#: Sorted factors, each a name or an `Operation`.
Monomial: TypeAlias = tuple[str, ...]
#: Each monomial with its coefficient, which is not 0.
Terms: TypeAlias = frozenset[tuple[Monomial, int]]
Extremum: TypeAlias = Literal["min", "max"]

ZERO: Terms = frozenset()
#: Nested quotients merge only up to this divisor, so that evaluating one stays well within 64 bits.
_MAX_MERGED_DIVISOR = 1 << 20

_cached = lru_cache(maxsize=1 << 13)


class Operation(str):
    """A factor that is not a name: `left // right` for a positive constant `right`, or a minimum or a maximum.

    Its text is a digest of its operands, so it hashes, compares and sorts as fast as a name, however deep it is.
    """

    __slots__ = ("kind", "left", "names", "right")

    kind: Literal["//"] | Extremum
    left: Terms
    right: Terms
    names: frozenset[str]

    @property
    def divisor(self) -> int:
        return constant_term(self.right)


def _operation(kind: Literal["//"] | Extremum, left: Terms, right: Terms) -> Terms:
    digest = hashlib.blake2b(repr((kind, sorted(left), sorted(right))).encode(), digest_size=16)
    factor = Operation(f"({digest.hexdigest()})")
    factor.kind, factor.left, factor.right, factor.names = kind, left, right, names_in(left) | names_in(right)
    return variable(factor)


def variable(factor: str) -> Terms:
    return frozenset([((factor,), 1)])


@_cached
def constant(value: int) -> Terms:
    return frozenset([((), int(value))]) if value else ZERO


def constant_term(terms: Terms) -> int:
    return next((scale for monomial, scale in terms if not monomial), 0)


@_cached
def as_constant(terms: Terms) -> int | None:
    """The polynomial's value if it is a constant, or else None."""
    for monomial, scale in terms:
        return None if monomial or len(terms) > 1 else scale
    return 0


def as_linear(terms: Terms) -> tuple[str, int, int] | None:
    """The factor, scale and offset, if the polynomial is `scale * factor + offset`."""
    match [term for term in terms if term[0]]:
        case [((factor,), scale)]:
            return factor, scale, constant_term(terms)
    return None


def collect(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    """The sum of terms whose monomials may repeat."""
    total: dict[Monomial, int] = {}
    for monomial, scale in terms:
        total[monomial] = total.get(monomial, 0) + scale
    return frozenset([term for term in total.items() if term[1]])


@_cached
def add(first: Terms, second: Terms, scale: int = 1) -> Terms:
    """`first + scale * second`."""
    return collect([*first, *[(monomial, coefficient * scale) for monomial, coefficient in second]])


@_cached
def multiply(first: Terms, second: Terms) -> Terms:
    return collect([(tuple(sorted(left + right)), a * b) for left, a in first for right, b in second])


def scaled(terms: Terms, scale: int) -> Terms:
    return add(ZERO, terms, scale)


@_cached
def divide(dividend: Terms, divisor: Terms) -> Terms | None:
    """The quotient of a long division that leaves no remainder, or else None."""
    if not divisor:
        return None
    result, (factors, scale) = ZERO, _leading_term(divisor)
    while dividend:  # each step cancels the leading term
        monomial, coefficient = _leading_term(dividend)
        if coefficient % scale or Counter(factors) - Counter(monomial):
            return None
        step = frozenset([(tuple((Counter(monomial) - Counter(factors)).elements()), coefficient // scale)])
        result, dividend = add(result, step), add(dividend, multiply(step, divisor), -1)
    return result


def _leading_term(terms: Terms) -> tuple[Monomial, int]:
    return max(terms, key=lambda term: (len(term[0]), term[0][::-1]))


def without(monomial: Monomial, factor: str) -> Monomial:
    position = monomial.index(factor)
    return monomial[:position] + monomial[position + 1 :]


@_cached
def quotient(dividend: Terms, divisor: int) -> Terms:
    """`dividend // divisor` for a positive divisor, in a normal form, so that strides upon strides stay small.

    (n - 3) // 2       ->  (n + 1) // 2 - 2
    (4 * n + 2) // 8   ->  n // 2
    (n // 2 + 1) // 2  ->  (n + 2) // 4
    """
    dividend = rejoined(dividend)
    whole = frozenset([(monomial, scale // divisor) for monomial, scale in dividend if scale % divisor == 0])
    rest = add(dividend, whole, -divisor)
    return add(whole, _proper_quotient(rest, divisor))


def _proper_quotient(dividend: Terms, divisor: int) -> Terms:
    """`quotient`, for a divisor that divides none of the coefficients."""
    scales = [scale for monomial, scale in dividend if monomial]
    if not scales:
        return constant(constant_term(dividend) // divisor)
    if (common := math.gcd(divisor, *scales)) > 1:
        return quotient(collect((monomial, scale // common) for monomial, scale in dividend), divisor // common)
    if max(scales) < 0:
        return scaled(quotient(add(constant(divisor - 1), dividend, -1), divisor), -1)
    for monomial, sign in sorted(dividend):
        match monomial:
            case [Operation(kind="//") as inner] if abs(sign) == 1 and inner.divisor * divisor <= _MAX_MERGED_DIVISOR:
                numerator = inner.left if sign > 0 else add(constant(inner.divisor - 1), inner.left, -1)
                return quotient(add(numerator, dividend - {(monomial, sign)}, inner.divisor), inner.divisor * divisor)
    if carried := collect((monomial, scale // divisor) for monomial, scale in dividend):
        return add(carried, quotient(add(dividend, carried, -divisor), divisor))
    return _operation("//", dividend, constant(divisor))


@_cached
def rejoined(terms: Terms) -> Terms:
    """Simplify by Hermite's identity: `n // 2 + (n + 1) // 2` is `n`."""
    scales = dict(terms)
    for monomial, scale in sorted(terms):
        for factor in monomial:
            if not (isinstance(factor, Operation) and factor.kind == "//" and factor.divisor <= len(terms)):
                continue
            cofactor = frozenset([(without(monomial, factor), 1)])
            base = frozenset([term for term in factor.left if term[0]])
            parts = [_operation("//", add(base, constant(n)), factor.right) for n in range(factor.divisor)]
            total = multiply(cofactor, frozenset().union(*parts))
            shares = [scales.get(part, 0) for part, _ in total]
            if all(share * scale > 0 for share in shares):
                return rejoined(add(terms, add(multiply(cofactor, base), total, -1), min(shares, key=abs)))
    return terms


@_cached
def equal(first: Terms, second: Terms) -> bool:
    """Whether they are one size, though perhaps in two forms.

    A quotient has two: `2 * n // 3` is `n - (n + 2) // 3`. Which it takes depends on when its names were solved for.
    """
    gap = add(first, second, -1)
    operations = operations_in(gap)
    mirrors = {operation: _mirrored(operation) for operation in operations if operation.kind == "//"}
    doubled: dict[str, Terms] = {
        operation: mirror
        for operation, mirror in mirrors.items()
        if any(other < operation and other in operations for other in operations_in(mirror))
    }
    return rejoined(first) == rejoined(second) or not rejoined(substitute(gap, doubled) if doubled else gap)


def _mirrored(operation: Operation) -> Terms:
    """A quotient in terms of the one whose coefficients are what its own lack of the divisor."""
    whole = frozenset([(monomial, 1) for monomial, _ in operation.left if monomial])
    lacking = add(add(constant(operation.divisor - 1), whole, operation.divisor), operation.left, -1)
    return add(whole, _operation("//", lacking, operation.right), -1)


@_cached
def extremum(kind: Extremum, first: Terms, second: Terms) -> Terms:
    """The minimum or maximum, with what the operands share taken out: `max(n - 2, 0)` is `max(n, 2) - 2`."""
    gap = add(first, second, -1)
    ahead = frozenset([term for term in gap if term[1] > 0])
    behind = add(ahead, gap, -1)
    if not (ahead and behind):
        return first if bool(ahead) == (kind == "max") else second
    return add(add(first, ahead, -1), _operation(kind, *sorted((ahead, behind), key=sorted, reverse=True)))


@_cached
def names_in(terms: Terms) -> frozenset[str]:
    factors = {factor for monomial, _ in terms for factor in monomial}
    return frozenset().union(*(factor.names if isinstance(factor, Operation) else [factor] for factor in factors))


@_cached
def operations_in(terms: Terms) -> tuple[Operation, ...]:
    """The `Operation`s among the polynomial's top-level factors, in a fixed order."""
    return tuple(sorted({factor for monomial, _ in terms for factor in monomial if isinstance(factor, Operation)}))


def evaluate(terms: Terms, value_of: Callable[[str], Any], known: dict[str, Any] | None = None) -> Any:
    """The polynomial's value, in any number type that takes ints and has `+`, `*`, `//`, `at_most` and `at_least`.

    `known` has the values of the operations that were met before.
    """
    total: Any = 0
    for monomial, term in terms:
        for factor in monomial:
            if not isinstance(factor, Operation):
                term = term * value_of(factor)
                continue
            if known is None:
                known = {}
            if factor not in known:
                operands = evaluate(factor.left, value_of, known), evaluate(factor.right, value_of, known)
                known[factor] = apply(factor.kind, *operands)
            term = term * known[factor]
        total = total + term
    return total


def apply(kind: str, left: Any, right: Any) -> Any:
    """Apply the operation `kind` ("//", "min" or "max") to two values."""
    if kind == "//":
        return left // right
    if isinstance(left, int):
        if isinstance(right, int):
            return min(left, right) if kind == "min" else max(left, right)
        left, right = right, left
    return left.at_most(right) if kind == "min" else left.at_least(right)


def substitute(terms: Terms, replacements: Mapping[str, Terms]) -> Terms:
    """With these factors replaced, again and again until none is left."""
    known: dict[str, Terms] = {}

    def of_factor(factor: str) -> Terms:
        if factor in replacements:
            return of_terms(replacements[factor])
        if not isinstance(factor, Operation):
            return variable(factor)
        left, right = of_terms(factor.left), of_terms(factor.right)
        if (left, right) == (factor.left, factor.right):
            return variable(factor)
        return of_terms(quotient(left, factor.divisor) if factor.kind == "//" else extremum(factor.kind, left, right))

    def of_terms(terms: Terms) -> Terms:
        total = ZERO
        for monomial, scale in terms:
            term = constant(scale)
            for factor in monomial:
                if factor not in known:
                    known[factor] = of_factor(factor)
                term = multiply(term, known[factor])
            total = add(total, term)
        return total

    return of_terms(terms)


@_cached
def show(terms: Terms) -> str:
    def term(monomial: Monomial, scale: int) -> str:
        factors = list(map(_show_factor, monomial))
        return "-" * (scale < 0) + "*".join(factors if abs(scale) == 1 and factors else [str(abs(scale)), *factors])

    ordered = sorted(terms, key=lambda term: (term[1] < 0, -len(term[0]), term[0]))
    return " + ".join(term(*item) for item in ordered).replace("+ -", "- ") or "0"


def _show_factor(factor: str) -> str:
    if not isinstance(factor, Operation):
        return factor
    left, right = show(factor.left), show(factor.right)
    if factor.kind == "//":
        return f"({left}//{right})" if len(factor.left) == 1 else f"(({left})//{right})"
    return f"{factor.kind}({left}, {right})"
