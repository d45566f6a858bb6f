"""Elementary functions on vectors. docs/numerics.md gives the error of each.

Each reduces its argument to a short interval, and evaluates a polynomial from `polynomials` there.
They use explicit fused multiply-adds, so every target gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter

from treadle.backends.complex_functions import COMPLEX_FUNCTIONS
from treadle.backends.cpu.llvm.builder import MathLibrary
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.math import error_function, exponentials, hyperbolic, powers, trigonometry
from treadle.backends.cpu.math.approximation import by_c_library
from treadle.backends.number_formats import COMPLEX_ARITHMETIC

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log2": exponentials.log2,
    "log10": powers.log10,
    "log1p": exponentials.log1p,
    "pow": powers.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "hypot": trigonometry.hypot,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "fmod": partial(by_c_library, "fmod"),
}

_PARTS = {"real": attrgetter("real"), "imag": attrgetter("imag")}
LIBRARY = MathLibrary(FUNCTIONS, {**_PARTS, **COMPLEX_ARITHMETIC, **COMPLEX_FUNCTIONS})
