"""Bluestein's algorithm (1970) as ordinary nodes: a Fourier transform of any length, by three of a longer one.

Since `2 j k = j**2 + k**2 - (k - j)**2`, the transform is `c * convolve(c * x, conj(c))`, where `c` is the *chirp*
`exp(-i pi j**2 / n)`.
"""

from __future__ import annotations

import math

from treadle.ir.dtypes import DType, float64, real_dtype
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Size
from treadle.primitives.arithmetic import div, floor_divide, mul, neg, remainder, sub
from treadle.primitives.complex import complex_, conjugate, imag, real
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.fourier import fft, is_own_mirror
from treadle.primitives.indexing import concatenate
from treadle.primitives.logic import and_, eq
from treadle.primitives.transcendental import cos, sin
from treadle.primitives.views import flipped, full, iota, pad, size_value, slice_


def roots_of_unity(exponents: Node, period: Size, dtype: DType) -> Node:
    """`exp(-2 pi i exponents / period)`. Whole quarter turns are taken out exactly, so that the angle is small."""
    whole = size_value(period)
    quarters = mul(remainder(exponents, whole), 4)
    quadrant = floor_divide(add(quarters, size_value(period // 2)), whole)
    rest = div(cast.to(sub(quarters, mul(quadrant, whole)), float64), cast.to(whole, float64))
    c, s = (cast.to(function(mul(rest, -math.pi / 2)), real_dtype(dtype)) for function in (cos, sin))
    root = select(eq(and_(quadrant, 1), 0), complex_(c, s), complex_(s, neg(c)))
    return select(eq(and_(quadrant, 2), 0), root, neg(root))


def scaled(z: Node, factor: Node) -> Node:
    """A complex array times a real one, in the precision of the first."""
    return complex_(*(mul(part(z), cast.to(factor, real_dtype(z.dtype))) for part in (real, imag)))


def real_at_ends(half: Node, length: Size) -> Node:
    """Half a spectrum along the last axis, less the imaginary parts that no real signal has."""
    return complex_(real(half), select(is_own_mirror(half, -1, length), 0, imag(half)))


def whole_spectrum(half: Node, length: Size) -> Node:
    """The spectrum of a real signal along the last axis, from its first half."""
    axis = len(half.shape) - 1
    mirrored = flipped(slice_.along(half, axis, 1, (length - 1) // 2), axis)
    return concatenate([real_at_ends(half, length), conjugate(mirrored)], axis)


def chirp_tables(length: Size, padded: Size, dtype: DType, inverse: bool) -> Node:
    """The chirp, and then the spectrum of its conjugate, wrapped around. `padded` is at least `2 * length - 1`.

    The spectrum has the scale of the inverse transform, whose sums would otherwise overflow long before the result.
    """
    chirp = roots_of_unity(mul(iota(length), iota(length)), 2 * length, dtype)
    chirp = conjugate(chirp) if inverse else chirp
    gap, wrapped = full((padded - 2 * length + 1,), 0, dtype), flipped(slice_.along(chirp, 0, 1, length - 1), 0)
    response = fft(concatenate([conjugate(chirp), gap, conjugate(wrapped)], 0), -1, "forward", False)
    return concatenate([chirp, response], 0)


def as_convolution(x: Node, length: Size, tables: Node, scale: Node, *, is_real: bool, inverse: bool) -> Node:
    """The transform along the last axis, times `scale`."""
    padded, kept = tables.shape[0] - length, length // 2 + 1 if is_real and not inverse else length
    x = whole_spectrum(x, length) if is_real and inverse else cast.to(x, tables.dtype)
    x = pad(mul(x, slice_.along(tables, 0, 0, length)), (0,) * len(x.shape), (*x.shape[:-1], padded))
    y = fft(mul(fft(x, -1, "backward", False), slice_.along(tables, 0, length, padded)), -1, "forward", True)
    y = scaled(mul(slice_.along(y, len(y.shape) - 1, 0, kept), slice_.along(tables, 0, 0, kept)), scale)
    return y if not is_real else real(y) if inverse else real_at_ends(y, length)
