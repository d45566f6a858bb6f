"""What the formulas share: fitted polynomials, rare branches, series and continued fractions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.ir.dtypes import float32
from treadle.ir.loops.scalar import Scalar, horner, polynomial
from treadle.special.formulas import coefficients
from treadle.special.jets import is_significant

#: More terms than any series or continued fraction needs in the region where it is used.
_MAX_TERMS = 1000


def table(name: str, x: Scalar) -> tuple[float, ...]:
    """The coefficients for x's dtype. tools/fit_special.py says what each approximates."""
    return (coefficients.FLOAT32 if x.dtype is float32 else coefficients.FLOAT64)[name]


def fitted(name: str, x: Scalar) -> Scalar:
    return polynomial(x, table(name, x))


def rational(name: str, x: Scalar) -> Scalar:
    return horner(x, table(f"{name}_above", x)) / horner(x, table(f"{name}_below", x))


def divided_difference(terms: Sequence[float], x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """`P(x)` and `(P(x) - P(y)) / (x - y)` for a polynomial, without that subtraction."""
    value, slope = x.fma(terms[0], terms[1]), x.literal(terms[0])
    for term in terms[2:]:
        value, slope = value.fma(x, term), slope.fma(y, value)
    return value, slope


def patched(value: Scalar, condition: Scalar, compute: Callable[[], Scalar]) -> Scalar:
    """The value, except where the condition holds. What it is there is computed only if it is needed."""
    return condition.branch(lambda: [compute()], [value])[0]


def sin_pi(x: Scalar) -> Scalar:
    """`sin(pi * x)` between -1/2 and 1/2."""
    return x * fitted("sin_pi", x * x)


def is_whole(x: Scalar) -> Scalar:
    return x.apply("rint").eq(x)


def series(needed: Scalar, first: Scalar, ratio: Callable[[Scalar], Scalar]) -> Scalar:
    """The sum of the terms `t[0] = first` and `t[k] = t[k - 1] * ratio(k)`, where it is `needed`."""

    def step(k: Scalar, total: Scalar, term: Scalar) -> list[Scalar]:
        term = term * ratio(k)
        return [is_significant(term, total), total + term, term]

    return needed.iterate(step, [first, first], _MAX_TERMS)[0]


def continued_fraction(needed: Scalar, first: Scalar, terms: Callable[[Scalar], tuple[Scalar, Scalar]]) -> Scalar:
    """`first + a[1] / (b[1] + a[2] / (b[2] + ...))`, where it is `needed`, and `terms(k)` gives `a[k]` and `b[k]`.

    This is Steed's method, which sums the differences between convergents.
    """

    def step(k: Scalar, total: Scalar, ratio: Scalar, carry: Scalar) -> list[Scalar]:
        a, b = terms(k)
        ratio = 1 / a.fma(ratio, b)  # of one convergent's denominator to the next one's
        change = a * carry * ratio
        return [is_significant(change, total), total + change, ratio, -change * ratio]

    return needed.iterate(step, [first, first.literal(0), first.literal(1)], _MAX_TERMS)[0]
