"""Draws of floats that are a function of uniform ones."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.core.array import Array
from treadle.core.convert import number_kind
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, float32, float64, int32, int64
from treadle.ir.scope import here
from treadle.ops import elementwise as ops
from treadle.ops.arguments import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
)
from treadle.ops.conversion import asarray
from treadle.ops.shapes import broadcast_to
from treadle.random.arguments import as_parameter, draw_dtype, draw_shape, keyed_by_name, require_shape_first
from treadle.random.keys import encrypt, random_words


def _fraction(words: Array, dtype: DType) -> Array:
    """A float in [0, 1), from as many of the top bits as the dtype holds exactly."""
    precision = {dtypes.bfloat16: 8, dtypes.float16: 11, float32: 24, float64: 53}[dtype]
    top = (words >> (64 - precision)).astype(int64 if dtype is float64 else int32)
    return top.astype(dtypes.accumulator(dtype)) * 2.0**-precision


@keyed_by_name
def uniform(
    shape: ShapeLike | None = (),
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = None,
) -> Array:
    """Uniform in `[low, high)`."""
    require_shape_first("uniform", shape, low, high)
    dtype = draw_dtype("uniform", dtype, "f", "a floating-point")
    low, high = as_parameter("uniform", low, dtype), as_parameter("uniform", high, dtype)
    fraction = _fraction(random_words("uniform", draw_shape("uniform", shape, low, high), key), dtype)
    low, high = broadcast_to(low, fraction.shape), broadcast_to(high, fraction.shape)
    value = ops.maximum(low * (1 - fraction) + high * fraction, ops.minimum(low, high)).astype(dtype)
    return ops.where((value >= high) & (low <= high), low, value)  # rounding can reach the end that is left out


@keyed_by_name
def normal(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Normal with mean 0 and variance 1, by the Box-Muller transform."""
    dtype = draw_dtype("normal", dtype, "f", "a floating-point")
    wide, words = dtypes.accumulator(dtype), random_words("normal", shape, key)
    more = encrypt(words, words) if wide is float64 else words << 32
    chance = 1 - _fraction(words, wide)  # that the radius is larger
    if wide is float32:  # 24 bits would end the tails at 5.8, so the 16 that go unused divide the last step
        high, low = (words >> 32).astype(int32), words.astype(int32)
        spare = ((high & 0xFF) << 8) | (low & 0xFF)
        chance = ops.where(chance == 2.0**-24, (spare + 1).astype(float32) * 2.0**-40, chance)
    radius = ops.sqrt(-2 * ops.log(chance))
    return (radius * ops.cos(2 * math.pi * _fraction(more, wide))).astype(dtype)


def open_fraction(words: Array) -> Array:
    """A float64 in (0, 1), which is as likely to be `u` as `1 - u`."""
    return ((words >> 12).astype(int64).astype(float64) + 0.5) * 2.0**-52


def _from_quantiles(
    name: str, shape: ShapeLike | None, key: ArrayLike | None, dtype: DTypeLike, quantile: Callable[[Array], Array]
) -> Array:
    """Sample by the inverse CDF, in float64 whatever the dtype, so that the tails reach as far as they should."""
    dtype = draw_dtype(name, dtype, "f", "a floating-point")
    return quantile(open_fraction(random_words(name, shape, key))).astype(dtype)


@keyed_by_name
def exponential(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Exponential, with the density `exp(-x)` above 0."""
    return _from_quantiles("exponential", shape, key, dtype, lambda u: -ops.log(u))


@keyed_by_name
def gumbel(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Gumbel, with the distribution function `exp(-exp(-x))`."""
    return _from_quantiles("gumbel", shape, key, dtype, lambda u: -ops.log(-ops.log(u)))


@keyed_by_name
def laplace(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Laplace, with the density `exp(-abs(x)) / 2`."""
    return _from_quantiles("laplace", shape, key, dtype, lambda u: ops.sign(0.5 - u) * ops.log1p(-abs(2 * u - 1)))


@keyed_by_name
def logistic(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Logistic, with the distribution function `sigmoid(x)`."""
    return _from_quantiles("logistic", shape, key, dtype, lambda u: ops.log(u / (1 - u)))


@keyed_by_name
def cauchy(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Cauchy, with the density `1 / (pi * (1 + x * x))`."""
    return _from_quantiles("cauchy", shape, key, dtype, lambda u: -ops.cos(math.pi * u) / ops.sin(math.pi * u))


def _log_density(x: Array) -> Array:
    return -0.5 * (x * x + math.log(2 * math.pi))


def _log_tail(x: Array) -> Array:
    """The logarithm of the chance that a normal draw is above `x`."""
    near, far = ops.minimum(x, 4), ops.clip(x, 4, 1e12)
    numerator, denominator = far, asarray(1, float64)
    for term in range(20, 0, -1):  # the density over the tail is x + 1 / (x + 2 / (x + ...))
        numerator, denominator = far * numerator + term * denominator, numerator
    by_fraction = _log_density(far) - ops.log(numerator / denominator)
    return ops.where(x < 4, ops.log(0.5 - 0.5 * ops.erf(near * math.sqrt(0.5))), by_fraction)


def _from_log_tail(log_tail: Array) -> Array:
    """The inverse of `_log_tail` for a chance of at most a half, by Newton's method."""
    t = ops.sqrt(-2 * log_tail)
    x = t - (2.30753 + 0.27061 * t) / (1 + 0.99229 * t + 0.04481 * t * t)  # Hastings's estimate
    for _ in range(3):
        reached = _log_tail(x)
        x = x + (reached - log_tail) * ops.exp(reached - _log_density(x))
    return x


@keyed_by_name
def truncated_normal(
    shape: ShapeLike | None = (),
    low: ArrayLike = -2.0,
    high: ArrayLike = 2.0,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = None,
) -> Array:
    """`normal`, given that it lies in `[low, high]`. Either bound may be infinite, or far out in a tail."""
    if number_kind(low) and number_kind(high) and not low <= high:
        raise ValueError(f"truncated_normal needs low <= high, but got {low} and {high}.{here()}")
    low, high = as_parameter("truncated_normal", low, float64), as_parameter("truncated_normal", high, float64)

    def quantile(u: Array) -> Array:
        above, below = (
            ops.logaddexp(ops.log1p(-u) + _log_tail(sign * low), ops.log(u) + _log_tail(sign * high))
            for sign in (1, -1)
        )
        size = _from_log_tail(ops.where(above < below, above, below))
        value = ops.clip(ops.where(above < below, size, -size), low, high)
        return ops.where(low <= high, value, math.nan)

    return _from_quantiles("truncated_normal", draw_shape("truncated_normal", shape, low, high), key, dtype, quantile)
