"""Elementwise arithmetic, logic and conversion."""

from __future__ import annotations

import functools
from typing import Any, Literal

import treadle as td
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Raw, as_array, dtype_of, is_known
from treadle.ir.dtypes import is_float

_NAMESAKES = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN Less Log Log1p Reciprocal "
    "Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Where"
)

rules({name: getattr(td, name.lower()) for name in _NAMESAKES.split()})
rules(
    {
        "Add": td.add,
        "Sub": td.subtract,
        "Mul": td.multiply,
        "Neg": td.negative,
        "Erf": lambda x: td.erf(x).astype(x.dtype),
        "GreaterOrEqual": td.greater_equal,
        "LessOrEqual": td.less_equal,
        "And": td.logical_and,
        "Or": td.logical_or,
        "Xor": td.logical_xor,
        "Not": td.logical_not,
        "BitwiseAnd": td.bitwise_and,
        "BitwiseOr": td.bitwise_or,
        "BitwiseXor": td.bitwise_xor,
        "BitwiseNot": td.bitwise_invert,
        "Max": lambda *xs: functools.reduce(td.maximum, xs),
        "Min": lambda *xs: functools.reduce(td.minimum, xs),
        "Sum": lambda *xs: functools.reduce(td.add, xs),
        "Mean": lambda *xs: functools.reduce(td.add, xs) / len(xs),
        "Clip": lambda x, min=None, max=None: td.clip(x, *(y if y is None else _scalar(y) for y in (min, max))),
        "IsInf": lambda x, *, detect_negative=1, detect_positive=1: (
            td.isinf(x) & td.where(x < 0, bool(detect_negative), bool(detect_positive))
        ),
        # `saturate` and `round_mode` concern only the 8-bit floats.
        "Cast": lambda x, *, to, saturate=1, round_mode="up": x.astype(to),
        "BitCast": lambda x, *, to: x != 0 if to == td.bool else td.bitcast(_as_bytes(x), to),
        "ai.onnx.ml.Binarizer": lambda x, *, threshold=0.0: (x > threshold).astype(x.dtype),
    }
)


def _scalar(x: Any) -> Any:
    return x.reshape(()) if isinstance(x, td.Array) else x


def _as_bytes(x: td.Array) -> td.Array:
    return x.astype(td.uint8) if x.dtype == td.bool else x


@rule("CastLike")
def _cast_like(x: td.Array, like: Raw, *, saturate: int = 1, round_mode: str = "up") -> td.Array:
    return x.astype(dtype_of(like))


@rule("Div")
def _divide(x: td.Array, y: td.Array) -> td.Array:
    """Integers round towards zero."""
    return x / y if is_float(x.dtype) else x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


@rule("Mod")
def _modulo(x: td.Array, y: td.Array, *, fmod: Literal[0, 1] = 0) -> td.Array:
    """The result has the sign of `y`, or with `fmod` that of `x`."""
    if not fmod:
        return x % y
    return td.copysign(abs(x) % abs(y), x) if is_float(x.dtype) else x - _divide(x, y) * y


@rule("Pow")
def _power(x: td.Array, y: Raw) -> td.Array:
    """The result has the base's dtype, whatever the exponent's is."""
    if is_float(x.dtype):
        return (x ** (y.item() if is_known(y) and y.shape == () else as_array(y))).astype(x.dtype)
    wide = td.float64 if is_float(dtype_of(y)) else td.int64
    return (x.astype(wide) ** as_array(y).astype(wide)).astype(x.dtype)


@rule("BitShift")
def _shift(x: td.Array, y: td.Array, *, direction: Literal["LEFT", "RIGHT"]) -> td.Array:
    """A count that is negative or too large shifts every bit out."""
    top = 8 * x.itemsize - 1
    count, is_inside = td.clip(y, 0, top), (y >= 0) & (y <= top)
    return td.where(is_inside, x << count, 0) if direction == "LEFT" else td.where(is_inside, x >> count, x >> top >> 1)
