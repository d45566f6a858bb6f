"""Complex products and narrow floats, in the scalar language, so that every backend gives the same bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from treadle.ir.dtypes import float32, float64, uint16, uint32
from treadle.ir.loops.scalar import Scalar

S = TypeVar("S", bound=Scalar)


def parts(z: S) -> tuple[Any, Any]:
    return z.apply("real"), z.apply("imag")


def joined(real: S, imag: S) -> S:
    return real.apply("complex", imag)


def _multiply(z: S, w: S) -> S:
    (a, b), (c, d) = parts(z), parts(w)
    return joined(a * c - b * d, a * d + b * c)


def _divide(z: S, w: S) -> S:
    """Complex division by the ratio of the divisor's parts (Smith, 1962), since their squares may overflow."""
    (a, b), (c, d) = parts(z), parts(w)
    is_flat = abs(c) >= abs(d)
    large, small = is_flat.select(c, d), is_flat.select(d, c)
    x, y = is_flat.select(a, b), is_flat.select(b, a)
    ratio = small / large
    scale = large + small * ratio
    imag = is_flat.select(y - x * ratio, x * ratio - y)
    quotient = joined((x + y * ratio) / scale, imag / scale)
    return w.eq(0).select(joined(a / abs(large), b / abs(large)), quotient)


def _by_part(op: str, merge: Callable[[Any, Any], Any] = joined) -> Callable[..., Any]:
    return lambda *operands: merge(*(x.apply(op, *others) for x, *others in zip(*map(parts, operands))))


COMPLEX_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{op: _by_part(op) for op in ("neg", "add", "sub")},
    "eq": _by_part("eq", lambda real, imag: real & imag),
    "ne": _by_part("ne", lambda real, imag: real | imag),
    "mul": _multiply,
    "div": _divide,
}


def rounded_to_odd(x: S) -> S:
    """`x` as a float32, rounded to odd, so that rounding it again to a narrow float is correct."""
    single = x.cast(float32)
    if x.dtype is not float64:
        return single
    back, bits = single.cast(float64), single.bitcast(uint32)
    truncated: Any = (abs(back) > abs(x)).select(bits - 1, bits)
    return back.eq(x).select(bits, truncated | 1).bitcast(float32)


def bfloat16_bits(x: S) -> S:
    """`x` as bfloat16 bits, by integer arithmetic, since some processors' own instruction flushes subnormals."""
    single = rounded_to_odd(x)
    bits = single.bitcast(uint32)
    nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return (single.ne(single).select(bits | 0x400000, nearest_even) >> 16).cast(uint16)


def from_bfloat16_bits(bits: S) -> S:
    return (bits.cast(uint32) << 16).bitcast(float32)
