"""Random draws. They have PyTorch's distributions, and Treadle's numbers."""

from __future__ import annotations

from functools import partial
from typing import Any

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import Sizes, wide
from treadle.importers.torch.rules.registry import rule, rules
from treadle.ir.dtypes import KIND, DType, accumulator


def _uniform(size: Sizes, low: float = 0.0, high: float = 1.0, *, dtype: DType, key: Any) -> td.Array:
    if KIND[dtype] != "f":
        raise Unsupported(str(dtype))
    return td.random.uniform(size, low, high, key=key, dtype=dtype)


def _normal(size: Sizes, mean: Any = 0.0, std: Any = 1.0, *, dtype: DType, key: Any) -> td.Array:
    if KIND[dtype] != "f":
        raise Unsupported(str(dtype))
    if isinstance(std, td.Array):
        td.check(std >= 0, "A normal draw needs a standard deviation of at least 0.")
    return td.stop_gradient(mean + std * td.random.normal(size, key=key, dtype=accumulator(dtype)))


def _integers(size: Sizes, low: int, high: int, key: Any) -> td.Array:
    return td.random.randint(size, low, high, key=key, dtype=td.int64)


def _bernoulli(x: td.Array, p: Any = None, *, key: Any) -> td.Array:
    p = x if p is None else p
    if isinstance(p, td.Array):
        td.check((p >= 0) & (p <= 1), "A probability must be between 0 and 1.")
    return td.random.bernoulli(x.shape, p, key=key)


def _shape_of(*parameters: Any) -> Sizes:
    return td.broadcast_shapes(*(x.shape for x in parameters if isinstance(x, td.Array)))


rules(
    {
        "rand.default": lambda size, *, dtype, key: _uniform(size, dtype=dtype, key=key),
        "rand_like.default": lambda x, *, dtype, key: _uniform(x.shape, dtype=dtype, key=key),
        "uniform": lambda x, low=0.0, high=1.0, *, key: _uniform(x.shape, low, high, dtype=x.dtype, key=key),
        "randn.default": lambda size, *, dtype, key: _normal(size, dtype=dtype, key=key),
        "randn_like.default normal_functional": lambda x, mean=0.0, std=1.0, *, dtype, key: _normal(
            x.shape, mean, std, dtype=dtype, key=key
        ),
        "normal": lambda mean, std=1.0, size=None, *, dtype, key: _normal(
            _shape_of(mean, std) if size is None else size, mean, std, dtype=dtype, key=key
        ),
        "randint.default": lambda high, size, *, dtype, key: _integers(size, 0, high, key),
        "randint.low": lambda low, high, size, *, dtype, key: _integers(size, low, high, key),
        "randint_like.default": lambda x, high, *, dtype, key: _integers(x.shape, 0, high, key),
        "randint_like.low_dtype": lambda x, low, high, *, dtype, key: _integers(x.shape, low, high, key),
        "randperm.default": lambda n, *, dtype, key: td.random.permutation(td.arange(n, dtype=td.int64), key=key),
        "bernoulli": _bernoulli,
        "exponential": lambda x, lambd=1.0, *, key: (
            td.random.exponential(x.shape, key=key, dtype=wide(x).dtype) / lambd
        ),
        "poisson": lambda x, *, key: td.random.poisson(x.shape, td.stop_gradient(x), key=key),
    }
)


@rule("multinomial")
def _multinomial(weights: td.Array, count: int, replacement: bool = False, *, key: Any) -> td.Array:
    weights = td.stop_gradient(wide(weights))
    is_valid = ((weights >= 0) & td.isfinite(weights)).all() & (weights.sum(-1) > 0).all()
    td.check(is_valid, "multinomial needs finite weights of at least 0, with a positive sum.")
    if not replacement:
        return td.top_k(td.log(weights) + td.random.gumbel(weights.shape, key=key, dtype=weights.dtype), count)[1]
    totals = weights.astype(td.float64).cumsum(-1)
    draws = td.random.uniform((*weights.shape[:-1], count), key=key, dtype=td.float64) * totals[..., -1:]
    search = partial(td.searchsorted, side="right")
    return search(totals, draws) if weights.ndim == 1 else td.vmap(search)(totals, draws)


@rule("native_dropout")
def _dropout(x: td.Array, p: float, train: bool | None, *, key: Any) -> tuple[td.Array, td.Array]:
    if train is False:
        return x, td.ones(x.shape, td.bool)
    kept = ~td.random.bernoulli(x.shape, p, key=key)
    return _dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


@rule("native_dropout_backward")
def _dropout_backward(grad: td.Array, kept: td.Array, scale: float) -> td.Array:
    """A product, so that a NaN or an infinity that is dropped gives NaN."""
    return wide(grad) * kept * scale
