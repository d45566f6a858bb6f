"""The hyperbolic functions and their inverses on vectors."""

from __future__ import annotations

import math

from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.math.approximation import FORMATS, power_of_two, scaled
from treadle.backends.cpu.math.exponentials import exp_parts, log1p
from treadle.ir.loops.scalar import horner


def _half_exp(size: Value) -> Value:
    """`exp(size) / 2`, which is finite a little beyond where exp is."""
    n, q = exp_parts(size.at_most(FORMATS[size.dtype].exp_range[1] + 1))
    return scaled(q + 1, n - 1)


def sinh(x: Value) -> Value:
    size, z = abs(x), x * x
    near = (size * z).fma(horner(z, FORMATS[x.dtype].tables["sinh"]), size)
    half = _half_exp(size)
    return (size < 1).select(near, half - x.literal(0.25) / half).apply("copysign", x)


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + x.literal(0.25) / half


def tanh(x: Value) -> Value:
    n, q = exp_parts(abs(x).at_most(FORMATS[x.dtype].saturation) * 2)
    scale = power_of_two(n, x.dtype)
    growth = q.fma(scale, scale - 1)  # expm1(2|x|)
    return (growth / (growth + 2)).apply("copysign", x)


def _area(x: Value, excess: Value) -> Value:
    """`log(1 + excess)`, where `1 + excess` tends to `2 * x`. For a huge x, `excess` may have overflowed."""
    is_huge = x > 2.0 ** FORMATS[x.dtype].fraction_bits
    return log1p(is_huge.select(x, excess)) + is_huge.select(x.literal(math.log(2)), 0)


def asinh(x: Value) -> Value:
    size = abs(x)
    root = x.fma(x, 1).apply("sqrt")
    return _area(size, size.fma(size / (root + 1), size)).apply("copysign", x)


def acosh(x: Value) -> Value:
    above = x - 1
    root = above.fma(above, above * 2).apply("sqrt")
    return (x < 1).select(math.nan, _area(x, above + root))


def atanh(x: Value) -> Value:
    size = abs(x)
    return (log1p(size * 2 / (1 - size)) * 0.5).apply("copysign", x)
