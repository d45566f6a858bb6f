"""Random ops. They draw from `td.random`'s state, unless they have a `seed`.

An op with a seed gives the same values at every call, as in ONNX's reference implementation, and from the same
generator, NumPy's `RandomState`. They are a constant of the program, so their shape is fixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Raw, as_array, is_known
from treadle.ir.dtypes import accumulator


def _draws(kind: str, shape: Sequence[int], dtype: Any, seed: float | None) -> td.Array:
    """Standard draws, which are "uniform" or "normal"."""
    if seed is None:
        return getattr(td.random, kind)(tuple(shape), dtype=dtype)
    generator = np.random.RandomState(int(seed) % 2**32)
    return td.asarray(getattr(generator, kind)(size=[int(size) for size in shape])).astype(dtype)


@rule("RandomUniform")
def _uniform(*, shape: Any, dtype: Any = td.float32, low: float = 0, high: float = 1, seed: Any = None) -> td.Array:
    return _draws("uniform", shape, dtype, seed) * (high - low) + low


@rule("RandomNormal")
def _normal(*, shape: Any, dtype: Any = td.float32, mean: float = 0, scale: float = 1, seed: Any = None) -> td.Array:
    return _draws("normal", shape, dtype, seed) * scale + mean


def _chosen(dtype: Any, x: td.Array) -> Any:
    return x.dtype if dtype is None else dtype


rules(
    {
        "RandomUniformLike": lambda x, *, dtype=None, low=0.0, high=1.0, seed=None: _uniform(
            shape=x.shape, dtype=_chosen(dtype, x), low=low, high=high, seed=seed
        ),
        "RandomNormalLike": lambda x, *, dtype=None, mean=0.0, scale=1.0, seed=None: _normal(
            shape=x.shape, dtype=_chosen(dtype, x), mean=mean, scale=scale, seed=seed
        ),
        "Bernoulli": lambda p, *, dtype=None, seed=None: (
            _draws("uniform", p.shape, accumulator(p.dtype), seed) < p
        ).astype(_chosen(dtype, p)),
    }
)


@rule("Multinomial")
def _multinomial(logits: td.Array, *, dtype: Any = td.int32, sample_size: int = 1, seed: Any = None) -> td.Array:
    """By the Gumbel-max trick."""
    draws = _draws("uniform", (logits.shape[0], sample_size, logits.shape[1]), accumulator(logits.dtype), seed)
    return (logits[:, None] - td.log(-td.log(draws))).argmax(-1).astype(dtype)


@rule("Dropout")
def _dropout(x: td.Array, ratio: Any = None, training: Raw = None, *, seed: Any = None) -> tuple[td.Array, td.Array]:
    if training is None or (is_known(training) and not training.any()):
        return x, td.ones(x.shape, td.bool)
    share = td.where(as_array(training), 0.5 if ratio is None else ratio, 0).reshape(()).astype(accumulator(x.dtype))
    is_kept = _draws("uniform", x.shape, share.dtype, seed) >= share
    return td.where(is_kept, x / (1 - share), 0).astype(x.dtype), is_kept
