"""NumPy's names for the standard's functions, and its further elementwise ones."""

from __future__ import annotations

import math

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir import dtypes
from treadle.ir.dtypes import float64
from treadle.ir.errors import DTypeError
from treadle.ir.scope import here
from treadle.ops import elementwise, reductions
from treadle.ops.arguments import ArrayLike, Place, as_int, placed
from treadle.ops.datatypes import finfo
from treadle.ops.elementwise import isfinite, isnan, where
from treadle.primitives.complex import complex_

__all__ = [
    "absolute",
    "amax",
    "amin",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "conjugate",
    "deg2rad",
    "invert",
    "left_shift",
    "mod",
    "nan_to_num",
    "power",
    "rad2deg",
    "right_shift",
    "round",
    "true_divide",
]

absolute = elementwise.abs
amax = reductions.max
amin = reductions.min
arccos = elementwise.acos
arccosh = elementwise.acosh
arcsin = elementwise.asin
arcsinh = elementwise.asinh
arctan = elementwise.atan
arctan2 = elementwise.atan2
arctanh = elementwise.atanh
conjugate = elementwise.conj
invert = elementwise.bitwise_invert
left_shift = elementwise.bitwise_left_shift
mod = elementwise.remainder
power = elementwise.pow
right_shift = elementwise.bitwise_right_shift
true_divide = elementwise.divide


def deg2rad(x: ArrayLike, /) -> Array:
    """Convert degrees to radians."""
    return elementwise.multiply(x, math.pi / 180)


def rad2deg(x: ArrayLike, /) -> Array:
    """Convert radians to degrees."""
    return elementwise.multiply(x, 180 / math.pi)


def round(x: ArrayLike, /, decimals: int = 0, *, stream: Place = None) -> Array:
    """Round to a number of decimal places, which may be negative. Halves go to the even neighbour."""
    if (decimals := as_int("round", decimals)) == 0:
        return elementwise.round(x, stream=stream)
    with placed(None, stream):
        values = wrap(as_node(x))
        if dtypes.is_complex(values.dtype):
            return wrap(complex_(round(values.real, decimals)._node, round(values.imag, decimals)._node))
        if not dtypes.is_float(values.dtype):
            return values if decimals > 0 else _to_multiple(values, 10**-decimals)
        wide, scale = values.astype(float64), 10.0 ** min(abs(decimals), 308)
        if decimals < 0:
            return (elementwise.round(wide / scale) * scale).astype(values.dtype)
        return where(isfinite(wide * scale), elementwise.round(wide * scale) / scale, wide).astype(values.dtype)


def _to_multiple(x: Array, unit: int) -> Array:
    if unit > dtypes.bounds(x.dtype)[1]:
        raise DTypeError(f"round cannot give multiples of {unit} in {x.dtype}. Convert to a wider dtype.{here()}")
    count, rest = x // unit, x % unit
    return (count + ((rest > unit // 2) | ((rest == unit // 2) & (count % 2 == 1)))) * unit


def nan_to_num(x: ArrayLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Array:
    """Replace NaN, and each infinity, by default with the nearest finite value."""
    values = wrap(as_node(x))
    if dtypes.is_complex(values.dtype):
        parts = (nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf)._node for part in (values.real, values.imag))
        return wrap(complex_(*parts))
    if not dtypes.is_float(values.dtype):
        return values
    largest = finfo(values).max
    result = where(values == math.inf, largest if posinf is None else posinf, values)
    result = where(values == -math.inf, -largest if neginf is None else neginf, result)
    return where(isnan(values), nan, result)
