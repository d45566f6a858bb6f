"""Elementary functions on vectors. docs/numerics.md gives the error of each.

Each reduces its argument to a short interval, and evaluates a polynomial from `polynomials` there.
They use explicit fused multiply-adds, so every target gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from treadle.backends.cpu import polynomials
from treadle.backends.cpu.emitter import Variable
from treadle.backends.cpu.values import Value, llvm_type
from treadle.ir.dtypes import DType, float32, float64, int32, int64


class _Format(NamedTuple):
    integer: DType  # of the same width
    fraction_bits: int
    exponent_bias: int
    exp_range: tuple[float, float]  # beyond which exp is 0 or infinite
    saturation: float  # beyond which tanh is 1 and expm1(-2x) is -1
    erf_saturation: float
    largest_reduced: float  # up to which three pieces of pi/2 reduce an angle accurately
    tables: dict[str, tuple[float, ...]]


_FORMATS = {
    float32: _Format(int32, 23, 127, (-104.0, 88.8), 10.0, 4.0, 2.0**17, polynomials.FLOAT32),
    float64: _Format(int64, 52, 1023, (-745.2, 709.8), 20.0, 6.0, 2.0**30, polynomials.FLOAT64),
}


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.literal(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total


def _reduce(x: Value, period: Sequence[float]) -> tuple[Value, Value]:
    """(n, r) with `x = n * period + r`. The period comes in pieces, whose products with n are exact."""
    form = _FORMATS[x.dtype]
    # Adding this pushes the fraction off the end of the significand, and leaves n in its low bits.
    shifter = x.literal(1.5 * 2.0**form.fraction_bits)
    shifted = x.fma(1 / sum(period), shifter)
    whole = shifted - shifter
    for piece in period:
        x = whole.fma(-piece, x)
    return shifted.bitcast(form.integer) - shifter.bitcast(form.integer), x


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    form = _FORMATS[dtype]
    return ((exponent + form.exponent_bias) << form.fraction_bits).bitcast(dtype)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """(n, q) with `exp(x) = 2**n * (1 + q)`."""
    tables = _FORMATS[x.dtype].tables
    n, r = _reduce(x, tables["ln2"])
    return n, (r * r).fma(_horner(r, tables["exp"]), r)


def exp(x: Value) -> Value:
    low, high = _FORMATS[x.dtype].exp_range
    # Masked scores make this case common, and some processors take a slow path to underflow.
    vanishes = x < low
    n, q = _exp_parts(vanishes.select(0, x.at_most(high)))
    half = n >> 1  # scaling in two steps reaches the subnormals and infinity
    scale = _power_of_two(half, x.dtype)
    return vanishes.select(0, q.fma(scale, scale) * _power_of_two(n - half, x.dtype))


def expm1(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    n, q = _exp_parts(x.at_most(form.exp_range[1]).at_least(-2 * form.saturation))
    half_scale = _power_of_two(n - 1, x.dtype)
    return n.eq(0).select(x.eq(0).select(x, q), q.fma(half_scale, half_scale - 0.5) * 2)


def tanh(x: Value) -> Value:
    n, q = _exp_parts(abs(x).at_most(_FORMATS[x.dtype].saturation) * 2)
    scale = _power_of_two(n, x.dtype)
    growth = q.fma(scale, scale - 1)  # expm1(2|x|)
    return (growth / (growth + 2)).apply("copysign", x)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """(n, y) with `log(x) = n * log(2) + y`, for a positive, finite x."""
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.exponent_bias)
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).bitcast(form.integer)
    # x = 2**exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.literal(math.sqrt(0.5)).bitcast(form.integer)) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).bitcast(x.dtype) - 1
    whole = subnormal.select(exponent - form.fraction_bits, exponent).cast(int32).cast(x.dtype)
    # log(1 + f) = 2 atanh(s) = 2s + s * z * Q(z), and 2s = f - s * f.
    s = f / (f + 2)
    z = s * s
    return whole, s.fma(z.fma(_horner(z, form.tables["log"]), -f), f)


def _with_special_logs(x: Value, total: Value) -> Value:
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(total, special)


def log(x: Value) -> Value:
    whole, total = _log_parts(x)
    for piece in reversed(_FORMATS[x.dtype].tables["ln2"]):
        total = whole.fma(piece, total)
    return _with_special_logs(x, total)


def log2(x: Value) -> Value:
    whole, rest = _log_parts(x)
    return _with_special_logs(x, rest.fma(1 / math.log(2), whole))


def log10(x: Value) -> Value:
    """With spare precision, so that powers of ten give whole numbers."""
    if x.dtype is float64:
        return _by_c_library("log10", x)
    return (log(x.cast(float64)) * (1 / math.log(10))).cast(float32)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return x.eq(0).select(x, log(rounded) + lost.eq(lost).select(lost, 0))


def erf(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    size = abs(x).at_most(form.erf_saturation)
    near = size.fma(_horner(size * size, form.tables["erf"]), size)
    n, q = _exp_parts(_horner(size - 1, form.tables["log_erfc"]))
    scale = _power_of_two(n, x.dtype)
    return (size >= 1).select(1 - q.fma(scale, scale), near).apply("copysign", x)


def _sinusoid(name: str, x: Value) -> Value:
    form = _FORMATS[x.dtype]
    quadrant, r = _reduce(abs(x), form.tables["half_pi"])
    if name == "cos":
        quadrant = quadrant + 1
    z = r * r
    sine = (r * z).fma(_horner(z, form.tables["sin"]), r)
    cosine = z.fma(_horner(z, form.tables["cos"]), 1)
    value = (quadrant & 1).eq(0).select(sine, cosine)
    value = (quadrant & 2).eq(0).select(value, -value)
    answer = Variable(value if name == "cos" else (x.bitcast(form.integer) < 0).select(-value, value))
    huge = abs(x) > form.largest_reduced
    with x.function.when(huge.any(), rarely=True):
        answer.set(huge.select(_by_c_library(name, x), answer.get()))
    return answer.get()


def power(x: Value, y: Value) -> Value:
    if x.dtype is float64:
        return _by_c_library("pow", x, y)
    size = abs(x)
    magnitude = size.eq(1).select(1, exp(y.cast(float64) * log(size.cast(float64))).cast(float32))
    is_whole = y.apply("trunc").eq(y)
    is_odd = is_whole & (y * 0.5).apply("trunc").ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~is_whole
    signed = is_odd.select(magnitude.apply("copysign", x), magnitude)
    return y.eq(0).select(1, undefined.select(math.nan, signed))


def _by_c_library(name: str, *operands: Value) -> Value:
    """Call the C library's double-precision function on each lane."""
    first = operands[0]
    function = first.function
    spills = [function.array(float64, first.lanes) for _ in operands]
    for spill, operand in zip(spills, operands):
        spill.store(operand.cast(float64))
    with function.loop(0, first.lanes) as lane:
        answer = function.external(name, llvm_type(float64), [spill[lane] for spill in spills])
        spills[0][lane] = Value(function, answer, float64)
    return spills[0].load(first.lanes).cast(first.dtype)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log2": log2,
    "log10": log10,
    "log1p": log1p,
    "erf": erf,
    "sin": partial(_sinusoid, "sin"),
    "cos": partial(_sinusoid, "cos"),
    "pow": power,
    **{
        name: partial(_by_c_library, name)
        for name in (
            "fmod",
            "tan",
            "asin",
            "acos",
            "atan",
            "atan2",
            "sinh",
            "cosh",
            "asinh",
            "acosh",
            "atanh",
            "hypot",
            "erfc",
        )
    },
}
