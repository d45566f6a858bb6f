"""Trigonometry, and the other elementwise functions of floats."""

import scipy.special

import treadle as td
from tests.support.op_table.basics import PAIR
from tests.support.op_table.row import Op, both, named

OPS = {
    **{n: named(n) for n in "atan sinh cosh asinh real conj".split()},
    **{n: both(lambda xp, x, n=n: getattr(xp, n)(x / 4) * 2, positive=True) for n in "tan asin acos atanh".split()},
    **{n: named(n, *PAIR) for n in "atan2 hypot copysign nextafter".split()},
    "acosh": both(lambda xp, x: xp.acosh(x + 1), positive=True),
    "signbit": named("signbit", smooth=False),
    "erfc": Op(td.erfc, scipy.special.erfc),
}
