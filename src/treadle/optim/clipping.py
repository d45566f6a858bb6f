"""Limiting the size of gradients."""

from __future__ import annotations

from typing import Any

from treadle import tree
from treadle.core.array import Array
from treadle.ir.dtypes import float32, float64, real_dtype, widest
from treadle.ir.scope import here
from treadle.nn.module import Parameter
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike
from treadle.ops.centring import root, safe_scale, squared_magnitude
from treadle.ops.conversion import asarray
from treadle.ops.creation import zeros
from treadle.ops.datatypes import result_type
from treadle.ops.reductions import widened


def clip_grad_norm(grads: Any, max_norm: ArrayLike) -> tuple[Any, Array]:
    """The gradients, scaled so that their joint norm is at most `max_norm`, and the norm that they had."""
    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ValueError(f"clip_grad_norm needs a norm of at least 0, but got {max_norm}.{here()}")
    if any(isinstance(leaf, Parameter) for leaf in tree.leaves(grads)):
        raise TypeError(
            "clip_grad_norm needs gradients, but got parameters. It changes nothing in place: write "
            f"`grads, norm = clip_grad_norm(grads, max_norm)`.{here()}"
        )
    leaves = [widened("clip_grad_norm", leaf)[0] for leaf in tree.leaves(grads)]
    dtype = real_dtype(result_type(float32, *leaves))
    # The squares of narrower floats always fit in float64, which saves a pass to find their scale.
    leaves = [leaf.astype(widest(leaf.dtype)) for leaf in leaves]
    zero = zeros((), float64)
    scale = safe_scale(sum((abs(leaf).sum() for leaf in leaves), zero)) if dtype is float64 else 1
    scaled_norm = root(sum((squared_magnitude(leaf * scale).sum() for leaf in leaves), zero))
    factor = ops.minimum(asarray(max_norm, float64) * scale / (scaled_norm + 1e-6 * scale), 1)
    clipped = tree.map(lambda leaf: (leaf * factor).astype(asarray(leaf).dtype), grads)
    return clipped, (scaled_norm / scale).astype(dtype)
