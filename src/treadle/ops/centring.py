"""Shifting and scaling values, so that the sums of their squares neither overflow nor drown in rounding.

Scales are powers of two, which round nothing, and are 1 for data of ordinary size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treadle.core.array import Array, wrap
from treadle.ir import dtypes
from treadle.ops.arguments import sizes_of
from treadle.ops.elementwise import clip, sqrt, where
from treadle.primitives.views import full, slice_, stop_gradient

#: Chooses a scale, given the mean magnitude of the values.
Scaling = Callable[[Array], Array]


class Centred(NamedTuple):
    """Values as `mean + deviations / scale`, and the mean square of the deviations. The reduced axes are kept.

    The `variance` takes no pass of its own, and may be out by a millionth of the square of the values' last place. That
    shows only if nearly all of them are equal. The mean square of the `deviations` themselves has no such error.
    """

    mean: Array
    deviations: Array
    variance: Array
    scale: Array


def safe_scale(size: Array, *, grows: bool = True) -> Array:
    """A scale for values of about this size, after which their squares are far from either end of the dtype's range.

    In float32 it is 1 for sizes from 2**-24 to 2**24, and takes steps of 2**48 beyond. Unless it `grows`, it is
    at most 1.
    """
    reach = 3 * np.finfo(size.dtype).maxexp // 16
    scale = wrap(full((), 1, size.dtype))
    for steps in (1, 2):
        limit, factor = 2.0 ** ((2 * steps - 1) * reach), 2.0 ** (2 * steps * reach)
        scale = where(size > limit, 1 / factor, scale)
        if grows:
            scale = where(size < 1 / limit, factor, scale)
    return scale


def variance_scale(size: Array) -> Array:
    """A scale for a result that is itself a mean of squares, and so needs room only for their sum.

    Derivatives are divided by its square on their way back, so a smaller one would make them overflow.
    """
    return clip(safe_scale(size, grows=False), 2.0**-20)


def _detached(x: Array) -> Array:
    return wrap(stop_gradient(x._node))


def _first(x: Array, axes: tuple[int, ...]) -> Array:
    """The first element along some axes, unless they are empty."""
    shape = [1 if axis in axes and size != 0 else size for axis, size in enumerate(sizes_of(x))]
    return wrap(slice_(x._node, (0,) * x.ndim, (1,) * x.ndim, shape))


def mean_magnitude(x: Array, axes: tuple[int, ...], known: Array | None = None) -> Array:
    """The mean of `abs(x)`, with no derivative and the axes kept. If it overflows, infinity gets the least scale."""
    return abs(_detached(x)).mean(axes, keepdims=True, where=known)


def centred(x: Array, axes: tuple[int, ...], scaling: Scaling, known: Array | None = None) -> Centred:
    """The deviations from the mean over some axes, which count from the front. Those that are not `known` are 0.

    This is the corrected two-pass algorithm. A mean is rounded in proportion to the values, which may be far more than
    their spread. So the first pass only finds a pivot, which is subtracted exactly if that is so. The second finds
    the mean and the mean square of what is left. As the pivot has no derivative, the gradient needs one pass of sums.
    """
    values = _detached(x)
    size, pivot = mean_magnitude(x, axes, known), values.mean(axes, keepdims=True, where=known)
    scale = scaling(size)
    if known is None:  # an element is finite even if their sum overflows
        pivot = where(abs(pivot) < np.inf, pivot, _first(values, axes)) * scale
    else:
        pivot = (values * scale).mean(axes, keepdims=True, where=known)
    shifted = x * scale - pivot if known is None else where(known, x * scale - pivot, 0)
    rest = shifted.mean(axes, keepdims=True, where=known)
    variance = squared_magnitude(shifted).mean(axes, keepdims=True, where=known) - squared_magnitude(rest)
    deviations = shifted - rest if known is None else where(known, shifted - rest, 0)
    return Centred((pivot + rest) / scale, deviations, where(variance < 0, 0, variance), scale)


def squared_magnitude(x: Array) -> Array:
    """`abs(x) ** 2`, written so that it has the right second derivative at zero."""
    return x.real * x.real + x.imag * x.imag if dtypes.is_complex(x.dtype) else x * x


def root(x: Array) -> Array:
    """The square root of a sum of squares. As with `abs`, the derivative at zero is zero."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))
