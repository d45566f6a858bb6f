"""Roots, exponentials, powers and trigonometry."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.dtypes import KIND, is_float
from treadle.ir.node import NDArray, Node
from treadle.ir.scalar import Scalar
from treadle.primitives.arithmetic import div, mul, neg, sub
from treadle.primitives.elementwise import Elementwise, add, select
from treadle.primitives.logic import and_, eq


def _function(name: str, numpy: Callable[..., Any], partial: Callable[..., Node], cost: int) -> Elementwise:
    return Elementwise(name, numpy, lambda x: x.apply(name), partial, kinds="f", cost=cost)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if is_float(base.dtype):
        return base.apply("pow", exponent)
    total, square = base.literal(1), base
    for bit in range(8 * base.dtype.itemsize):
        total = ((exponent >> bit) & 1).eq(1).select(total * square, total)
        square = square * square
    # A negative power is a fraction, which truncates to 0, unless the base is 1 or -1.
    return total if KIND[base.dtype] == "u" else ((exponent < 0) & abs(base).ne(1)).select(0, total)


def _numpy_power(base: NDArray, exponent: NDArray) -> Any:
    if KIND[base.dtype] != "i":
        # NumPy takes a scalar exponent of 0.5 for a square root, which differs at -0.0 and -inf.
        return np.power(*(np.array(x, ndmin=1) for x in np.broadcast_arrays(base, exponent))).reshape(
            np.broadcast_shapes(base.shape, exponent.shape)
        )
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


sqrt = _function("sqrt", np.sqrt, lambda t, out, x: div(t, mul(out, 2)), cost=8)
exp = _function("exp", np.exp, lambda t, out, x: mul(t, out), cost=18)
expm1 = _function("expm1", np.expm1, lambda t, out, x: mul(t, exp(x)), cost=22)
log = _function("log", np.log, lambda t, out, x: div(t, x), cost=28)
log2 = _function("log2", np.log2, lambda t, out, x: div(t, mul(x, math.log(2))), cost=28)
log10 = _function("log10", np.log10, lambda t, out, x: div(t, mul(x, math.log(10))), cost=70)
log1p = _function("log1p", np.log1p, lambda t, out, x: div(t, add(x, 1)), cost=36)
tanh = _function("tanh", np.tanh, lambda t, out, x: mul(t, mul(sub(1, out), add(out, 1))), cost=22)
sin: Elementwise = _function("sin", np.sin, lambda t, out, x: mul(t, cos(x)), cost=26)
cos: Elementwise = _function("cos", np.cos, lambda t, out, x: mul(t, neg(sin(x))), cost=26)
erf = _function(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    lambda t, out, x: mul(t, mul(exp(neg(mul(x, x))), 2 / math.sqrt(math.pi))),
    cost=32,
)
power: Elementwise = Elementwise(
    "pow",
    _numpy_power,
    _power,
    lambda t, out, x, y: mul(t, mul(y, power(x, select(and_(eq(x, 0), eq(y, 0)), 1, sub(y, 1))))),
    lambda t, out, x, y: mul(t, mul(out, log(select(eq(x, 0), 1, x)))),
    kinds="iuf",
    cost=120,
    neutral=1,
)
