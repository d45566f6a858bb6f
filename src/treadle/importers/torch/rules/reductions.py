"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Sequence

import treadle as td
from treadle import nn
from treadle.importers.torch.rules.registry import rules


def axes(x: td.Array, dims: int | Sequence[int] | None) -> Sequence[int] | None:
    """No dims at all stand for every axis, and a scalar takes the dim 0."""
    return None if dims is None or x.ndim == 0 else [dims] if isinstance(dims, int) else dims or None


rules(
    {
        "sum": lambda x, dim=None, keepdim=False, *, dtype: x.sum(axes(x, dim), keepdims=keepdim),
        "mean": lambda x, dim=None, keepdim=False, *, dtype: x.mean(axes(x, dim), keepdims=keepdim),
        "cumsum": lambda x, dim, *, dtype: x.cumsum(dim) if x.ndim else x,
        "_softmax": lambda x, dim, half_to_float: nn.softmax(x, dim),
        "_log_softmax": lambda x, dim, half_to_float: nn.log_softmax(x, dim),
    },
    "result",
)
rules(
    {
        "amax": lambda x, dim=(), keepdim=False: x.max(axes(x, dim), keepdims=keepdim),
        "any": lambda x, dim=None, keepdim=False: x.any(axes(x, dim), keepdims=keepdim),
    }
)
