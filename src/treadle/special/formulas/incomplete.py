"""The regularised incomplete gamma and beta functions, and their densities, in float64.

The smaller tail is computed, as a density times a ratio. The ratio is a series or a continued fraction, except near the
mean at large parameters, where those would be slow and the uniform expansion takes over. So the work is bounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle.ir.loops.scalar import Scalar
from treadle.special.formulas.approximation import continued_fraction, patched, series
from treadle.special.formulas.gamma import LARGE, log_factorial, log_rising
from treadle.special.formulas.saddle_point import expansion_coefficients, log1p_remainder, log_poisson, uniform_tail
from treadle.special.jets import Jet

_GAMMA_EXPANSION = expansion_coefficients(1, 0, 25)


def _small_tails(
    needed: Scalar, a: Scalar, exponent: Scalar, factor: Callable[[Scalar], Scalar]
) -> tuple[Scalar, Scalar]:
    """`exp(exponent) * (1 + a * sum(c[k] / (a + k)))` and its complement, which keeps its digits however small `a` is.

    The sum is over k from 1 up, and `c[k]` is the product of `factor(j) / j` for j up to k.
    """
    first = factor(a.literal(1)) / (a + 1)
    rest = a * series(needed, first, lambda k: factor(k + 1) * (a + k) / ((k + 1) * (a + (k + 1))))
    power = exponent.apply("exp")
    return power.fma(rest, power), 0 - power.fma(rest, exponent.apply("expm1"))


def _gamma_ratio(needed: Scalar, a: Scalar, x: Scalar) -> tuple[Scalar, Scalar]:
    """Whether it is the upper tail that is computed, and that tail over `x**a * exp(-x) / a!`."""
    excess = x - a
    is_central = (a >= 16) & (x >= a * 0.5) & (excess <= a)
    is_upper = (excess > is_central.select(0, a.literal(1))) & (x > 1.5)

    def central() -> Scalar:
        t = excess / a
        eta = t * (log1p_remainder(t) * 2).apply("sqrt")
        return uniform_tail(a, eta, is_upper.select(1, a.literal(-1)), _GAMMA_EXPANSION)

    is_outer = needed & ~is_central
    lower = series(is_outer & ~is_upper, a.literal(1), lambda k: x / (a + k))
    upper = a / continued_fraction(is_outer & is_upper, excess + 1, lambda k: (k * (a - k), excess + (2 * k + 1)))
    return is_upper, patched(is_upper.select(upper, lower), is_central, central)


def _outside_gamma_domain(a: Scalar, x: Scalar) -> Scalar:
    return ~((a >= 0) & (x >= 0)) | (a.eq(x) & (a.eq(0) | a.eq(math.inf)))


def gamma_tails(a: Scalar, x: Scalar) -> list[Scalar]:
    """The lower tail and the upper."""
    log_x, is_small = x.apply("log"), (a < 1) & (x <= 1.5)  # where the lower tail may be all but 1
    is_upper, ratio = _gamma_ratio(~is_small, a, x)
    tail = log_poisson(a, x, x - a, log_x).apply("exp") * ratio
    tails = is_small.branch(
        lambda: _small_tails(is_small, a, a * log_x - log_factorial(a), lambda _: -x),
        [is_upper.select(1 - tail, tail), is_upper.select(tail, 1 - tail)],
    )
    is_none, is_all, is_outside = x.eq(0) | a.eq(math.inf), x.eq(math.inf), _outside_gamma_domain(a, x)
    return [
        is_outside.select(math.nan, is_none.select(start, is_all.select(1 - start, value)))
        for start, value in enumerate(tails)
    ]


def _with_edge(value: Scalar, x: Scalar, a: Scalar) -> Scalar:
    """A density, with the factor `x**(a - 1)` that its logarithm has left out where x is 0."""
    return patched(value, x.eq(0), lambda: value * x.apply("pow", a - 1))


def gamma_density(a: Scalar, x: Scalar) -> Scalar:
    log_x = x.eq(0).select(0, x.apply("log"))
    value = _with_edge(a * log_poisson(a, x, x - a, log_x, over_mean=True).apply("exp"), x, a)
    return _outside_gamma_domain(a, x).select(math.nan, (a + x).eq(math.inf).select(0, value))


def log_gamma_quantile_slope(a: Scalar, x: Scalar, log_x: Scalar) -> Scalar:
    """The derivative in `a` of the logarithm of a quantile x: that of the upper tail, over x times the density.

    The exponentials cancel, so it holds even where x has underflowed.
    """
    shape, point = Jet.variable(a, 1), Jet(1, x)
    is_upper, ratio = _gamma_ratio(shape > 0, shape, point)
    log_front = log_poisson(shape, point, point - shape, Jet(1, log_x))
    assert isinstance(is_upper, Jet) and isinstance(ratio, Jet) and isinstance(log_front, Jet)
    slope = ratio.value.fma(log_front.terms[1], ratio.terms[1]) / a
    return is_upper.value.select(slope, -slope).at_most(1e308)  # so that a draw of 0 has the derivative 0


def _beta_excess(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    """`(a + b) * x - a`, without the rounding of the sum or of the product."""
    total = a + b
    lost = (a < b).select(a - (total - b), b - (total - a))
    return (x > 0.5).select(lost.fma(x - 1, total.fma(x - 1, b)), lost.fma(x, total.fma(x, -a)))


def _log_binomial(a: Scalar, b: Scalar, x: Scalar, logs: Sequence[Scalar], *, over_means: bool = False) -> Scalar:
    """The logarithm of `x**a * (1 - x)**b * (a + b)! / (a! * b!)`, given those of x and of `1 - x`."""
    total, excess = a + b, _beta_excess(a, b, x)
    log_total = total.apply("log")
    first = log_poisson(a, total * x, excess, log_total + logs[0], over_mean=over_means)
    second = log_poisson(b, total * (1 - x), -excess, log_total + logs[1], over_mean=over_means)
    value = first + second - log_poisson(total, total, a.literal(0), log_total)
    return value + log_total * 2 if over_means else value


def _outside_beta_domain(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    return _outside_gamma_domain(a, b) | ~((x >= 0) & (x <= 1))


def _beta_fraction(needed: Scalar, a: Scalar, b: Scalar, x: Scalar, excess: Scalar) -> Scalar:
    """`x**a * (1 - x)**b / beta(a, b)` over the lower tail, in DiDonato and Morris's form, which does not cancel."""

    def terms(k: Scalar) -> tuple[Scalar, Scalar]:
        reciprocal = 1 / (a + (2 * k - 1))
        shared = (b - k) * x * reciprocal * k
        above = (a + (k - 1)) * reciprocal * ((a + b + (k - 1)) * x) * shared
        return above, k + shared + (a + k) / (a + (2 * k + 1)) * k.fma(2 - x, 1 - excess)

    return continued_fraction(needed, a / (a + 1) * (1 - excess), terms)


def _central_beta_ratio(p: Scalar, q: Scalar, size: Scalar, excess: Scalar) -> Scalar:
    delta = excess / size
    eta = delta * ((q * log1p_remainder(q * delta) + p * log1p_remainder(-p * delta)) * 2).apply("sqrt")
    return uniform_tail(size, eta, p.literal(-1), expansion_coefficients(q - p, p * q, 8))


def _small_beta_tails(needed: Scalar, a: Scalar, b: Scalar, x: Scalar, log_x: Scalar) -> list[Scalar]:
    def step(k: Scalar, growth: Scalar) -> list[Scalar]:
        """The product of `1 + a / (b + k)`, less 1."""
        return [needed, (growth + 1).fma(a / (b + k), growth)]

    (growth,) = needed.iterate(step, [a.literal(0)], LARGE - 1)
    exponent = a * log_x - log_factorial(a) + log_rising(b + LARGE, a) - growth.apply("log1p")
    tail, complement = _small_tails(needed, a, exponent, lambda k: (k - b) * x)
    upper = b.fma(complement, a) / (a + b)
    return [(upper < 0.5).select(1 - upper, b / (a + b) * tail), upper]  # the smaller has the better derivatives


def _lower_beta_tails(
    a: Scalar, b: Scalar, x: Scalar, log_x: Scalar, excess: Scalar, front: Scalar
) -> Sequence[Scalar]:
    """The lower tail and the upper, for an x that is below the mean or close to it."""
    p, q = a / (a + b), b / (a + b)
    size, is_small = a * q, a < 0.5
    is_central = (size >= 5000) & (excess * excess <= 9 * size)
    ratio = size / _beta_fraction(~(is_small | is_central), a, b, x, excess)
    tail = front * patched(ratio, is_central, lambda: _central_beta_ratio(p, q, size, excess))
    return is_small.branch(lambda: _small_beta_tails(is_small, a, b, x, log_x), [tail, 1 - tail])


def betainc(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    excess, logs = _beta_excess(a, b, x), (x.apply("log"), (-x).apply("log1p"))
    is_upper = excess > 1 - 2 * x  # x is above (a + 1) / (a + b + 2), so the two ends change places
    pairs = (b, a), (a, b), (1 - x, x), logs[::-1], (-excess, excess)
    first, second, point, log_point, excess = (is_upper.select(*pair) for pair in pairs)
    lower, upper = _lower_beta_tails(first, second, point, log_point, excess, _log_binomial(a, b, x, logs).apply("exp"))
    value = a.eq(math.inf).select(0, b.eq(math.inf).select(1, is_upper.select(upper, lower)))
    return _outside_beta_domain(a, b, x).select(math.nan, x.eq(0).select(0, x.eq(1).select(1, value)))


def beta_density(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    logs = x.eq(0).select(0, x.apply("log")), x.eq(1).select(0, (-x).apply("log1p"))
    size = (a < b).select(a * (b / (a + b)), b * (a / (a + b)))  # in the order that cannot underflow
    value = _log_binomial(a, b, x, logs, over_means=True).apply("exp") * size
    value = _with_edge(_with_edge(value, x, a), 1 - x, b)
    return _outside_beta_domain(a, b, x).select(math.nan, (a + b).eq(math.inf).select(0, value))
