"""The error function and its complement on vectors."""

from __future__ import annotations

from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.math.approximation import FORMATS, power_of_two, scaled
from treadle.backends.cpu.math.exponentials import exp_parts
from treadle.ir.loops.scalar import horner


def erf(x: Value) -> Value:
    form = FORMATS[x.dtype]
    size = abs(x).at_most(form.erf_saturation)
    near = size.fma(horner(size * size, form.tables["erf"]), size)
    n, q = exp_parts(horner(size - 1, form.tables["log_erfc"]))
    scale = power_of_two(n, x.dtype)
    return (size >= 1).select(1 - q.fma(scale, scale), near).apply("copysign", x)


def erfc(x: Value) -> Value:
    """`exp(-x**2) * (1 + p) / (1 + 2x)` for a positive x, where p is small and smooth in `u = x / (x + 3)`."""
    form = FORMATS[x.dtype]
    size = abs(x).at_most(form.erfc_range)
    u = size / (size + 3)
    p = u * horner(u.fma(2, -1), form.tables["erfc"])
    reciprocal = x.literal(1) / size.fma(2, 1)
    rough = p.fma(reciprocal, reciprocal)
    residual = (rough.fma(size * -2, 1) - rough) + p
    ratio = residual.fma(reciprocal, rough)

    square = size * size
    lost = size.fma(-size, square)  # in rounding the square, which exp would magnify hundreds of times
    n, q = exp_parts(-square)
    tail = scaled(ratio.fma(q + q.fma(lost, lost), ratio), n)
    return (x < 0).select(2 - tail, tail)
