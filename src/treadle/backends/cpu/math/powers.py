"""`pow` and `log10` on vectors, which need a logarithm that is more precise than their result.

For float32 that is a float64. For float64 it is a double-double: the unevaluated sum of a high and a low part.
"""

from __future__ import annotations

import math

from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.math.approximation import FORMATS, reduce, scaled
from treadle.backends.cpu.math.exponentials import binary_parts, exp, log, with_special_logs
from treadle.ir.dtypes import float32, float64
from treadle.ir.loops.scalar import polynomial

_TABLES = FORMATS[float64].tables


def _two_product(x: Value, y: Value | float) -> tuple[Value, Value]:
    """The rounded product, and what the rounding lost."""
    product = x * y
    return product, x.fma(y, -product)


def _two_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum, and what the rounding lost. The first term may also be 0."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, finite float64 to 65 bits, as `n log(2) + 2 atanh(s)`."""
    n, f = binary_parts(x)
    reciprocal = 1 / (f + 2)
    s = f * reciprocal
    s_low = s.fma(-f, s.fma(-2, f)) * reciprocal

    # 2 atanh(s) = 2s + s**3 * factor, where factor = 2/3 + z * Q(z). Only Q can do without a low part.
    z, z_low = _two_product(s, s)
    cube, cube_low = _two_product(z, s)
    q, (lead, lead_low) = polynomial(z, _TABLES["long_log"]), _TABLES["two_thirds"]
    factor = z.fma(q, lead)
    factor_low = z.fma(q, lead - factor) + z_low.fma(q, lead_low)
    rest, low = _two_product(cube, factor)
    low = cube.fma(factor_low, z_low.fma(s, cube_low).fma(factor, low))
    low = s_low.fma(z.fma(z.fma(2, 2), 2), low)  # the slope of 2 atanh(s) is 2 + 2z + 2z**2 + ...

    whole, whole_low = _two_product(n, _TABLES["ln2"][0])
    head, head_low = _two_sum(whole, s + s)
    high, high_low = _two_sum(head, rest)
    return high, (n.fma(_TABLES["ln2"][1], whole_low) + head_low) + (high_low + low)


def _long_exp(high: Value, low: Value) -> Value:
    """`exp(high + low)`. Where that is 0 or infinite, the low part may be anything."""
    least, greatest = FORMATS[float64].exp_range
    bounded = high.at_least(least - 1).at_most(greatest)
    n, r = reduce(bounded, _TABLES["ln2"][:1])
    low = (bounded - r).fma(-_TABLES["ln2"][1] / _TABLES["ln2"][0], bounded.eq(high).select(low, 0))
    head, tail = _two_sum(r.literal(1), r)
    tail = (r * r).fma(polynomial(r, _TABLES["exp"]), tail)
    return scaled(head + low.fma(head + tail, tail), n)


def log10(x: Value) -> Value:
    """log10 with extra precision, so that powers of ten give whole numbers."""
    if x.dtype is float32:
        return (log(x.cast(float64)) * (1 / math.log(10))).cast(float32)
    (high, low), (scale, scale_low) = _long_log(x), _TABLES["log10_e"]
    return with_special_logs(x, high.fma(scale, high.fma(scale_low, low * scale)))


def _positive_power(x: Value, y: Value) -> Value:
    if x.dtype is float32:
        return exp(y.cast(float64) * log(x.cast(float64))).cast(float32)
    high, low = _long_log(x)
    product, lost = _two_product(y, x.eq(0).select(-math.inf, (x < math.inf).select(high, x)))
    return _long_exp(product, y.fma(low, lost))


def power(x: Value, y: Value) -> Value:
    size = abs(x)
    magnitude = size.eq(1).select(1, _positive_power(size, y))
    is_whole = y.apply("trunc").eq(y)
    is_odd = is_whole & (y * 0.5).apply("trunc").ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~is_whole
    signed = is_odd.select(magnitude.apply("copysign", x), magnitude)
    return y.eq(0).select(1, undefined.select(math.nan, signed))
