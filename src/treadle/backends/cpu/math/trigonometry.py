"""The circular functions, their inverses and `hypot` on vectors."""

from __future__ import annotations

import math

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.math.approximation import FORMATS, by_c_library, is_negative, reduce
from treadle.ir.loops.scalar import horner


def _odd_series(name: str, x: Value, square: Value) -> Value:
    return (x * square).fma(horner(square, FORMATS[x.dtype].tables[name]), x)


def _quadrant(x: Value) -> tuple[Value, Value]:
    """(n, r) with `abs(x) = n * pi/2 + r`."""
    return reduce(abs(x), FORMATS[x.dtype].tables["half_pi"])


def _with_huge_angles(name: str, x: Value, value: Value) -> Value:
    """The value, except in the rare lanes that are too large for `_quadrant`."""
    answer = Variable(value)
    huge = abs(x) > FORMATS[x.dtype].largest_reduced
    with x.function.when(huge.any(), rarely=True):
        answer.set(huge.select(by_c_library(name, x), value))
    return answer.get()


def _sine_in(quadrant: Value, r: Value) -> Value:
    z = r * r
    cosine = z.fma(horner(z, FORMATS[r.dtype].tables["cos"]), 1)
    value = (quadrant & 1).eq(0).select(_odd_series("sin", r, z), cosine)
    return (quadrant & 2).eq(0).select(value, -value)


def sin(x: Value) -> Value:
    value = _sine_in(*_quadrant(x))
    return _with_huge_angles("sin", x, is_negative(x).select(-value, value))


def cos(x: Value) -> Value:
    quadrant, r = _quadrant(x)
    return _with_huge_angles("cos", x, _sine_in(quadrant + 1, r))


def tan(x: Value) -> Value:
    quadrant, r = _quadrant(x)
    slope = _odd_series("tan", r, r * r)
    value = (quadrant & 1).eq(0).select(slope, x.literal(-1) / slope)
    return _with_huge_angles("tan", x, is_negative(x).select(-value, value))


def _short_of(right_angles: int, angle: Value) -> Value:
    """`right_angles * pi/2 - angle`."""
    high, low, _ = FORMATS[angle.dtype].tables["half_pi"]
    return (right_angles * low - angle) + right_angles * high


def _bearing(x: Value, is_steep: Value, angle: Value) -> Value:
    """The direction, from 0 to pi, of a ray on x's side that is `angle` from the horizontal (the vertical if steep)."""
    flat = is_negative(x).select(_short_of(2, angle), angle)
    return is_steep.select(_short_of(1, angle.apply("copysign", x)), flat)


def _arc(x: Value) -> tuple[Value, Value]:
    """Whether `abs(x) <= 0.5`, and the arcsine of `abs(x)` if so, or else its arccosine."""
    size = abs(x)
    is_small = size <= 0.5
    z = is_small.select(x * x, size.fma(-0.5, 0.5))  # acos(x) = 2 asin(sqrt((1 - x) / 2))
    angle = _odd_series("asin", is_small.select(size, z.apply("sqrt")), z)
    return is_small, is_small.select(angle, angle * 2)


def asin(x: Value) -> Value:
    is_small, angle = _arc(x)
    return is_small.select(angle, _short_of(1, angle)).apply("copysign", x)


def acos(x: Value) -> Value:
    return _bearing(x, *_arc(x))


def _ordered(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """Whether `abs(y) > abs(x)`, the smaller magnitude, and the larger. A NaN may be either."""
    x, y = abs(x), abs(y)
    is_steep = y > x
    return is_steep, is_steep.select(x, y), is_steep.select(y, x)


def atan(x: Value) -> Value:
    is_steep, small, large = _ordered(x.literal(1), x)
    ratio = small / large
    angle = _odd_series("atan", ratio, ratio * ratio)
    return is_steep.select(_short_of(1, angle), angle).apply("copysign", x)


def atan2(y: Value, x: Value) -> Value:
    is_steep, small, large = _ordered(x, y)
    ratio = small.eq(large).select(small.ne(0).cast(x.dtype), small / large)  # not 0 / 0, or inf / inf
    return _bearing(x, is_steep, _odd_series("atan", ratio, ratio * ratio)).apply("copysign", y)


def hypot(x: Value, y: Value) -> Value:
    _, small, large = _ordered(x, y)
    is_infinite = small.eq(math.inf) | large.eq(math.inf)  # even beside a NaN
    # Bring the larger to within this factor of 1, where its square neither overflows nor loses bits.
    limit = 2.0 ** (FORMATS[x.dtype].exponent_bias * 2 // 5)
    is_huge, is_tiny = large > limit, large < 1 / limit
    scale, unscale = (is_huge.select(1 / up, is_tiny.select(up, x.literal(1))) for up in (limit**2, limit**-2))
    small, large = small * scale, large * scale
    return is_infinite.select(math.inf, large.fma(large, small * small).apply("sqrt") * unscale)
