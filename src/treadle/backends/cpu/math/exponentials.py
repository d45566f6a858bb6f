"""Exponentials and logarithms on vectors."""

from __future__ import annotations

import math

from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.math.approximation import FORMATS, power_of_two, reduce, scaled
from treadle.ir.dtypes import int32
from treadle.ir.loops.scalar import horner


def exp_parts(x: Value) -> tuple[Value, Value]:
    """(n, q) with `exp(x) = 2**n * (1 + q)`."""
    tables = FORMATS[x.dtype].tables
    n, r = reduce(x, tables["ln2"])
    return n, (r * r).fma(horner(r, tables["exp"]), r)


def exp(x: Value) -> Value:
    low, high = FORMATS[x.dtype].exp_range
    # Masked scores make this case common, and some processors take a slow path to underflow.
    vanishes = x < low
    n, q = exp_parts(vanishes.select(0, x.at_most(high)))
    return vanishes.select(0, scaled(q + 1, n))


def expm1(x: Value) -> Value:
    form = FORMATS[x.dtype]
    n, q = exp_parts(x.at_most(form.exp_range[1]).at_least(-2 * form.saturation))
    half_scale = power_of_two(n - 1, x.dtype)
    return n.eq(0).select(x.eq(0).select(x, q), q.fma(half_scale, half_scale - 0.5) * 2)


def binary_parts(x: Value) -> tuple[Value, Value]:
    """(n, f) with `x = 2**n * (1 + f)` and `1 + f` between sqrt(1/2) and sqrt(2), for a positive, finite x."""
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.exponent_bias)
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).bitcast(form.integer)
    exponent = (bits - x.literal(math.sqrt(0.5)).bitcast(form.integer)) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).bitcast(x.dtype) - 1
    return subnormal.select(exponent - form.fraction_bits, exponent).cast(int32).cast(x.dtype), f


def _log_parts(x: Value) -> tuple[Value, Value]:
    """(n, y) with `log(x) = n * log(2) + y`, for a positive, finite x."""
    whole, f = binary_parts(x)
    # log(1 + f) = 2 atanh(s) = 2s + s * z * Q(z), and 2s = f - s * f.
    s = f / (f + 2)
    z = s * s
    return whole, s.fma(z.fma(horner(z, FORMATS[x.dtype].tables["log"]), -f), f)


def with_special_logs(x: Value, total: Value) -> Value:
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(total, special)


def log(x: Value) -> Value:
    whole, total = _log_parts(x)
    for piece in reversed(FORMATS[x.dtype].tables["ln2"]):
        total = whole.fma(piece, total)
    return with_special_logs(x, total)


def log2(x: Value) -> Value:
    whole, rest = _log_parts(x)
    return with_special_logs(x, rest.fma(1 / math.log(2), whole))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return x.eq(0).select(x, log(rounded) + lost.eq(lost).select(lost, 0))
