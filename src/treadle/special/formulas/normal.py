"""The normal distribution's tails and quantiles, the error functions that go with them, and `logit`."""

from __future__ import annotations

import math

from treadle.ir.loops.scalar import Scalar
from treadle.special.formulas.approximation import fitted, patched, rational

_ROOT_HALF = math.sqrt(0.5)
_PEAK = 1 / math.sqrt(2 * math.pi)


def _size(x: Scalar) -> Scalar:
    """`abs(x)`, but with a slope of 1 at 0, to go with a choice by `x < 0`."""
    return (x < 0).select(-x, x)


def _gaussian(x: Scalar, scale: float) -> Scalar:
    """`exp(scale * x**2)` for a power of two, corrected for the rounding of the square, which exp would magnify."""
    size = _size(x).at_most(40)
    square = size * size
    return (square * scale).apply("exp") * size.fma(size, -square).fma(scale, 1)


def _erfcx_factor(x: Scalar) -> Scalar:
    """`erfcx(x) * (1 + 2x)` for a positive x. It stays between 1 and 1.3, and is smooth in `x / (x + 3)`."""
    rest = 3 / (x + 3)
    return (1 - rest).fma(fitted("erfcx", rest.fma(-2, 1)), 1)


def positive_erfcx(x: Scalar) -> Scalar:
    return _erfcx_factor(x) * 0.5 / (x + 0.5)


def erfcx(x: Scalar) -> Scalar:
    value = positive_erfcx(_size(x))
    return patched(value, x < 0, lambda: _gaussian(x, 1) * 2 - value)


def normal_density(x: Scalar) -> Scalar:
    return _gaussian(x, -0.5) * _PEAK


def _scaled_tail(x: Scalar) -> Scalar:
    """The chance that a normal draw is above `abs(x)`, times `exp(x**2 / 2)`."""
    return positive_erfcx(_size(x) * _ROOT_HALF) * 0.5


def ndtr(x: Scalar) -> Scalar:
    tail = _scaled_tail(x) * _gaussian(x, -0.5)
    return (x < 0).select(tail, 1 - tail)


def log_ndtr(x: Scalar) -> Scalar:
    """One logarithm serves both sides. On the right it is corrected for the rounding of `1 - tail`."""
    scaled = _scaled_tail(x)
    tail = scaled * _gaussian(x, -0.5)
    rounded = 1 - tail
    log = (x < 0).select(scaled, rounded).apply("log")
    return (x < 0).select((x * -0.5).fma(x, log), log - ((rounded - 1) + tail) / rounded)


def log_ndtr_slope(x: Scalar) -> Scalar:
    """The density over the distribution function. On the left, their exponentials cancel."""
    scaled = _size(x.at_most(40)) * _ROOT_HALF  # beyond which the density is 0
    hazard = (scaled + 0.5) * (4 * _PEAK) / _erfcx_factor(scaled)  # the density over the tail beyond abs(x)
    density = normal_density(x)
    return (x < 0).select(x.eq(-math.inf).select(-x, hazard), density / (1 - density / hazard))


def _inverse_erf(y: Scalar, margin: Scalar) -> Scalar:
    """`erfinv(y)`, given `1 - abs(y)` apart. Near 0 it is y times a smooth function of `-log(1 - y**2)`."""
    w = -(margin * (2 - margin)).apply("log")

    def in_tail() -> Scalar:
        root = (-margin.apply("log")).apply("sqrt")
        return margin.eq(0).select(math.inf, root.fma(rational("erfcinv", root), root)).apply("copysign", y)

    return patched(y * rational("erfinv", w), w > 6.25, in_tail)


def erfinv(y: Scalar) -> Scalar:
    return _inverse_erf(y, 1 - abs(y))


def erfcinv(y: Scalar) -> Scalar:
    return _inverse_erf(1 - y, y.at_most(2 - y))


def ndtri(p: Scalar) -> Scalar:
    return _inverse_erf(p.fma(2, -1), p.at_most(1 - p) * 2) * math.sqrt(2)


def logit(p: Scalar) -> Scalar:
    """By `log1p`, which keeps the digits near a half. The odds against a subnormal p would overflow."""
    lead = p.fma(2, -1)
    value = (abs(lead) / p.at_most(1 - p)).apply("log1p").apply("copysign", lead)
    return patched((p > 1).select(math.nan, value), p < 1e-30, lambda: p.apply("log"))
