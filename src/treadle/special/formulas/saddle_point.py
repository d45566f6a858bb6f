"""Densities and tails at large parameters, where the terms of the usual formulas cancel. All are in float64.

Densities are written with the deviance, as Loader did for the binomial. Tails use Temme's uniform expansion.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from treadle.ir.loops.scalar import Scalar
from treadle.special.formulas.approximation import fitted, patched
from treadle.special.formulas.gamma import LARGE, LOG_ROOT_TWO_PI, log_factorial, stirling
from treadle.special.formulas.normal import positive_erfcx


def log1p_remainder(t: Scalar) -> Scalar:
    """`(t - log1p(t)) / t**2` from -1/2 to 1, by way of `log1p(t) = 2 atanh(t / (2 + t))`."""
    reciprocal = 1 / (t + 2)
    s = t * reciprocal
    return reciprocal * (s * reciprocal * -2).fma(fitted("atanh", s * s), 1)


def deviance(k: Scalar, mean: Scalar, excess: Scalar) -> Scalar:
    """`k log(k / mean) + mean - k`, given `mean - k` apart."""
    t = excess / k
    return patched(excess * t * log1p_remainder(t), (t < -0.5) | (t > 1), lambda: excess - k * (mean / k).apply("log"))


def log_poisson(k: Scalar, mean: Scalar, excess: Scalar, log_mean: Scalar, *, over_mean: bool = False) -> Scalar:
    """The logarithm of `mean**k * exp(-mean) / k!`, or of that over the mean, for any real k from 0 up.

    The caller gives `mean - k` and `log(mean)`, which it may know better than it knows the mean.
    """

    def large() -> Scalar:
        value = -(deviance(k, mean, excess) + k.apply("log").fma(0.5, stirling(k) + LOG_ROOT_TWO_PI))
        return value - log_mean if over_mean else value

    return patched((k - 1 if over_mean else k) * log_mean - mean - log_factorial(k), k >= LARGE, large)


def expansion_coefficients(skew: Any, spread: Any, count: int) -> list[Any]:
    """The Taylor coefficients of `eta / delta` after the leading 1, as numbers or as scalars.

    The change of variable from delta to eta turns a gamma or beta density into a Gaussian times that ratio. It solves
    `delta * delta' = eta * (1 + skew * delta - spread * delta**2)`, from which each coefficient follows in turn.
    """
    delta: list[Any] = [0, 1]
    square: list[Any] = [0, 0, 1]
    ratio: list[Any] = [1]
    for n in range(3, count + 3):
        square.append((skew * delta[n - 2] - spread * square[n - 2]) * (2 / n))
        delta.append((square[n] - sum(delta[i] * delta[n - i] for i in range(2, n - 1))) * 0.5)
        ratio.append(-sum(delta[i + 1] * ratio[n - 2 - i] for i in range(1, n - 1)))
    return ratio[1:]


def uniform_tail(size: Scalar, eta: Scalar, side: Scalar, coefficients: Sequence[Any]) -> Scalar:
    """The integral of `exp(-size * t**2 / 2) * f(t)` beyond eta, times `size * exp(size * eta**2 / 2)`.

    It runs upward if `side` is 1, and downward if it is -1. `f` is 1 at 0, and has these further coefficients.
    Integrating by parts turns each power of t into a term of a polynomial, and a power that is lower by two.
    """
    reciprocal, zero = 1 / size, eta.literal(0)
    total, last, before = zero, zero, zero
    for n, coefficient in reversed(list(enumerate(coefficients))):
        last, before = (reciprocal * (n + 2)).fma(before, coefficient), last
        total = total.fma(eta, last)
    root = (size * 0.5).apply("sqrt")
    gaussian = positive_erfcx(side * eta * root) * root * math.sqrt(math.pi)
    return gaussian.fma(before.fma(reciprocal, 1), side * total)
