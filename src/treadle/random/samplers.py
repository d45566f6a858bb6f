"""Rejection samplers, as elementwise primitives.

Each maps a random word and its parameters to a draw, in float64. The word is the key of a private stream of uniform
numbers, so an element's draw does not depend on how many tries its neighbours take, and the loop stays in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.dtypes import DType, float64, int32, uint64
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import Node
from treadle.ir.loops.scalar import Scalar
from treadle.primitives.arithmetic import maximum, mul
from treadle.primitives.threefry import threefry
from treadle.primitives.transcendental import exp, log
from treadle.special.formula import Derivatives, Formula
from treadle.special.formulas.approximation import patched
from treadle.special.formulas.incomplete import log_gamma_quantile_slope
from treadle.special.formulas.normal import ndtri
from treadle.special.formulas.saddle_point import log1p_remainder, log_poisson

#: A try succeeds at least seven times in ten, so this many all fail less often than once in 1e100.
_MAX_TRIES = 200
#: Counts with a smaller mean are drawn by inversion.
_SMALL_MEAN = 10


class Sampler(Formula):
    def result_dtype(self, operands: Sequence[DType]) -> DType:
        if operands[0] is not uint64 or any(dtype is not float64 for dtype in operands[1:]):
            raise DTypeError(f"{self.name} needs a uint64 and float64s, but got {' and '.join(map(str, operands))}.")
        return float64

    def _on_scalars(self, *operands: Any) -> Scalar:
        return self.formula(*operands)


def _uniform(word: Scalar, counter: Scalar) -> Scalar:
    """A float64 in (0, 1). The random bits are the fraction of one in [1, 2)."""
    bits = threefry.scalar(word, counter)
    return ((bits >> 12) | (1023 << 52)).bitcast(float64) - (1 - 2.0**-53)


def _first_accepted(needed: Scalar, word: Scalar, attempt: Callable[[Scalar, Scalar], tuple[Scalar, Scalar]]) -> Scalar:
    """Where it is `needed`, try until `attempt`, given two uniform numbers, says that it accepts its candidate."""

    def step(k: Scalar, _: Scalar) -> list[Scalar]:
        counter = k.cast(int32).cast(uint64) << 1
        is_accepted, candidate = attempt(_uniform(word, counter), _uniform(word, counter | 1))
        return [~is_accepted, candidate]

    zero = (word & 0).bitcast(float64)  # with as many lanes as the word
    return needed.iterate(step, [zero], _MAX_TRIES)[0]


def _gamma_factors(word: Scalar, a: Scalar) -> tuple[Scalar, Scalar]:
    """A gamma draw as `first * exp(second)`, by Marsaglia and Tsang's method: the cube of a shifted normal draw.

    Below 1, it is a draw at `a + 1`, times a uniform number to the power `1 / a`.
    """
    scale = (a < 1).select(a + 1, a) - 1 / 3
    spread = (1 / 3) / scale.apply("sqrt")

    def attempt(u: Scalar, v: Scalar) -> tuple[Scalar, Scalar]:
        x = ndtri(u)
        t, square = x * spread, x * x

        def passes() -> Scalar:
            """Their test, with the terms taken out that cancel at a large `a`."""
            remainder = ((t < -0.5) | (t > 1)).select((t - (t + 1).apply("log")) / (t * t), log1p_remainder(t))
            return (t > -1) & (v.apply("log") < square * (1 / 6 - remainder * (1 / 3) - t * (1 / 9)))

        is_squeezed = v < (square * square).fma(-0.0331, 1)
        return patched(is_squeezed, ~is_squeezed, passes), t + 1

    is_valid = (a > 0) & (a < math.inf)
    root = _first_accepted(is_valid, word, attempt)
    exponent = patched(a.literal(0), a < 1, lambda: _uniform(word, word.literal(0)).apply("log") / a.at_least(1e-306))
    return is_valid.select(scale * (root * root * root), math.nan), exponent


def _gamma(word: Scalar, a: Scalar) -> Scalar:
    value, exponent = _gamma_factors(word, a)
    return patched(value, a < 1, lambda: value * exponent.apply("exp"))


def _log_gamma(word: Scalar, a: Scalar) -> Scalar:
    value, exponent = _gamma_factors(word, a)
    return value.apply("log") + exponent


def _by_inversion(needed: Scalar, word: Scalar, first: Scalar, ratio: Callable[[Scalar], Scalar]) -> Scalar:
    """Count up until the chances pass a uniform number. That of 0 is `first`, and `ratio(k)` leads on to that of k."""

    def step(k: Scalar, _: Scalar, rest: Scalar, chance: Scalar) -> list[Scalar]:
        chance = chance * ratio(k)
        # Rounding may leave a rest that the whole tail cannot use up.
        return [(rest > chance) & (chance * ratio(k + 1) > 1e-20), k, rest - chance, chance]

    rest = _uniform(word, word.literal(0)) - first
    return (needed & (rest > 0)).iterate(step, [first.literal(0), rest, first], _MAX_TRIES)[0]


def _by_transformed_rejection(
    needed: Scalar, word: Scalar, hat: Sequence[Scalar], log_chance: Callable[[Scalar], Scalar]
) -> Scalar:
    """Hörmann's method: round a transformed uniform number, and accept most candidates without a logarithm."""
    centre, tails, width, height, squeeze = hat

    def attempt(u: Scalar, v: Scalar) -> tuple[Scalar, Scalar]:
        margin = 0.5 - abs(u - 0.5)
        k = (tails * 2 / margin + width).fma(u - 0.5, centre).apply("floor")

        def passes() -> Scalar:
            return (k >= 0) & ((v * height / (tails / (margin * margin) + width)).apply("log") <= log_chance(k))

        is_squeezed = (margin >= 0.07) & (v <= squeeze)
        return patched(is_squeezed, ~is_squeezed, passes), k

    return _first_accepted(needed, word, attempt)


def _poisson(word: Scalar, mean: Scalar) -> Scalar:
    def large() -> Scalar:
        width, log_mean = mean.apply("sqrt").fma(2.53, 0.931), mean.apply("log")
        height, squeeze = 1.1239 + 1.1328 / (width - 3.4), 0.9277 - 3.6224 / (width - 2)
        hat = mean + 0.43, width.fma(0.02483, -0.059), width, height, squeeze
        return _by_transformed_rejection(is_large, word, hat, lambda k: log_poisson(k, mean, mean - k, log_mean))

    is_small, is_large = mean < _SMALL_MEAN, mean >= _SMALL_MEAN
    small = patched(
        mean, is_small, lambda: _by_inversion(is_small, word, (-mean).apply("exp"), lambda k: mean * (1 / k))
    )
    return patched(small, is_large, large)


def _binomial(word: Scalar, n: Scalar, chance: Scalar) -> Scalar:
    p = chance.at_most(1 - chance)  # count the rarer outcome
    mean, odds = n * p, p / (1 - p)

    def small() -> Scalar:
        first = (n * (-p).apply("log1p")).apply("exp")
        return _by_inversion(is_small, word, first, lambda k: odds * (n - (k - 1)) * (1 / k))

    def large() -> Scalar:
        deviation, logs = (mean * (1 - p)).apply("sqrt"), (mean.apply("log"), (n - mean).apply("log"))
        width = deviation.fma(2.53, 1.15)
        tails, height = width.fma(0.0248, p.fma(0.01, -0.0873)), (2.83 + 5.1 / width) * deviation

        def log_chance(k: Scalar) -> Scalar:
            """Up to a constant: the two outcomes are Poisson counts, given their sum."""
            both = log_poisson(k, mean, mean - k, logs[0]) + log_poisson(n - k, n - mean, k - mean, logs[1])
            return (k <= n).select(both, -math.inf)

        peak, hat = log_chance((mean + p).apply("floor")), (mean + 0.5, tails, width, height, 0.92 - 4.2 / width)
        return _by_transformed_rejection(is_large, word, hat, lambda k: log_chance(k) - peak)

    is_small, is_large = mean < _SMALL_MEAN, mean >= _SMALL_MEAN
    count = patched(patched(mean, is_small, small), is_large, large)
    return (chance > 0.5).select(n - count, count)


# A draw is differentiated as the quantile that it is: it moves with `a` so that its distribution function stays put.
quantile_slope = Derivatives("log_gamma_quantile_slope", log_gamma_quantile_slope, cost=1500)


def _log_slope(a: Node, x: Node, log_x: Node) -> Node:
    return quantile_slope.bind((a, x, log_x), (0, 0, 0))


gamma_draw = Sampler(
    "gamma_draw",
    _gamma,
    None,
    lambda t, out, word, a: mul(t, mul(out, _log_slope(a, out, log(maximum(out, 5e-324))))),
    cost=400,
)
log_gamma_draw = Sampler(
    "log_gamma_draw", _log_gamma, None, lambda t, out, word, a: mul(t, _log_slope(a, exp(out), out)), cost=400
)
poisson_draw = Sampler("poisson_draw", _poisson, None, None, cost=500)
binomial_draw = Sampler("binomial_draw", _binomial, None, None, None, cost=800)
