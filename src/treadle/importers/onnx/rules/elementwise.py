"""Elementwise ops."""

from __future__ import annotations

import treadle as td
from treadle import nn
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Raw, as_array, is_known

rules(
    {
        name: getattr(td, name.lower())
        for name in ("Sqrt", "Erf", "Exp", "Tanh", "Sigmoid", "Ceil", "Floor", "Equal", "Less", "Where")
    }
)
rules(
    {
        "Add": td.add,
        "Sub": td.subtract,
        "Mul": td.multiply,
        "Neg": td.negative,
        "Relu": lambda x: nn.relu(x),
        "Cast": lambda x, *, to, saturate=1, round_mode="up": x.astype(to),
    }
)


@rule("Div")
def _divide(x: td.Array, y: td.Array) -> td.Array:
    """Integers round towards zero."""
    return x / y if td.isdtype(x.dtype, "real floating") else x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


@rule("Pow")
def _power(x: td.Array, y: Raw) -> td.Array:
    exponent = y.item() if is_known(y) and y.shape == () and td.isdtype(x.dtype, "real floating") else as_array(y)
    return (x**exponent).astype(x.dtype)
