"""The elementary functions of complex numbers, in the scalar language, for every backend.

Branch cuts, infinities and NaN are as in Annex G of the C standard, which not every C library follows. The inverse
functions and `tanh` use the formulas of Kahan's "Branch Cuts for Complex Elementary Functions" (1987).
Each function here takes the real and the imaginary part, and gives both.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from treadle.backends.number_formats import joined, parts
from treadle.ir.dtypes import complex128

Real: TypeAlias = Any
Parts: TypeAlias = tuple[Real, Real]

_LOG_2 = math.log(2)
#: Beyond this, 1 is lost beside a number's square, and beyond that `tanh` rounds to 1.
_LARGE, _SATURATED = 2.0**28, 22.0
#: `exp` is finite up to here, in float32 too.
_MODERATE = 80.0


def _is_finite(x: Real) -> Real:
    return abs(x) < math.inf


def _is_infinite(x: Real) -> Real:
    return abs(x).eq(math.inf)


def _signed(x: Real | float, like: Real) -> Real:
    return (like.literal(x) if isinstance(x, float) else x).apply("copysign", like)


def _scaled_modulus(x: Real, y: Real) -> tuple[Real, Real]:
    """`|z| * root**2`, which neither overflows nor is subnormal, and `root`, which is a power of two."""
    size = abs(x) + abs(y)
    root = (size > sys.float_info.max / 4).select(0.5, (size < sys.float_info.min).select(x.literal(2.0**27), 1))
    return (x * (root * root)).apply("hypot", y * (root * root)), root


def _sqrt(x: Real, y: Real) -> Parts:
    modulus, root = _scaled_modulus(x, y)
    larger = ((abs(x) * (root * root) + modulus) * 0.5).apply("sqrt") / root
    smaller = larger.eq(0).select(0, abs(y) / (larger * 2))
    larger, smaller = (_is_infinite(y).select(math.inf, part) for part in (larger, smaller))
    return (x < 0).select(smaller, larger), _signed((x < 0).select(larger, smaller), y)


def _log_modulus(x: Real, y: Real) -> Real:
    modulus, root = _scaled_modulus(x, y)
    return modulus.apply("log") - root.apply("log") * 2


def _log(x: Real, y: Real) -> Parts:
    """Near the unit circle, `|z|**2 - 1` is summed from the squares and their rounding errors."""
    is_flat = abs(x) > abs(y)
    a, b = is_flat.select(x, y), is_flat.select(y, x)
    shortfall = a * a - 1  # which rounds if the square is under a half
    excess = (shortfall + b * b) + ((a * a - (shortfall + 1)) + a.fma(a, -(a * a)) + b.fma(b, -(b * b)))
    return (abs(excess) < 0.5).select(excess.apply("log1p") * 0.5, _log_modulus(x, y)), y.apply("atan2", x)


def _log1p(x: Real, y: Real) -> Parts:
    real, imag = _log(x + 1, y)
    careful = x.fma(x + 2, y * y).apply("log1p") * 0.5
    return ((abs(x) < 0.5) & (abs(y) < 0.5)).select(careful, real), imag


def _log_to(base: float) -> Callable[[Real, Real], Parts]:
    def logarithm(x: Real, y: Real) -> Parts:
        real, imag = _log(x, y)
        return real / math.log(base), imag / math.log(base)

    return logarithm


def _exp(x: Real, y: Real) -> Parts:
    """A large `exp(x)` is applied in two factors, since it may overflow where `exp(x) * cos(y)` does not."""
    is_large, is_wild = x > _MODERATE, ~_is_finite(y)
    first = is_large.select(x * 0.5, x).apply("exp")
    real, imag = (first * y.apply(name) * is_large.select(first, 1) for name in ("cos", "sin"))
    real = (is_wild & _is_infinite(x)).select(first, real)
    return real, y.eq(0).select(y, (is_wild & x.eq(-math.inf)).select(0, imag))


def _expm1(x: Real, y: Real) -> Parts:
    half_sine, (real, imag) = (y * 0.5).apply("sin"), _exp(x, y)
    careful = x.apply("expm1") * y.apply("cos") - half_sine * half_sine * 2
    return ((abs(x) < _MODERATE) & _is_finite(y) & (x.ne(0) | y.ne(0))).select(careful, real - 1), imag


def _hyperbolic_products(x: Real, for_cosh: Real, for_sinh: Real) -> Parts:
    """`cosh(x)` and `sinh(x)`, each times a factor. As in `_exp`, only a product that is too large overflows."""
    is_large, root = abs(x) > _MODERATE, (abs(x) * 0.5).apply("exp")
    cosh, sinh = is_large.select(root * 0.5, x.apply("cosh")), is_large.select(_signed(root * 0.5, x), x.apply("sinh"))
    rest = is_large.select(root, 1)
    return cosh * for_cosh * rest, sinh * for_sinh * rest


def _cosh(x: Real, y: Real) -> Parts:
    real, imag = _hyperbolic_products(x, y.apply("cos"), y.apply("sin"))
    imag = y.eq(0).select(y * _signed(1.0, x), (x.eq(0) & ~_is_finite(y)).select(0, imag))
    return (_is_infinite(x) & ~_is_finite(y)).select(math.inf, real), imag


def _sinh(x: Real, y: Real) -> Parts:
    imag, real = _hyperbolic_products(x, y.apply("sin"), y.apply("cos"))
    return (~_is_finite(y) & (_is_infinite(x) | x.eq(0))).select(abs(x), real), y.eq(0).select(y, imag)


def _tanh(x: Real, y: Real) -> Parts:
    """At infinity the array API standard signs the zero like `y`, where C signs it like `sin(2 * y)`."""
    tangent, sinh = y.apply("tan"), x.apply("sinh")
    secant2 = tangent.fma(tangent, 1)
    divisor = (secant2 * sinh).fma(sinh, 1)
    is_saturated = (abs(x) > _SATURATED) & (_is_finite(y) | _is_infinite(x))
    real = is_saturated.select(_signed(1.0, x), secant2 * sinh.fma(sinh, 1).apply("sqrt") * sinh / divisor)
    imag = is_saturated.select(tangent / secant2 * 4 * (abs(x) * -2).apply("exp"), tangent / divisor)
    return x.eq(0).select(x, real), (y.eq(0) | _is_infinite(x)).select(_signed(0.0, y), imag)


def _is_large(x: Real, y: Real) -> Real:
    return (abs(x) > _LARGE) | (abs(y) > _LARGE)


def _asinh(x: Real, y: Real) -> Parts:
    (a, b), (c, d), is_large = _sqrt(1 + y, -x), _sqrt(1 - y, x), _is_large(x, y)
    real = is_large.select(_log_modulus(x, y) + _LOG_2, (a * d - c * b).apply("asinh"))
    return _signed(real, x), y.eq(0).select(y, y.apply("atan2", is_large.select(abs(x), a * c - b * d)))


def _acos(x: Real, y: Real) -> Parts:
    (a, b), (c, d), is_large = _sqrt(1 - x, -y), _sqrt(1 + x, y), _is_large(x, y)
    angle = is_large.select(abs(y), a).apply("atan2", is_large.select(x, c))
    real = (x.eq(0) & y.ne(y)).select(math.pi / 2, is_large.select(angle, angle * 2))
    return real, -_signed(is_large.select(_log_modulus(x, y) + _LOG_2, (c * b - d * a).apply("asinh")), y)


def _acosh(x: Real, y: Real) -> Parts:
    real, imag = _acos(x, y)
    return abs(imag), _signed(real, y)


def _atanh(x: Real, y: Real) -> Parts:
    size, is_large = abs(x), _is_large(x, y)
    gap, half_modulus = 1 - size, (x * 0.5).apply("hypot", y * 0.5)
    real = (size * 4 / gap.fma(gap, y * y)).apply("log1p") * 0.25
    real = (gap.eq(0) & (abs(y) < 1 / _LARGE)).select((_LOG_2 - abs(y).apply("log")) * 0.5, real)  # `y * y` underflows
    real = is_large.select(size * 0.25 / half_modulus / half_modulus, real)
    angle = (y * 2).apply("atan2", gap * (1 + size) - y * y) * 0.5
    at_infinity = y.ne(y).select(y, _signed(math.pi / 2, y))
    is_overflowing = ~_is_finite(half_modulus * half_modulus * 8) & is_large
    real = (x.eq(0) | _is_infinite(half_modulus)).select(0, real)
    return _signed(real, x), (is_overflowing & (x.eq(x) | _is_infinite(y))).select(at_infinity, angle)


def _turned(hyperbolic: Callable[[Real, Real], Parts]) -> Callable[[Real, Real], Parts]:
    """`-i f(i z)`, which makes `sin` of `sinh`."""

    def circular(x: Real, y: Real) -> Parts:
        real, imag = hyperbolic(-y, x)
        return imag, -real

    return circular


def _power(z: Any, w: Any) -> Any:
    return w.eq(0).select(1, ((w.apply("real") > 0) & z.eq(0)).select(0, (w * z.apply("log")).apply("exp")))


def _of_complex(function: Callable[[Real, Real], Parts]) -> Callable[[Any], Any]:
    return lambda z: joined(*function(*parts(z)))


_BY_PARTS: dict[str, Callable[[Real, Real], Parts]] = {
    "sqrt": _sqrt,
    "log": _log,
    "log1p": _log1p,
    "log2": _log_to(2),
    "log10": _log_to(10),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "sin": _turned(_sinh),
    "cos": lambda x, y: _cosh(-y, x),
    "tan": _turned(_tanh),
    "asin": _turned(_asinh),
    "acos": _acos,
    "atan": _turned(_atanh),
}


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    """Several roundings follow each other, which single precision could not hide."""
    return lambda *operands: function(*(z.cast(complex128) for z in operands)).cast(operands[0].dtype)


COMPLEX_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _in_double(_of_complex(function)) for name, function in _BY_PARTS.items()},
    "exp": _of_complex(_exp),  # these two are mere products, and accurate in single precision too
    "expm1": _of_complex(_expm1),
    "pow": _in_double(_power),
}
