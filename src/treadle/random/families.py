"""Draws from distributions with shape parameters. All but `multivariate_normal` are computed in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from treadle import linalg, special, tree
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, number_kind
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, float64, uint64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import require
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, DTypeLike, ShapeLike, refusal, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import zeros
from treadle.ops.products import matmul
from treadle.random import samplers
from treadle.random.arguments import as_parameter, draw_dtype, draw_shape, keyed_by_name
from treadle.random.continuous import normal, open_fraction
from treadle.random.keys import encrypt, random_words


def _checked(name: str, x: ArrayLike, holds: Callable[[Any], Any], need: str) -> Array:
    """A parameter in float64. Python numbers, alone or in lists, are checked at once."""
    for number in tree.leaves(list(x) if isinstance(x, range) else x):
        if number_kind(number) in ("b", "i", "f") and not holds(number):
            raise ValueError(f"{name} needs {need}, but got {number}.{here()}")
    return as_parameter(name, x, float64)


def _concentration(name: str, parameter: str, x: ArrayLike) -> Array:
    return _checked(name, x, lambda value: 0 < value < math.inf, f"a finite {parameter} above 0")


def _lift(largest: Array) -> Array:
    """A factor for concentrations that are all so tiny that even the logarithms of their gamma draws would overflow.

    One draw then takes the whole share, with chances that depend only on their ratios.
    """
    return ops.where(largest < 1e-200, asarray(1e100, float64), 1)


def _sampled(sampler: samplers.Sampler, words: Array, *parameters: Array) -> Array:
    return wrap(sampler(*map(as_node, (words, *parameters))))


def _two_streams(words: Array) -> list[Array]:
    return [encrypt(words, asarray(number, uint64)) for number in range(2)]


def _rows(name: str, parameter: str, x: Array, rank: int) -> Array:
    """A stand-in with the shape of a stack of vectors or matrices, less their own axes."""
    if x.ndim < rank:
        raise ShapeError(f"{name} needs {parameter} to have {rank} or more axes, but got the shape {x.shape}.{here()}")
    return zeros(sizes_of(x)[:-rank])


@keyed_by_name
def gamma(shape: ShapeLike | None, a: ArrayLike, *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Gamma, with a density in proportion to `x**(a - 1) * exp(-x)`. Multiply by the scale."""
    dtype, a = draw_dtype("gamma", dtype, "f", "a floating-point"), _concentration("gamma", "a", a)
    return _sampled(samplers.gamma_draw, random_words("gamma", draw_shape("gamma", shape, a), key), a).astype(dtype)


@keyed_by_name
def beta(
    shape: ShapeLike | None, a: ArrayLike, b: ArrayLike, *, key: ArrayLike | None = None, dtype: DTypeLike = None
) -> Array:
    """Beta, with a density in proportion to `x**(a - 1) * (1 - x)**(b - 1)`."""
    dtype = draw_dtype("beta", dtype, "f", "a floating-point")
    a, b = _concentration("beta", "a", a), _concentration("beta", "b", b)
    first, second = _two_streams(random_words("beta", draw_shape("beta", shape, a, b), key))
    # By logarithms, since both gamma draws may underflow.
    lift = _lift(ops.maximum(a, b))
    log_odds = _sampled(samplers.log_gamma_draw, first, a * lift) - _sampled(samplers.log_gamma_draw, second, b * lift)
    return ops.sigmoid(log_odds).astype(dtype)


@keyed_by_name
def dirichlet(
    shape: ShapeLike | None, alpha: ArrayLike, *, key: ArrayLike | None = None, dtype: DTypeLike = None
) -> Array:
    """Dirichlet: shares that sum to 1 along the last axis, which is that of `alpha` and is not part of `shape`."""
    dtype, alpha = draw_dtype("dirichlet", dtype, "f", "a floating-point"), _concentration("dirichlet", "alpha", alpha)
    sizes = *draw_shape("dirichlet", shape, _rows("dirichlet", "alpha", alpha, 1)), sizes_of(alpha)[-1]
    if not require(1, sizes[-1]):
        raise ShapeError(f"dirichlet needs alpha to have a last axis that is not empty, but got {alpha.shape}.{here()}")
    alpha = alpha * _lift(alpha.max(-1, keepdims=True))
    logs = _sampled(samplers.log_gamma_draw, random_words("dirichlet", sizes, key), alpha)
    weights = ops.exp(logs - logs.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(dtype)


@keyed_by_name
def t(shape: ShapeLike | None, df: ArrayLike, *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Student's t, with `df` degrees of freedom. With infinitely many it is `normal`."""
    dtype, df = draw_dtype("t", dtype, "f", "a floating-point"), _checked("t", df, lambda x: x > 0, "df above 0")
    first, second = _two_streams(random_words("t", draw_shape("t", shape, df), key))
    half = ops.minimum(df, 1e30) / 2
    log_scale = (ops.log(half) - _sampled(samplers.log_gamma_draw, second, half)) / 2
    return (special.ndtri(open_fraction(first)) * ops.exp(log_scale)).astype(dtype)


@keyed_by_name
def multivariate_normal(
    shape: ShapeLike | None, mean: ArrayLike, cov: ArrayLike, *, key: ArrayLike | None = None, dtype: DTypeLike = None
) -> Array:
    """Normal vectors along a last axis, which is not part of `shape`. The covariance must be positive definite."""
    name = "multivariate_normal"
    dtype = draw_dtype(name, dtype, "f", "a floating-point")
    wide = dtypes.accumulator(dtype)
    mean, cov = as_parameter(name, mean, wide), as_parameter(name, cov, float64)
    sizes = draw_shape(name, shape, _rows(name, "mean", mean, 1), _rows(name, "cov", cov, 2))
    length = sizes_of(mean)[-1]
    if sizes_of(cov)[-2:] != (length, length):
        raise ShapeError(
            f"{name} needs a {length} x {length} cov for this mean, but got the shape {cov.shape}.{here()}"
        )
    noise, factor = normal((*sizes, length), key=key, dtype=wide), linalg.cholesky(cov).astype(wide).mT
    spread = matmul(noise if cov.ndim == 2 else noise[..., None, :], factor, dtype=wide)
    return (mean + spread.reshape(sizes_of(noise))).astype(dtype)


def _largest_count(dtype: DType) -> int:
    return min(int(dtypes.bounds(dtype)[1]), 2**53)


def _count_parameter(name: str, x: ArrayLike, holds: Callable[[Any], Any], need: str) -> Array:
    """An integer draw cannot be NaN, so a bad array raises too, when it is computed."""
    array = _checked(name, x, holds, need)
    return array if number_kind(x) else array + refusal(~holds(array), f"{name} needs {need}.")


@keyed_by_name
def poisson(shape: ShapeLike | None, lam: ArrayLike, *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Poisson, with the mean `lam`."""
    dtype = draw_dtype("poisson", dtype, "iu", "an integer")
    limit = int(_largest_count(dtype) - 10 * _largest_count(dtype) ** 0.5)  # so that every draw fits
    lam = _count_parameter("poisson", lam, lambda x: (x >= 0) & (x <= limit), f"lam from 0 to {limit} for {dtype}")
    words = random_words("poisson", draw_shape("poisson", shape, lam), key)
    return _sampled(samplers.poisson_draw, words, lam).astype(dtype)


@keyed_by_name
def binomial(
    shape: ShapeLike | None, n: ArrayLike, p: ArrayLike, *, key: ArrayLike | None = None, dtype: DTypeLike = None
) -> Array:
    """Binomial: the number of successes in `n` trials, each with the chance `p`."""
    dtype = draw_dtype("binomial", dtype, "iu", "an integer")
    limit = _largest_count(dtype)
    need = f"a whole n from 0 to {limit} for {dtype}"
    n = _count_parameter("binomial", n, lambda x: (x >= 0) & (x <= limit) & (x % 1 == 0), need)
    p = _count_parameter("binomial", p, lambda x: (x >= 0) & (x <= 1), "p from 0 to 1")
    words = random_words("binomial", draw_shape("binomial", shape, n, p), key)
    return _sampled(samplers.binomial_draw, words, n, p).astype(dtype)
