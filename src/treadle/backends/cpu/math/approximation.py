"""What the elementary functions share: float formats, range reduction and polynomials."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu.llvm.shuffles import joined
from treadle.backends.cpu.llvm.values import Value, llvm_type
from treadle.backends.cpu.math import polynomials
from treadle.ir.dtypes import DType, float32, float64, int32, int64


class Format(NamedTuple):
    integer: DType  # of the same width
    fraction_bits: int
    exponent_bias: int
    exp_range: tuple[float, float]  # beyond which exp is 0 or infinite
    saturation: float  # beyond which tanh is 1 and expm1(-2x) is -1
    erf_saturation: float
    erfc_range: float  # beyond which erfc is 0
    largest_reduced: float  # up to which three pieces of pi/2 reduce an angle accurately
    tables: dict[str, tuple[float, ...]]


FORMATS = {
    float32: Format(int32, 23, 127, (-104.0, 88.8), 10.0, 4.0, 10.1, 2.0**17, polynomials.FLOAT32),
    float64: Format(int64, 52, 1023, (-745.2, 709.8), 20.0, 6.0, 27.3, 2.0**30, polynomials.FLOAT64),
}


def reduce(x: Value, period: Sequence[float]) -> tuple[Value, Value]:
    """(n, r) with `x = n * period + r`. The period comes in pieces, whose products with n are exact."""
    form = FORMATS[x.dtype]
    # Adding this pushes the fraction off the end of the significand, and leaves n in its low bits.
    shifter = x.literal(1.5 * 2.0**form.fraction_bits)
    shifted = x.fma(1 / sum(period), shifter)
    whole = shifted - shifter
    for piece in period:
        x = whole.fma(-piece, x)
    return shifted.bitcast(form.integer) - shifter.bitcast(form.integer), x


def power_of_two(exponent: Value, dtype: DType) -> Value:
    form = FORMATS[dtype]
    return ((exponent + form.exponent_bias) << form.fraction_bits).bitcast(dtype)


def scaled(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent`, rounded once. It reaches the subnormals and infinity."""
    has_instruction = x.function.module.vector_bytes == 64 and x.dtype is float32
    if has_instruction and x.lanes > 16:
        return joined(*map(scaled, x.halves(), exponent.halves()))
    if has_instruction and x.lanes == 16:
        options = "i16 -1", "i32 4"  # every lane, and the usual rounding
        name = x.function.external(
            "llvm.x86.avx512.mask.scalef.ps.512", x.type, [x, exponent.cast(x.dtype), x, *options]
        )
        return Value(x.function, name, x.dtype, x.lanes)
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0.0."""
    return x.bitcast(FORMATS[x.dtype].integer) < 0


def by_c_library(name: str, *operands: Value) -> Value:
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
