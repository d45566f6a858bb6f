"""Elementwise arithmetic, comparisons and special functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import treadle as td
from treadle.importers.torch.rules.operands import converted, is_integral, real_only, scalar, wide
from treadle.importers.torch.rules.registry import rules
from treadle.ir.dtypes import KIND, DType, accumulator


def _operands(dtype: DType, *values: Any) -> list[Any]:
    """Numbers as arrays, in the dtype that an op with such a result computes in."""
    return [scalar(value, accumulator(dtype)) for value in values]


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y, *, dtype: function(*_operands(dtype, x, y))


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y, *, common: function(scalar(x, common), scalar(y, common))


def _rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: x if is_integral(x.dtype) else function(x)


def _add(x: Any, y: Any, alpha: Any = 1, *, dtype: DType) -> td.Array:
    x, y, factor = _operands(dtype, x, y, alpha)
    if dtype == td.bool:
        return x | (y & factor)
    return x + (y if type(alpha) is int and alpha == 1 else factor * y)


def _subtract(x: Any, y: Any, alpha: Any = 1, *, dtype: DType) -> td.Array:
    x, y, factor = _operands(dtype, x, y, alpha)
    return x - (y if type(alpha) is int and alpha == 1 else factor * y)


def _divisor(y: Any, dtype: DType) -> td.Array:
    """Dividing integers by zero is an error."""
    if is_integral(dtype) and (isinstance(y, td.Array) or y == 0):
        td.check(td.asarray(y) != 0, "An integer was divided by zero.")
    return scalar(y, accumulator(dtype))


def _fmod(x: td.Array, y: td.Array) -> td.Array:
    """The remainder that has the sign of `x`."""
    if is_integral(x.dtype):
        rest = x % y
        return td.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)
    return td.where(td.signbit(x), -(-x % abs(y)), x % abs(y))


def _floor_divide(x: td.Array, y: td.Array) -> td.Array:
    """As Python's, it follows the remainder at infinities."""
    return td.where(td.isinf(x) & (y != 0), math.nan, td.where(td.isinf(y) & (x * y < 0), -1, x // y))


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None, dtype: DType) -> td.Array:
    x, y = scalar(x, accumulator(dtype)), _divisor(y, dtype)
    if rounding_mode == "trunc":
        return (x - _fmod(x, y)) // y if is_integral(dtype) else td.trunc(x / y)
    if rounding_mode == "floor":
        return x // y if is_integral(dtype) else _floor_divide(x, y)
    return x / y


def _power(x: Any, y: Any, *, dtype: DType) -> td.Array:
    if not is_integral(dtype):
        if type(y) is float and abs(y) == 0.5:  # which differ from a power at -0 and -inf
            return td.sqrt(x) if y > 0 else td.rsqrt(x)
        return scalar(x, accumulator(dtype)) ** (y if type(y) in (int, float) else scalar(y, accumulator(dtype)))
    x, y = scalar(x, td.int64), scalar(y, td.int64)
    return td.where((y < 0) & (abs(x) != 1), 0, x ** td.where(y < 0, y & 1, y))


def _clamp(x: td.Array, min: Any = None, max: Any = None) -> td.Array:
    """A NaN bound wins, and a value that equals a bound keeps its derivative."""
    for bound, is_beyond in ((min, td.less), (max, td.greater)):
        if bound is not None:
            bound = scalar(bound, x.dtype)
            x = td.where(is_beyond(x, bound) | (bound != bound), bound, x)
    return x


def _sign(x: td.Array) -> td.Array:
    """It is 0 for NaN."""
    return x if x.dtype == td.bool else td.where(x != x, 0, td.sign(x))


def _shift(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y, *, dtype: function(scalar(x, dtype), scalar(y, dtype))


def _complex(real: td.Array, imaginary: td.Array) -> td.Array:
    pairs = td.stack(td.broadcast_arrays(wide(real), wide(imaginary)), -1)
    return td.bitcast(pairs, td.complex128 if pairs.dtype == td.float64 else td.complex64)


_UNARY = """exp expm1 log log1p log2 log10 sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
sigmoid erf erfc reciprocal"""
_SPECIAL = {"erfinv": "erfinv", "lgamma": "gammaln", "digamma": "digamma", "i0": "i0"}
_SPECIAL |= {f"special_{name}": name for name in ("erfcx", "i0e", "i1", "i1e", "ndtri", "log_ndtr")}
_BINARY = "minimum maximum atan2 hypot copysign bitwise_and bitwise_or bitwise_xor"
rules({name: getattr(td, name) for name in _UNARY.split()}, "result")
rules({name: getattr(td.special, own) for name, own in _SPECIAL.items()}, "result")
rules({name: _binary(getattr(td, name)) for name in _BINARY.split()}, "result")
rules({name: _rounding(getattr(td, name)) for name in ("floor", "ceil", "trunc")})
rules(
    {
        "add": _add,
        "sub": _subtract,
        "rsub": lambda x, y, alpha=1, *, dtype: _subtract(y, x, alpha, dtype=dtype),
        "mul": _binary(lambda x, y: x & y if x.dtype == td.bool else x * y),
        "div true_divide": _divide,
        "floor_divide": lambda x, y, *, dtype: _divide(x, y, rounding_mode="floor", dtype=dtype),
        "remainder": lambda x, y, *, dtype: scalar(x, accumulator(dtype)) % _divisor(y, dtype),
        "fmod": lambda x, y, *, dtype: _fmod(x, _divisor(y, dtype)),
        "pow": _power,
        "prims.fma": lambda x, y, z, *, dtype: _add(z, y, x, dtype=dtype),
        "neg": lambda x: -x,
        "sign": _sign,
        "round": lambda x, *, decimals=0: x if is_integral(x.dtype) else td.round(x, decimals),
        "exp2": lambda x: 2.0**x,
        "logaddexp": lambda x, y: td.logaddexp(real_only(x), y),
        "clamp": _clamp,
        "fmax": lambda x, y: td.where((x >= y) | (y != y), x, y),
        "fmin": lambda x, y: td.where((x <= y) | (y != y), x, y),
        "polygamma": lambda n, x: td.special.polygamma(n, x),
        "igamma": td.special.gammainc,
        "igammac": td.special.gammaincc,
        "bitwise_not": lambda x: ~x,
    },
    "result",
)
rules(
    {
        "abs": lambda x: x if x.dtype == td.bool else abs(x),
        "isnan": td.isnan,
        "isinf": td.isinf,
        "signbit": lambda x: x < 0 if is_integral(x.dtype) else td.signbit(x),
        "nextafter": lambda x, y, *, dtype: td.nextafter(x.astype(dtype), y.astype(dtype)),
        "bitwise_left_shift __lshift__": _shift(td.bitwise_left_shift),
        "bitwise_right_shift __rshift__": _shift(td.bitwise_right_shift),
        "logical_not": lambda x: ~converted(x, td.bool),
        "logical_and": lambda x, y: converted(x, td.bool) & converted(y, td.bool),
        "logical_or": lambda x, y: converted(x, td.bool) | converted(y, td.bool),
        "logical_xor": lambda x, y: converted(x, td.bool) ^ converted(y, td.bool),
        "where.self": lambda condition, x, y, *, dtype: td.where(
            condition.astype(td.bool), scalar(x, dtype), scalar(y, dtype)
        ),
        "masked_fill": lambda x, mask, value: td.where(mask, scalar(value, x.dtype), x),
        "complex": _complex,
        "polar": lambda size, angle: _complex(size * td.cos(angle), size * td.sin(angle)),
        "view_as_complex": lambda x: _complex(x[..., 0], x[..., 1]),
        "view_as_real": lambda x: td.stack([x.real, x.imag], -1),
        "_conj _conj_physical conj_physical": lambda x: td.conj(x) if KIND[x.dtype] == "c" else x,
        "_neg_view": lambda x: -x,
        "angle": lambda x, *, dtype: (
            td.angle(x) if KIND[x.dtype] == "c" else td.where(x != x, x.astype(dtype), (x < 0).astype(dtype) * math.pi)
        ),
    }
)
rules({name: _comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
