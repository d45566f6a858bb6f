"""Elementwise ops."""

from __future__ import annotations

from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.torch.rules.registry import rule, rules

_SAME_NAMES = "exp log sqrt rsqrt sin cos tanh sigmoid erf reciprocal minimum maximum"
rules({name: getattr(td, name) for name in _SAME_NAMES.split()}, "result")
rules(
    {
        "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
        "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
        "rsub": lambda x, y, alpha=1: y - (x if alpha == 1 else alpha * x),
        "mul": lambda x, y: x * y,
        "div.Tensor div.Scalar": lambda x, y: x / y,
        "pow": lambda x, y: x**y,
        "neg": lambda x: -x,
        "bitwise_and": lambda x, y: x & y,
        "bitwise_or": lambda x, y: x | y,
        "bitwise_not": lambda x: ~x,
        "relu": lambda x: nn.relu(x),
        "gelu": lambda x, approximate="none": nn.gelu(x, approximate),
        "silu": lambda x: nn.silu(x),
        "threshold_backward": lambda grad, x, threshold: td.where(x <= threshold, 0, grad),
    },
    "result",
)
rules({"abs": lambda x: abs(x), "logical_not": lambda x: td.logical_not(x)})
rules(
    {"eq": td.equal, "ne": td.not_equal, "lt": td.less, "le": td.less_equal, "gt": td.greater, "ge": td.greater_equal},
    "operands",
)
rule("where.self", "result", promotes_from=1)(lambda condition, x, y: td.where(condition, x, y))


@rule("masked_fill")
def _masked_fill(x: td.Array, mask: td.Array, value: Any) -> td.Array:
    return td.where(mask, td.asarray(value, x.dtype), x)
