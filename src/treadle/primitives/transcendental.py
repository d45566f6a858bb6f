"""Roots, exponentials, powers and trigonometry."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.dtypes import KIND, is_inexact
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.loops.scalar import Scalar
from treadle.primitives.arithmetic import div, mul, neg, sub
from treadle.primitives.elementwise import Elementwise, add, select
from treadle.primitives.logic import and_, eq


def _function(
    name: str, numpy: Callable[..., Any], *partials: Callable[..., Node], cost: int, kinds: str = "fc"
) -> Elementwise:
    return Elementwise(name, numpy, lambda x, *others: x.apply(name, *others), *partials, kinds=kinds, cost=cost)


def _one_minus_square(x: Node) -> Node:
    return mul(sub(1, x), add(x, 1))


def _erf_slope(x: Node) -> Node:
    return mul(exp(neg(mul(x, x))), 2 / math.sqrt(math.pi))


def _direction(x: Node, length: Node) -> Node:
    """`x / length`, which is 0 at the origin."""
    return div(x, select(eq(length, 0), 1, length))


def _over_square(x: Node, length: Node) -> Node:
    return div(div(x, length), length)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if is_inexact(base.dtype):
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
tanh = _function("tanh", np.tanh, lambda t, out, x: mul(t, _one_minus_square(out)), cost=22)
sin: Elementwise = _function("sin", np.sin, lambda t, out, x: mul(t, cos(x)), cost=26)
cos: Elementwise = _function("cos", np.cos, lambda t, out, x: mul(t, neg(sin(x))), cost=26)
tan = _function("tan", np.tan, lambda t, out, x: mul(t, add(mul(out, out), 1)), cost=34)
asin = _function("asin", np.arcsin, lambda t, out, x: div(t, sqrt(_one_minus_square(x))), cost=34)
acos = _function("acos", np.arccos, lambda t, out, x: neg(div(t, sqrt(_one_minus_square(x)))), cost=34)
atan = _function("atan", np.arctan, lambda t, out, x: div(t, add(mul(x, x), 1)), cost=30)
sinh: Elementwise = _function("sinh", np.sinh, lambda t, out, x: mul(t, cosh(x)), cost=34)
cosh: Elementwise = _function("cosh", np.cosh, lambda t, out, x: mul(t, sinh(x)), cost=30)
asinh = _function("asinh", np.arcsinh, lambda t, out, x: div(t, cosh(out)), cost=56)
acosh = _function("acosh", np.arccosh, lambda t, out, x: div(t, mul(sqrt(sub(x, 1)), sqrt(add(x, 1)))), cost=56)
atanh = _function("atanh", np.arctanh, lambda t, out, x: div(t, _one_minus_square(x)), cost=46)
hypot = _function(
    "hypot",
    np.hypot,
    lambda t, out, x, y: mul(t, _direction(x, out)),
    lambda t, out, x, y: mul(t, _direction(y, out)),
    cost=20,
    kinds="f",
)
atan2 = _function(
    "atan2",
    np.arctan2,
    lambda t, out, y, x: mul(t, _over_square(x, hypot(x, y))),
    lambda t, out, y, x: mul(t, neg(_over_square(y, hypot(x, y)))),
    cost=44,
    kinds="f",
)
erf = _function(
    "erf", np.vectorize(math.erf, otypes=[float]), lambda t, out, x: mul(t, _erf_slope(x)), cost=32, kinds="f"
)
erfc = _function(
    "erfc", np.vectorize(math.erfc, otypes=[float]), lambda t, out, x: mul(t, neg(_erf_slope(x))), cost=50, kinds="f"
)
power: Elementwise = Elementwise(
    "pow",
    _numpy_power,
    _power,
    lambda t, out, x, y: mul(t, mul(y, power(x, select(and_(eq(x, 0), eq(y, 0)), 1, sub(y, 1))))),
    lambda t, out, x, y: mul(t, mul(out, log(select(eq(x, 0), 1, x)))),
    kinds="iufc",
    cost=120,
    neutral=1,
)
