"""Limiting the size of gradients."""

from __future__ import annotations

from typing import Any

from treadle import tree
from treadle.core.array import Array
from treadle.ir.scope import here
from treadle.nn.module import Parameter
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike
from treadle.ops.conversion import asarray
from treadle.ops.creation import zeros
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
    squares = (ops.square(abs(widened("clip_grad_norm", leaf)[0])).sum() for leaf in tree.leaves(grads))
    norm = ops.sqrt(sum(squares, zeros(())))
    scale = ops.minimum(max_norm / (norm + 1e-6), 1)
    return tree.map(lambda leaf: (leaf * scale).astype(asarray(leaf).dtype), grads), norm
