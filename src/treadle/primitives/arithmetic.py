"""Arithmetic, ordering and rounding."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.dtypes import KIND, SIGNED, is_float
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.loops.scalar import Scalar
from treadle.primitives.elementwise import Elementwise, select
from treadle.primitives.logic import eq


def _sign(x: Scalar) -> Scalar:
    positive = (x > 0).select(1, x + 0 if is_float(x.dtype) else x)  # which makes -0.0 positive
    return positive if KIND[x.dtype] == "u" else (x < 0).select(-1, positive)


def _extreme(name: str, numpy: Callable[..., Any], beats: str) -> Elementwise:
    """`max` or `min`. NaN wins, and a tie shares the derivative equally."""

    def scalar(x: Scalar, y: Scalar) -> Scalar:
        best = x.apply(beats, y).select(x, y)
        return x.ne(x).select(x, best) if is_float(x.dtype) else best

    def partial(t: Node, out: Node, x: Node, y: Node) -> Node:
        return select(eq(x, out), select(eq(y, out), mul(t, 0.5), t), 0)

    return Elementwise(name, numpy, scalar, partial, lambda t, out, x, y: partial(t, out, y, x), cost=2)


def _divide_integers(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`, except that it never traps: dividing by zero gives (0, 0), as in NumPy."""
    if KIND[x.dtype] == "u":
        divisor = y.at_least(1)
        return y.eq(0).select(0, x // divisor), x % divisor
    divisor = (y.eq(0) | y.eq(-1)).select(1, y)
    quotient, rest = x // divisor, x % divisor
    overshot = rest.ne(0) & ((rest ^ y) < 0)
    quotient = y.eq(0).select(0, y.eq(-1).select(-x, overshot.select(quotient - 1, quotient)))
    return quotient, overshot.select(rest + y, rest)


def _divide_floats(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`. It starts from the exact remainder, as `floor(x / y)` can be off by one."""
    rest = x.apply("fmod", y)
    overshot = rest.ne(0) & ((rest < 0) ^ (y < 0))
    quotient = (x - rest) / y
    quotient = overshot.select(quotient - 1, quotient)
    whole = quotient.apply("floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    zero = x.literal(0)
    is_extreme = y.eq(0) | abs(x).eq(math.inf) | abs(y).eq(math.inf)
    whole = is_extreme.select(x / y, quotient.eq(0).select(zero.apply("copysign", x / y), whole))
    return whole, rest.eq(0).select(zero.apply("copysign", y), overshot.select(rest + y, rest))


def _divmod(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    return _divide_floats(x, y) if is_float(x.dtype) else _divide_integers(x, y)


def _numpy_floor_divide(x: NDArray, y: NDArray) -> Any:
    """With an infinite operand, the array API standard wants the plain quotient, which NumPy does not give."""
    return np.where(np.isinf(x) | np.isinf(y), x / y, x // y) if is_float(x.dtype) else x // y


def _next_after(x: Scalar, toward: Scalar) -> Scalar:
    """Neighbouring floats of one sign have neighbouring bits."""
    start = x.eq(0).select(x.apply("copysign", toward), x)
    bits = start.bitcast(SIGNED[x.dtype.itemsize])
    grows = x.eq(0) | (toward > x).eq(x > 0)
    stepped = grows.select(bits + 1, bits - 1).bitcast(x.dtype)
    return x.eq(toward).select(toward, (x.ne(x) | toward.ne(toward)).select(x + toward, stepped))


def _rounding(name: str) -> Elementwise:
    return Elementwise(name, getattr(np, name), lambda x: x.apply(name), None, kinds="f")


neg: Elementwise = Elementwise("neg", np.negative, lambda x: -x, lambda t, out, x: neg(t), kinds="iufc")
sub = Elementwise(
    "sub", np.subtract, lambda x, y: x - y, lambda t, out, x, y: t, lambda t, out, x, y: neg(t), kinds="iufc"
)
mul: Elementwise = Elementwise(
    "mul",
    np.multiply,
    lambda x, y: x * y,
    lambda t, out, x, y: mul(t, y),
    lambda t, out, x, y: mul(t, x),
    kinds="biufc",
    neutral=1,
)
div: Elementwise = Elementwise(
    "div",
    np.divide,
    lambda x, y: x / y,
    lambda t, out, x, y: div(t, y),
    lambda t, out, x, y: neg(mul(div(t, y), out)),
    kinds="fc",
    cost=4,
    neutral=1,
)
floor_divide = Elementwise(
    "floor_divide", _numpy_floor_divide, lambda x, y: _divmod(x, y)[0], None, None, kinds="iuf", cost=50
)
remainder = Elementwise(
    "remainder",
    np.remainder,
    lambda x, y: _divmod(x, y)[1],
    lambda t, out, x, y: t,
    lambda t, out, x, y: neg(mul(t, floor_divide(x, y))),
    kinds="iuf",
    cost=50,
)
sign = Elementwise("sign", np.sign, _sign, None, kinds="iuf", cost=4)
abs_ = Elementwise("abs", np.abs, abs, lambda t, out, x: mul(t, sign(x)))
copysign: Elementwise = Elementwise(
    "copysign",
    np.copysign,
    lambda x, y: x.apply("copysign", y),
    lambda t, out, x, y: mul(t, mul(sign(x), copysign(1, y))),
    None,
    kinds="f",
)
next_after = Elementwise("nextafter", np.nextafter, _next_after, lambda t, out, x, y: t, None, kinds="f", cost=12)
maximum = _extreme("max", np.maximum, "gt")
minimum = _extreme("min", np.minimum, "lt")
floor = _rounding("floor")
ceil = _rounding("ceil")
trunc = _rounding("trunc")
rint = _rounding("rint")
