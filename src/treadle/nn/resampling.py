"""Resizing signals, images and volumes, by PyTorch's conventions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from treadle.core.array import Array
from treadle.ir.dtypes import float32, float64, int64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic, larger, require
from treadle.nn.arguments import along
from treadle.nn.convolution import per_axis
from treadle.nn.module import Module
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, ShapeLike, as_int, as_size, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.indexing import take
from treadle.ops.reductions import widened
from treadle.ops.shapes import moveaxis

__all__ = ["PixelShuffle", "PixelUnshuffle", "Upsample", "interpolate", "pixel_shuffle", "pixel_unshuffle"]

#: How many axes each mode resizes, where None is any number.
_RANKS = {"nearest": None, "nearest-exact": None, "linear": None, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_CUBIC_SLOPE = -0.75  # of the cubic kernel at a distance of 1

Factors = float | Sequence[float] | None


def _targets(x: Array, size: ShapeLike | None, scale_factor: Factors) -> list[tuple[int, float]]:
    """For each axis, its new size, and how far apart the new elements lie among the old."""
    extents = sizes_of(x)[2:]
    if (size is None) == (scale_factor is None):
        raise ValueError(f"interpolate needs either size or scale_factor, but got {size} and {scale_factor}.{here()}")
    if size is not None:
        sizes = per_axis("interpolate", "size", size, len(extents), each=as_size)
        return [(new, old / new) for old, new in zip(extents, sizes)]
    factors = np.ravel(np.asarray(scale_factor, float)).tolist()
    factors *= len(extents) if len(factors) == 1 else 1
    sizes = tuple([_scaled(old, factor) for old, factor in zip(extents, factors)])
    if len(factors) != len(extents) or not all(require(1, new) for new in sizes):
        raise ShapeError(f"interpolate cannot scale the axes {extents} by {scale_factor}.{here()}")
    return [(new, 1 / factor) for new, factor in zip(sizes, factors)]


def _scaled(extent: int, factor: float) -> int:
    """`floor(extent * factor)` as floats give it, or 0 if that is not finite."""
    if not 0 < factor < 2**63:
        return 0
    if isinstance(extent, Symbolic):
        # A fraction gives the same, unless the float is so far below it that a whole product could round down.
        ratio = Fraction(factor).limit_denominator(1000)
        if ratio and -(2**-54) <= Fraction(factor) / ratio - 1 <= 2**-52:
            return extent * ratio.numerator // ratio.denominator
    return math.floor(int(extent) * factor)


def _nearest(x: Array, axis: int, size: int, spacing: float, is_centred: bool) -> Array:
    """Nearest-neighbour resizing. Positions are rounded to float32 as PyTorch's are, since that decides ties."""
    old = sizes_of(x)[axis]
    places = arange(size, dtype=float32 if old < 2**23 and size < 2**23 else float64)
    places = (places + 0.5 if is_centred else places) * spacing
    return take(x, ops.minimum(places.astype(int64), old - 1), axis)


def _cubic(distance: Array, is_near: bool) -> Array:
    """Keys's kernel, at a distance that is at most 1 or else between 1 and 2."""
    if is_near:
        return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1
    return _CUBIC_SLOPE * (((distance - 5) * distance + 8) * distance - 4)


def neighbour_weights(past: Array, is_cubic: bool) -> dict[int, Array]:
    """The weights for a place that is `past` an element by less than 1, keyed by the steps from that element."""
    if is_cubic:
        return {step: _cubic(past - step if step <= 0 else step - past, step in (0, 1)) for step in (-1, 0, 1, 2)}
    return {0: 1 - past, 1: past}


def _blended(x: Array, axis: int, size: int, spacing: float, align_corners: bool, is_cubic: bool) -> Array:
    last, places = sizes_of(x)[axis] - 1, arange(size, dtype=float64)
    places = places * last / larger(size - 1, 1) if align_corners else (places + 0.5) * spacing - 0.5
    below = ops.floor(places)
    first, *others = (
        take(x, ops.clip(below.astype(int64) + step, 0, last), axis) * along(share.astype(x.dtype), axis)
        for step, share in neighbour_weights(places - below, is_cubic).items()
    )
    return sum(others, first)


def interpolate(
    x: ArrayLike,
    size: ShapeLike | None = None,
    scale_factor: Factors = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Array:
    """Resize the axes after the first two of `(batch, channels, ...)`, to a size or by a factor.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "trilinear" or "bicubic". With `align_corners`
    the centres of the outermost elements stay in place, and without it their edges do.
    """
    x = asarray(x)
    if mode not in _RANKS:
        raise ValueError(f"interpolate needs a mode among {list(_RANKS)}, but got {mode!r}.{here()}")
    if x.ndim < 3 or _RANKS[mode] not in (None, x.ndim - 2) or 0 in sizes_of(x)[2:]:
        raise ShapeError(
            f"{mode} interpolation needs a batch, channels and {_RANKS[mode] or 'some'} axes that are not empty, "
            f"but got the shape {x.shape}.{here()}"
        )
    targets = list(enumerate(_targets(x, size, scale_factor), 2 - x.ndim))
    if mode.startswith("nearest"):
        if align_corners is not None:
            raise ValueError(f"align_corners does not apply to {mode} interpolation.{here()}")
        for axis, (new, spacing) in targets:
            x = _nearest(x, axis, new, spacing, mode == "nearest-exact")
        return x
    x, dtype = widened("interpolate", x)
    for axis, (new, spacing) in targets:
        if new != sizes_of(x)[axis] or (mode == "bicubic" and size is None and spacing != 1):
            x = _blended(x, axis, new, spacing, bool(align_corners), mode == "bicubic")
    return x.astype(dtype)


def _images(name: str, x: ArrayLike, factor: int) -> tuple[Array, int]:
    x, factor = asarray(x), as_int(name, factor)
    if factor < 1:
        raise ValueError(f"{name} needs a factor of at least 1, but got {factor}.{here()}")
    if x.ndim < 3:
        raise ShapeError(f"{name} needs the shape (..., channels, height, width), but got {x.shape}.{here()}")
    return x, factor


def pixel_shuffle(x: ArrayLike, upscale_factor: int) -> Array:
    """Spread channels over squares of pixels: `(..., C * r * r, H, W)` becomes `(..., C, H * r, W * r)`."""
    x, side = _images("pixel_shuffle", x, upscale_factor)
    *batch, channels, height, width = sizes_of(x)
    if channels % (side * side):
        raise ShapeError(f"pixel_shuffle needs a multiple of {side * side} channels, but got {x.shape}.{here()}")
    channels //= side * side
    squares = moveaxis(x.reshape(*batch, channels, side, side, height, width), (-4, -3), (-3, -1))
    return squares.reshape(*batch, channels, height * side, width * side)


def pixel_unshuffle(x: ArrayLike, downscale_factor: int) -> Array:
    """The inverse of `pixel_shuffle`."""
    x, side = _images("pixel_unshuffle", x, downscale_factor)
    *batch, channels, height, width = sizes_of(x)
    if height % side or width % side:
        raise ShapeError(f"pixel_unshuffle needs a height and width that {side} divides, but got {x.shape}.{here()}")
    height, width = height // side, width // side
    planes = moveaxis(x.reshape(*batch, channels, height, side, width, side), (-3, -1), (-4, -3))
    return planes.reshape(*batch, channels * side * side, height, width)


class Upsample(Module):
    """`interpolate`."""

    def __init__(
        self,
        size: ShapeLike | None = None,
        scale_factor: Factors = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: ArrayLike) -> Array:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class PixelShuffle(Module):
    """`pixel_shuffle`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, x: ArrayLike) -> Array:
        return pixel_shuffle(x, self.upscale_factor)


class PixelUnshuffle(Module):
    """`pixel_unshuffle`."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, x: ArrayLike) -> Array:
        return pixel_unshuffle(x, self.downscale_factor)
