"""The operations of the scalar language that ONNX Runtime lacks, in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle.backends.cpu.math import library
from treadle.backends.cpu.math.approximation import FORMATS
from treadle.ir.dtypes import KIND, float64, int32, uint32, uint64
from treadle.ir.loops.scalar import horner

if TYPE_CHECKING:
    from treadle.export.onnx.tensors import Tensor

#: pi/2 in pieces, of which the first two have exact products with any whole number below 2**22.
_HEAD = round(math.pi * 2**28) / 2**29
_HALF_PI = (_HEAD, math.pi / 2 - _HEAD, 6.123233995736766e-17)


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    """The remainder, with the dividend's sign. `Mod` can give that too, but by way of floats, which loses digits."""
    rest = x.op("Mod", y)
    return rest if KIND[x.dtype] == "u" else (rest.ne(0) & ((x ^ y) < 0)).select(rest - y, rest)


def _shifted(x: Tensor, count: Tensor, direction: str) -> Tensor:
    wide = uint64 if x.dtype.itemsize == 8 else uint32
    return x.converted(wide).op("BitShift", count.converted(wide), direction=direction).converted(x.dtype)


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    if KIND[x.dtype] == "u":
        return _shifted(x, count, "RIGHT")
    signs = -(x < 0).converted(x.dtype)
    return _shifted(x ^ signs, count, "RIGHT") ^ signs


def _copysign(x: Tensor, y: Tensor) -> Tensor:
    sign = -(1 << (8 * x.dtype.itemsize - 1))
    return ((x.bits() & ~sign) | (y.bits() & sign)).bitcast(x.dtype)


def _in_double(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *xs: function(*(x.converted(float64) for x in xs)).converted(xs[0].dtype)


def _expm1(x: Tensor) -> Tensor:
    """The error in rounding `exp(x)` cancels in the ratio of `exp(x) - 1` to its logarithm."""
    grown = x.apply("exp")
    near = grown.eq(1).select(x, (grown - 1) * (x / grown.apply("log")))
    return (abs(x) < 1).select(near, grown - 1)


def _log1p(x: Tensor) -> Tensor:
    rounded = x + 1
    return (rounded.eq(1) | x.eq(math.inf)).select(x, rounded.apply("log") * (x / (rounded - 1)))


def _logarithm(base: int) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        """The logarithm, made exact at the powers of the base, which the quotient alone can miss."""
        quotient = x.apply("log") / math.log(base)
        whole = quotient.apply("rint")
        return x.literal(base).apply("pow", whole).eq(x).select(whole, quotient)

    return function


def _sine(x: Tensor, quarter_turns: int) -> Tensor:
    """`sin(x + quarter_turns * pi/2)`. In float64 the runtime loses digits near the zeros, unless x is small."""
    turns = (x * (2 / math.pi)).apply("rint")
    rest = x
    for piece in _HALF_PI:
        rest = rest - turns * piece
    quadrant = turns.converted(int32) + quarter_turns
    size = (quadrant & 1).eq(0).select(rest.op("Sin"), rest.op("Cos"))
    is_reduced = turns.ne(0) & (abs(turns) < 2.0**22)
    return is_reduced.select((quadrant & 2).eq(0).select(size, -size), x.op("Cos" if quarter_turns else "Sin"))


def _cosh(x: Tensor) -> Tensor:
    root = (abs(x) * 0.5).apply("exp")
    half = root * 0.5 * root  # which is finite a little beyond where exp is
    return half + 0.25 / half


def _sinh(x: Tensor) -> Tensor:
    growth = _expm1(abs(x))
    return (abs(x) < 20).select((growth + growth / (growth + 1)) * 0.5, _cosh(x)).apply("copysign", x)


def _erfc(x: Any) -> Tensor:
    """The CPU's approximation, with the runtime's `Exp`. Unlike `1 - erf(x)`, it keeps the digits of the tail."""
    form = FORMATS[x.dtype]
    size = abs(x).at_most(form.erfc_range)
    u = size / (size + 3)
    bell = _in_double(lambda wide: (-(wide * wide)).apply("exp"))(size)
    tail = bell * ((u * horner(u * 2 - 1, form.tables["erfc"]) + 1) / (size * 2 + 1))
    return (x < 0).select(2 - tail, tail)


#: These run the CPU backend's own formulas, which need no more of a value than the scalar language.
_BORROWED = ("asin", "acos", "atan", "atan2", "hypot", "asinh", "acosh", "atanh", "erf")

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: library.FUNCTIONS[name] for name in _BORROWED},
    "ne": lambda x, y: ~x.eq(y),
    "neg": lambda x: 0 - x if KIND[x.dtype] == "u" else x.op("Neg"),
    "rem": _remainder,
    "shl": lambda x, count: _shifted(x, count, "LEFT"),
    "shr": _shift_right,
    "fma": _in_double(lambda x, y, z: x * y + z),
    "fmod": lambda x, y: x.op("Mod", y, fmod=1),
    "trunc": lambda x: (x < 0).select(x.apply("ceil"), x.apply("floor")),
    "copysign": _copysign,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": _sinh,
    "cosh": _cosh,
    "expm1": _in_double(_expm1),
    "log1p": _in_double(_log1p),
    "log2": _in_double(_logarithm(2)),
    "log10": _in_double(_logarithm(10)),
    "erfc": _erfc,
}
