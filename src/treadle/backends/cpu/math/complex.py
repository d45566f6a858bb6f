"""Complex functions on vectors. The rarer ones call the C library, whose branch cuts are the standard's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Pair, Value
from treadle.backends.number_formats import COMPLEX_ARITHMETIC
from treadle.ir.dtypes import complex128, float64


def _is_moderate(z: Pair) -> Value:
    return (abs(z.real) < 80) & (abs(z.imag) < math.inf)


def exp(z: Pair) -> Value:
    size, is_extreme = z.real.apply("exp"), ~_is_moderate(z)
    answer = Variable(Pair(size * z.imag.apply("cos"), size * z.imag.apply("sin")))
    with z.function.when(is_extreme.any(), rarely=True):
        answer.set(is_extreme.select(_by_c_library("cexp", z), answer.get()))
    return answer.get()


def expm1(z: Pair) -> Value:
    half_sine = (z.imag * 0.5).apply("sin")
    real, imag = exp(z).parts
    careful = z.real.apply("expm1") * z.imag.apply("cos") - half_sine * half_sine * 2
    return Pair((_is_moderate(z) & z.ne(0)).select(careful, real - 1), imag)


def tanh(z: Pair) -> Pair:
    """Complex tanh. At infinity the standard signs the zero like `z.imag`, where C signs it like `sin(2 * z.imag)`."""
    real, imag = _by_c_library("ctanh", z).parts
    return Pair(real, abs(z.real).eq(math.inf).select(imag.apply("copysign", z.imag), imag))


def tan(z: Pair) -> Value:
    turned = tanh(Pair(-z.imag, z.real))
    return Pair(turned.imag, -turned.real)


def log1p(z: Pair) -> Value:
    real, imag = _by_c_library("clog", Pair(z.real + 1, z.imag)).parts
    careful = z.real.fma(z.real + 2, z.imag * z.imag).apply("log1p") * 0.5
    return Pair(((abs(z.real) < 0.5) & (abs(z.imag) < 0.5)).select(careful, real), imag)


def _logarithm(base: float, z: Pair) -> Value:
    return Pair(*(part / math.log(base) for part in _by_c_library("clog", z.cast(complex128)).parts)).cast(z.dtype)


def power(z: Pair, w: Pair) -> Value:
    return w.eq(0).select(1, ((w.real > 0) & z.eq(0)).select(0, _by_c_library("cpow", z, w)))


def _by_c_library(name: str, *operands: Value) -> Value:
    """Call a double-precision function on each lane."""
    first = operands[0]
    function = first.function
    parts = [part for operand in operands for part in operand.cast(complex128).parts]
    spills = [function.array(float64, first.lanes) for _ in parts]
    for spill, part in zip(spills, parts):
        spill.store(part)
    with function.loop(0, first.lanes) as lane:
        for spill, part in zip(spills, function.system.call_complex(function, name, [x[lane] for x in spills])):
            spill[lane] = part
    return Pair(*(spill.load(first.lanes) for spill in spills[:2])).cast(first.dtype)


_IN_C = ("sqrt", "log", "sin", "cos", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    **COMPLEX_ARITHMETIC,
    "pow": power,
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "tan": tan,
    "log1p": log1p,
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    **{name: partial(_by_c_library, f"c{name}") for name in _IN_C},
}
