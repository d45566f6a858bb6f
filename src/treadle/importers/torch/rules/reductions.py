"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import treadle as td
from treadle.importers.torch.rules.operands import Sizes, axes, converted, on_an_axis, real_only, scalar, wide
from treadle.importers.torch.rules.registry import rules
from treadle.ir.dtypes import KIND


def _count(x: td.Array, dims: Sizes | None) -> int:
    return x.size if dims is None else math.prod(x.shape[dim] for dim in dims)


def _variance(x: td.Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> td.Array:
    """With no degrees of freedom left, it divides by zero."""
    x, dims = wide(x), axes(x, dim)
    centred = x - x.mean(dims, keepdims=True)
    squares = td.square(centred.real) + td.square(centred.imag) if KIND[x.dtype] == "c" else td.square(centred)
    freedom = scalar(_count(x, dims), squares.dtype) - (1 if correction is None else correction)
    return squares.sum(dims, keepdims=keepdim) / td.maximum(freedom, 0)


def _root(x: td.Array, exponent: float = 0.5) -> td.Array:
    """The root of a norm, whose derivative at zero is zero."""
    safe = td.where(x == 0, 1, x)
    return td.where(x == 0, 0, td.sqrt(safe) if exponent == 0.5 else safe**exponent)


def norm(x: td.Array, p: float, dims: Sizes | None, keepdim: bool = False) -> td.Array:
    size = abs(wide(x))
    if math.isinf(p):
        return size.max(dims, keepdims=keepdim, initial=0) if p > 0 else size.min(dims, keepdims=keepdim)
    if p in (0, 1):
        return (size if p else (size != 0).astype(size.dtype)).sum(dims, keepdims=keepdim)
    if p < 0:
        return (size**p).sum(dims, keepdims=keepdim) ** (1 / p)
    return _root((td.square(size) if p == 2 else _root(size, p)).sum(dims, keepdims=keepdim), 1 / p)


def _logical(name: str) -> Callable[..., td.Array]:
    """Unlike other reductions, these take an empty list for no axes."""
    return lambda x, dim=None, keepdim=False: getattr(converted(x, td.bool), name)(
        () if dim == [] else axes(x, dim), keepdims=keepdim
    )


def _position(name: str) -> Callable[..., td.Array]:
    return on_an_axis(lambda x, dim=None, keepdim=False: getattr(x, name)(dim, keepdims=keepdim))


def _extreme(name: str) -> Callable[..., Any]:
    """The values and their positions. The derivative goes to those positions alone."""

    def extreme(x: td.Array, dim: int, keepdim: bool = False) -> list[td.Array]:
        positions = getattr(x, name)(dim, keepdims=True)
        return [y if keepdim else y.squeeze(dim) for y in (td.take_along_axis(x, positions, dim), positions)]

    return on_an_axis(extreme)


def _running_extreme(function: Callable[..., td.Array]) -> Callable[..., Any]:
    """The values and their positions, which are the last of those that tie."""

    def extreme(x: td.Array, dim: int) -> tuple[td.Array, td.Array]:
        steps = td.arange(x.shape[dim], dtype=td.int64).reshape(x.shape[dim], *[1] * (x.ndim - 1 - dim % x.ndim))
        positions = td.cummax(td.where((x == function(td.stop_gradient(x), dim)) | (x != x), steps, 0), dim)
        return td.take_along_axis(x, positions, dim), positions

    return on_an_axis(extreme)


def _running_logsumexp(x: td.Array, dim: int) -> td.Array:
    def step(total: td.Array, row: td.Array) -> tuple[td.Array, td.Array]:
        total = td.logaddexp(total, row)
        return total, total

    rows = td.moveaxis(real_only(x), dim, 0)
    return td.moveaxis(td.scan(step, td.full(rows.shape[1:], -math.inf, x.dtype), rows)[1], 0, dim)


rules(
    {
        "sum": lambda x, dim=None, keepdim=False, *, dtype: x.sum(axes(x, dim), keepdims=keepdim),
        "prod": lambda x, dim=None, keepdim=False, *, dtype: x.prod(axes(x, dim), keepdims=keepdim),
        "mean": lambda x, dim=None, keepdim=False, *, dtype: x.mean(axes(x, dim), keepdims=keepdim),
        "cumsum": on_an_axis(lambda x, dim, *, dtype: x.cumsum(dim)),
        "cumprod": on_an_axis(lambda x, dim, *, dtype: x.cumprod(dim)),
        "logcumsumexp": on_an_axis(_running_logsumexp),
    },
    "result",
)
rules(
    {
        "amax max.default": lambda x, dim=(), keepdim=False: x.max(axes(x, dim), keepdims=keepdim),
        "amin min.default": lambda x, dim=(), keepdim=False: x.min(axes(x, dim), keepdims=keepdim),
        "max.dim": _extreme("argmax"),
        "min.dim": _extreme("argmin"),
        "argmax": _position("argmax"),
        "argmin": _position("argmin"),
        "cummax": _running_extreme(td.cummax),
        "cummin": _running_extreme(td.cummin),
        "any": _logical("any"),
        "all": _logical("all"),
        "var.correction": _variance,
        "var.dim": lambda x, dim, unbiased=True, keepdim=False: _variance(
            x, dim, correction=int(unbiased), keepdim=keepdim
        ),
        "std.correction": lambda x, dim=None, *, correction=None, keepdim=False: _root(
            _variance(x, dim, correction=correction, keepdim=keepdim)
        ),
        "var_mean.correction": lambda x, dim=None, *, correction=None, keepdim=False: (
            _variance(x, dim, correction=correction, keepdim=keepdim),
            wide(x).mean(axes(x, dim), keepdims=keepdim),
        ),
        "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False, *, dtype: norm(
            x.astype(td.result_type(x.dtype, dtype)), ord, axes(x, dim), keepdim
        ),
    }
)
