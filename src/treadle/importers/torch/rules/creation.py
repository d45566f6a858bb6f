"""New tensors, copies and random draws."""

from __future__ import annotations

from typing import Any

import treadle as td
from treadle.importers.torch.rules.registry import rule, rules

rules(
    {
        "clone _to_copy lift_fresh_copy": lambda x, *, dtype: x,
        "copy": lambda x, source, non_blocking=False: td.broadcast_to(source, x.shape),
        "full": lambda size, value, *, dtype: td.full(size, value, dtype),
        "full_like": lambda x, value, *, dtype: td.full(x.shape, value, dtype),
        "scalar_tensor": lambda value, *, dtype: td.full((), value, dtype),
        "empty.memory_format": lambda size, *, dtype: td.zeros(size, dtype),
        "arange": lambda start, end=None, step=1, *, dtype: td.arange(start, end, step, dtype),
    }
)


@rule("native_dropout")
def _dropout(x: td.Array, p: float, train: bool | None, *, key: Any) -> tuple[td.Array, td.Array]:
    if train is False:
        return x, td.ones(x.shape, td.bool)
    kept = ~td.random.bernoulli(x.shape, p, key=key)
    return _dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


@rule("native_dropout_backward")
def _dropout_backward(grad: td.Array, kept: td.Array, scale: float) -> td.Array:
    return td.where(kept, grad * scale, 0)
