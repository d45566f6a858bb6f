"""Taylor-mode differentiation inside the scalar language.

A formula that runs on jets computes its own derivatives, through its branches and loops. That serves where the
derivative has no closed form, as for `gammainc` in `a`, and where the closed form cancels, as for `erfcx` at a large x.
A jet's coefficients may be jets in another variable, which gives mixed derivatives.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

from treadle.ir.dtypes import DType, Number, is_float
from treadle.ir.loops.scalar import S, Scalar

_PIECEWISE_CONSTANT = {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "floor", "ceil", "rint"}


def _sum(terms: Iterable[Scalar]) -> Scalar:
    return reduce(operator.add, terms)


def _times(x: Scalar, factor: float) -> Scalar:
    return x if factor == 1 else x * factor


class Jet(Scalar):
    """A Taylor series that is cut off after the power `order`. Terms left off the end are zero, and cost no code."""

    def __init__(self, order: int, *terms: Scalar) -> None:
        self.order, self.terms, self.value, self.dtype = order, terms, terms[0], terms[0].dtype

    @staticmethod
    def variable(x: Scalar, order: int) -> Jet:
        return Jet(order, x, x.literal(1))

    def _with(self, terms: Iterable[Scalar]) -> Jet:
        return Jet(self.order, *terms)

    def _lifted(self, other: Jet | Number) -> Jet:
        return other if isinstance(other, Jet) else self.literal(other)

    def all_terms(self) -> list[Scalar]:
        """The terms, with the zeros spelled out. Only floats have derivatives."""
        missing = self.order + 1 - len(self.terms) if is_float(self.dtype) else 0
        return [*self.terms, *[self.value.literal(0)] * missing]

    def literal(self, value: Number, dtype: DType | None = None) -> Jet:
        return self._with([self.value.literal(value, dtype)])

    def cast(self, dtype: DType) -> Jet:
        return self._with(term.cast(dtype) for term in (self.terms if is_float(dtype) else self.terms[:1]))

    def bitcast(self, dtype: DType) -> Jet:
        return self._with([self.value.bitcast(dtype)])

    def apply(self, op: str, *others: Jet | Number) -> Jet:
        operands = list(map(self._lifted, others))
        value = self.value.apply(op, *(x.value for x in operands))
        if op in _PIECEWISE_CONSTANT or all(len(x.terms) == 1 for x in (self, *operands)):
            return self._with([value])
        return self._with([value, *_RULES[op](value, self, *operands)])

    def select(self, if_true: Jet | Number, if_false: Jet | Number) -> Jet:
        typed = next(x for x in (if_true, if_false) if isinstance(x, Jet))
        pairs = zip_longest(typed._lifted(if_true).terms, typed._lifted(if_false).terms, fillvalue=0)
        return self._with(self.value.select(*pair) for pair in pairs)

    def _regrouped(self, terms: Sequence[Scalar], like: Sequence[Jet]) -> list[Jet]:
        remaining = iter(terms)
        return [self._with([next(remaining) for _ in x.all_terms()]) for x in like]

    def branch(self, then: Callable[[], Sequence[Jet]], otherwise: Sequence[Jet]) -> Sequence[Jet]:
        return self._regrouped(self.value.branch(lambda: _flattened(then()), _flattened(otherwise)), otherwise)

    def iterate(self, step: Callable[..., Sequence[Jet]], state: Sequence[Jet], limit: int) -> Sequence[Jet]:
        def flat_step(k: Scalar, *terms: Scalar) -> list[Scalar]:
            return _flattened(step(self._with([k]), *self._regrouped(terms, state)))

        return self._regrouped(self.value.iterate(flat_step, _flattened(state), limit), state)


def _flattened(jets: Sequence[Jet]) -> list[Scalar]:
    return [term for jet in jets for term in jet.all_terms()]


# Each rule takes the value of an operation and its operands, and gives the terms after the value.


def _added(xs: Sequence[Scalar], ys: Sequence[Scalar]) -> list[Scalar]:
    return [_sum(term for term in pair if term is not None) for pair in zip_longest(xs, ys)]


def _product(_: Scalar, x: Jet, y: Jet) -> list[Scalar]:
    powers = range(1, min(len(x.terms) + len(y.terms) - 2, x.order) + 1)
    return [_sum(a * y.terms[n - i] for i, a in enumerate(x.terms) if 0 <= n - i < len(y.terms)) for n in powers]


def _quotient(value: Scalar, x: Jet, y: Jet) -> list[Scalar]:
    if len(y.terms) == 1:
        return [term / y.value for term in x.terms[1:]]
    found = [value]
    for n in range(1, x.order + 1):
        known = _sum(term * found[n - i] for i, term in enumerate(y.terms[1 : n + 1], 1))
        found.append((x.terms[n] - known if n < len(x.terms) else -known) / y.value)
    return found[1:]


def _exponential(value: Scalar, x: Jet) -> list[Scalar]:
    """From `y' = y x'`. Where the value has underflowed they are zero, even if the exponent's are infinite."""
    found = [value]
    for n in range(1, x.order + 1):
        found.append(_sum(_times(term, i / n) * found[n - i] for i, term in enumerate(x.terms[1 : n + 1], 1)))
    return [value.eq(0).select(0, term) for term in found[1:]]


def _logarithm(_: Scalar, x: Jet) -> list[Scalar]:
    """From `y' = x' / x`."""
    slope = Jet(x.order - 1, *(_times(term, n) for n, term in enumerate(x.terms[1:], 1)))
    return [_times(term, 1 / n) for n, term in enumerate((slope / slope._with(x.terms[: x.order])).terms, 1)]


def _square_root(value: Scalar, x: Jet) -> list[Scalar]:
    found = [value]
    for n, term in enumerate(x.all_terms()[1:], 1):
        found.append(reduce(operator.sub, (found[i] * found[n - i] for i in range(1, n)), term) / (value * 2))
    return found[1:]


def _fixed_power(_: Scalar, x: Jet, y: Jet) -> list[Scalar]:
    """The binomial series, which holds at a base of 0. Formulas use `pow` only there, so the exponent is held fixed."""
    if len(x.terms) == 1:
        return []
    binomial, found = y.value.literal(1), []
    for n in range(1, x.order + 1):
        binomial = binomial * (y.value - (n - 1)) / n
        term = binomial.eq(0).select(0, binomial * x.value.apply("pow", y.value - n))
        found.append(reduce(operator.mul, [x.terms[1]] * n, term))  # the base is linear in the variable
    return found


_RULES: dict[str, Callable[..., Sequence[Scalar]]] = {
    "add": lambda _, x, y: _added(x.terms[1:], y.terms[1:]),
    "sub": lambda _, x, y: _added(x.terms[1:], [-term for term in y.terms[1:]]),
    "neg": lambda _, x: [-term for term in x.terms[1:]],
    "abs": lambda _, x: [(x.value < 0).select(-term, (x.value > 0).select(term, 0)) for term in x.terms[1:]],
    "mul": _product,
    "fma": lambda value, x, y, z: _added(_product(value, x, y), z.terms[1:]),
    "div": _quotient,
    "sqrt": _square_root,
    "pow": _fixed_power,
    "exp": _exponential,
    "expm1": lambda _, x: _exponential(x.value.apply("exp"), x),
    "log": _logarithm,
    "log1p": lambda value, x: _logarithm(value, x + 1),
}


def derivative(formula: Callable[..., Any], operands: Sequence[S], orders: Sequence[int]) -> S:
    """The formula's partial derivative, of these orders in its operands. It is NaN wherever the formula is."""
    jets: list[Any] = list(operands)
    varied = [(position, order) for position, order in enumerate(orders) if order]
    for position, order in varied:
        jets = [Jet.variable(x, order) if n == position else Jet(order, x) for n, x in enumerate(jets)]
    value = term = formula(*jets)
    for _, order in reversed(varied):
        value, term = value.value, _times(term.all_terms()[order], float(math.factorial(order)))
    found: S = value.ne(value).select(value, term)
    return found


def is_significant(term: Scalar, total: Scalar) -> Scalar:
    """Whether adding a term would change a float64 sum, or any of its derivatives, which may converge later."""
    if isinstance(term, Jet) and isinstance(total, Jet):
        return term._with([reduce(operator.or_, map(is_significant, term.terms, total.all_terms()))])
    return abs(term) > abs(total) * 2.0**-54
