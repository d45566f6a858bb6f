"""The real cube root, in the scalar language."""

from __future__ import annotations

import math

import numpy as np

from treadle.ir.dtypes import float64
from treadle.ir.loops.scalar import Scalar
from treadle.primitives.arithmetic import div, mul
from treadle.primitives.elementwise import Elementwise


def _cube_root(x: Scalar) -> Scalar:
    """An estimate from `exp` and `log`, and one step of Halley's method. The root of a perfect cube is exact."""
    size = abs(x)
    estimate = (size.apply("log") * (1 / 3)).apply("exp")
    # Veltkamp's split leaves half of the bits, so that their square is exact and only the quotient is rounded.
    spread = estimate * (2.0**27 + 1 if x.dtype is float64 else 2.0**12 + 1)
    short = spread - (spread - estimate)
    quotient = size / (short * short)
    root = short + short * ((quotient - short) / (short + short + quotient))
    return ((size > 0) & (size < math.inf)).select((x < 0).select(-root, root), x)


cbrt = Elementwise("cbrt", np.cbrt, _cube_root, lambda t, out, x: div(t, mul(mul(out, out), 3)), kinds="f", cost=70)
