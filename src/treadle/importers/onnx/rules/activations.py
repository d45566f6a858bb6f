"""Activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import treadle as td
from treadle import nn
from treadle.importers.onnx.rules.axes import positions
from treadle.importers.onnx.rules.reductions import peak_and_excess
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.ir.dtypes import accumulator

#: The recurrent ops name these too.
ACTIVATIONS: dict[str, Any] = {
    "Relu": lambda x: nn.relu(x),
    "LeakyRelu": lambda x, *, alpha=0.01: nn.leaky_relu(x, alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: td.where(x > alpha, x, 0),
    "Elu": lambda x, *, alpha=1.0: nn.elu(x, alpha),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: td.clip(x * alpha + beta, 0, 1),
    "Softplus": lambda x: nn.softplus(x),
    "Softsign": lambda x: x / (1 + abs(x)),
}

rules(ACTIVATIONS)
rules(
    {
        "PRelu": lambda x, slope: td.where(x < 0, x * slope, x),
        "Selu": lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * nn.elu(x, alpha),
        "Celu": lambda x, *, alpha=1.0: td.where(x > 0, x, alpha * td.expm1(td.minimum(x, 0) / alpha)),
        "HardSwish": lambda x: nn.hardswish(x),
        "Mish": lambda x: nn.mish(x),
        "Swish": lambda x, *, alpha=1.0: nn.silu(x) if alpha == 1 else x * td.sigmoid(alpha * x),
    }
)


@rule("Gelu")
def _gelu(x: td.Array, *, approximate: Literal["none", "tanh"] = "none") -> td.Array:
    return nn.gelu(x, approximate)


def _softmax(x: td.Array, axis: int) -> td.Array:
    """In float16 each step is rounded, as in the function that defines the op. Only a sum that overflows is not."""
    if x.dtype != td.float16:
        return nn.softmax(x, axis)
    powers = td.exp(x - td.stop_gradient(x).max(axis, keepdims=True, initial=-td.inf))
    total = powers.sum(axis, dtype=td.float32, keepdims=True)
    return (powers / td.where(total > td.finfo(x.dtype).max, total, total.astype(x.dtype))).astype(x.dtype)


def _log_softmax(x: td.Array, axis: int) -> td.Array:
    """Unlike `nn.log_softmax`, it keeps the digits of a probability that is nearly 1, which ONNX requires."""
    peak, excess = peak_and_excess(wide := x.astype(accumulator(x.dtype)), axis)
    return (wide - peak - excess).astype(x.dtype)


def _hardmax(x: td.Array, axis: int) -> td.Array:
    return (positions(x.shape[axis], axis, x.ndim) == x.argmax(axis, keepdims=True)).astype(x.dtype)


def _over_axis(function: Callable[..., td.Array], is_old: bool = False) -> Callable[..., td.Array]:
    """Before opset 13, these ops are over all the axes from `axis` on, which is 1 by default."""

    def apply(x: td.Array, *, axis: Any = None, opset: int) -> td.Array:
        if is_old or opset < 13:
            return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)
        return function(x, -1 if axis is None else axis)

    return apply


rules(
    {
        "Softmax": _over_axis(_softmax),
        "LogSoftmax": _over_axis(_log_softmax),
        "Hardmax": _over_axis(_hardmax),
        "treadle.Softmax": _over_axis(_softmax, is_old=True),
    }
)
