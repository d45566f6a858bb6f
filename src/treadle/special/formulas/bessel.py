"""The modified Bessel functions of orders 0 and 1: a Taylor series near 0, and a fit in `1 / x` beyond."""

from __future__ import annotations

import math

from treadle.ir.dtypes import float32
from treadle.ir.loops.scalar import Scalar, polynomial
from treadle.special.formulas.approximation import fitted

_FAR = 8


def _near(order: int, x: Scalar) -> Scalar:
    powers = reversed(range(14 if x.dtype is float32 else 23))
    value = polynomial(x * x * 0.25, [1 / (math.factorial(k) * math.factorial(k + order)) for k in powers])
    return value * (x * 0.5) if order else value


def _scaled_far(order: int, x: Scalar) -> Scalar:
    value = fitted(f"i{order}", 2 * _FAR / abs(x) - 1) / abs(x).apply("sqrt")
    return (x < 0).select(-value, value) if order else value


def bessel_i(order: int, x: Scalar) -> Scalar:
    def far() -> list[Scalar]:
        root = (abs(x) * 0.5).apply("exp")  # the result is finite a little beyond where exp is
        return [root * _scaled_far(order, x) * root]

    return (abs(x) > _FAR).branch(far, [_near(order, x)])[0]


def scaled_bessel_i(order: int, x: Scalar) -> Scalar:
    # At 0, abs has a slope of 0. That is the usual choice at i0e's kink, and i1e's slope is right with any.
    near = _near(order, x) * (-abs(x)).apply("exp")
    return (abs(x) > _FAR).branch(lambda: [_scaled_far(order, x)], [near])[0]
