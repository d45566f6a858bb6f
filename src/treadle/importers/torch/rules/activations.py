"""Activations and softmax. The others reach these, or plain arithmetic, by decomposition."""

from __future__ import annotations

import math
from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.torch.rules.operands import is_zero, on_an_axis, scalar
from treadle.importers.torch.rules.registry import rules
from treadle.ir.dtypes import KIND


def _elu(x: td.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> td.Array:
    return td.where(x > 0, x * scale, td.expm1(td.where(x > 0, 0, x) * input_scale) * (alpha * scale))


def _hardtanh(x: td.Array, min_val: Any = -1, max_val: Any = 1) -> td.Array:
    low, high = scalar(max(min_val, 0) if KIND[x.dtype] == "u" else min_val, x.dtype), scalar(max_val, x.dtype)
    x = td.where(x <= low, low, x)
    return td.where(x >= high, high, x)


def _safe_softmax(x: td.Array, dim: int, dtype: Any = None) -> td.Array:
    """A row that is wholly masked with -inf gives zeros."""
    is_masked = (x == -math.inf).all(dim, keepdims=True)
    return x if is_zero(x.size) else td.where(is_masked, 0, nn.softmax(td.where(is_masked, 0, x), dim))


rules(
    {
        "relu": lambda x: nn.relu(x),
        "leaky_relu": lambda x, negative_slope=0.01: td.where(x > 0, x, x * negative_slope),
        "elu": _elu,
        "hardtanh": _hardtanh,
        "gelu": lambda x, approximate="none": nn.gelu(x, approximate),
        "silu": lambda x: nn.silu(x),
        "threshold_backward": lambda grad, x, threshold: td.where(x <= threshold, 0, grad),
        "hardshrink_backward softshrink_backward": lambda grad, x, lambd: td.where(abs(x) <= lambd, 0, grad),
        "_safe_softmax": on_an_axis(_safe_softmax),
        "_softmax": on_an_axis(lambda x, dim, half_to_float: nn.softmax(x, dim) if not is_zero(x.size) else x),
        "_log_softmax": on_an_axis(lambda x, dim, half_to_float: nn.log_softmax(x, dim) if not is_zero(x.size) else x),
    },
    "result",
)
