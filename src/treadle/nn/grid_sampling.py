"""Reading images and volumes at computed places, by PyTorch's conventions."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.core.array import Array, wrap
from treadle.ir.dtypes import int64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import larger
from treadle.nn.arguments import along, widened_real
from treadle.nn.resampling import neighbour_weights
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, ShapeLike, as_choice, as_shape, sizes_of
from treadle.ops.conveniences import round as round_
from treadle.ops.creation import arange
from treadle.ops.datatypes import result_type
from treadle.primitives.indexing import gather

__all__ = ["affine_grid", "grid_sample"]

#: No mode reads an element from this far away, in pixels.
_REACH = 3


class _Axis(NamedTuple):
    """One axis of the input. A *place* on it is in pixels, with the centre of element `i` at `i`."""

    size: int
    padding_mode: str
    align_corners: bool

    def taps(self, coordinates: Array, mode: str) -> list[tuple[Array, Array]]:
        """The index and the weight of each element that is blended. An index outside the axis stands for zero."""
        if self.align_corners:
            places = (coordinates + 1) / 2 * (self.size - 1)
        else:
            places = ((coordinates + 1) * self.size - 1) / 2
        if mode != "bicubic":
            places = self._padded(places)
        if self.padding_mode != "reflection":
            places = ops.clip(places, -_REACH, self.size - 1 + _REACH)  # so that an infinite one has finite weights
        if mode == "nearest":
            return [(round_(places).astype(int64), ops.where(ops.isnan(places), math.nan, 1.0))]
        below = ops.floor(places)
        weights = neighbour_weights(places - below, mode == "bicubic")
        if mode == "bicubic":  # it pads each neighbour, and not the place
            return [(self._padded(below + step).astype(int64), weight) for step, weight in weights.items()]
        return [(below.astype(int64) + step, weight) for step, weight in weights.items()]

    def _padded(self, places: Array) -> Array:
        """The places inside the axis that these stand for. On the border, they have no derivative."""
        if self.padding_mode == "zeros":
            return places
        last = self.size - 1
        if self.padding_mode == "reflection":
            mirror, span = (0, larger(last, 1)) if self.align_corners else (-0.5, self.size)
            phase = abs(places - mirror) % (2 * span)
            places = ops.where(phase > span, 2 * span - phase, phase) + mirror
        return ops.where(places <= 0, 0, ops.where(places >= last, last, places))


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
) -> Array:
    """Sample `(batch, channels, H, W)` at the points `(batch, h, w, 2)`, or a volume at `(batch, d, h, w, 3)`.

    A point is `(x, y)` or `(x, y, z)`, where `x` goes along the last axis. -1 and 1 are the edges of the input, or with
    `align_corners` the centres of its outermost elements. `mode` is "bilinear", "nearest" or "bicubic", and
    `padding_mode` is "zeros", "border" or "reflection". A point that is NaN gives NaN.
    """
    name = "grid_sample"
    as_choice(name, "mode", mode, ("bilinear", "nearest", "bicubic"))
    as_choice(name, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    (x, of_x), (grid, of_grid) = widened_real(name, x), widened_real(name, grid)
    rank, space = x.ndim - 2, sizes_of(x)[2:]
    fits = rank in (2, 3) and grid.ndim == x.ndim and sizes_of(grid)[-1] == rank and sizes_of(grid)[0] == sizes_of(x)[0]
    if not fits or 0 in space:
        raise ShapeError(
            f"{name} needs an input (batch, channels, H, W) with pixels and a grid (batch, h, w, 2), or an input "
            f"(batch, channels, D, H, W) and a grid (batch, d, h, w, 3), but got {x.shape} and {grid.shape}.{here()}"
        )
    grid = grid.astype(result_type(x, grid))
    taps = [
        _Axis(size, padding_mode, bool(align_corners)).taps(grid[:, None, ..., rank - 1 - axis], mode)
        for axis, size in enumerate(space)
    ]

    def blended(*chosen: Array) -> Array:
        """The blend along the axes whose indices are not chosen yet."""
        if len(chosen) == x.ndim:
            return wrap(gather(x._node, [index._node for index in chosen], padded=True))
        first, *others = (blended(*chosen, index) * weight for index, weight in taps[len(chosen) - 2])
        return sum(others, first)

    images, channels = (along(arange(sizes_of(x)[axis], dtype=int64), axis - x.ndim) for axis in (0, 1))
    return blended(images, channels).astype(result_type(of_x, of_grid))


def affine_grid(theta: ArrayLike, size: ShapeLike, align_corners: bool | None = False) -> Array:
    """The grid with which `grid_sample` gives an output of shape `size`, under the affine maps `theta`.

    They are `(batch, 2, 3)` for images, or `(batch, 3, 4)` for volumes, and take a point of the output to the input.
    """
    (theta, dtype), size = widened_real("affine_grid", theta), as_shape("affine_grid", size)
    rank = len(size) - 2
    if rank not in (2, 3) or sizes_of(theta) != (size[0], rank, rank + 1):
        raise ShapeError(
            "affine_grid needs maps (batch, 2, 3) and a size (batch, channels, H, W), or maps (batch, 3, 4) and "
            f"a size (batch, channels, D, H, W), but got {theta.shape} and {size}.{here()}"
        )
    maps = theta.reshape(size[0], *(1,) * rank, rank, rank + 1)
    grid = maps[..., rank]
    for column, count in enumerate(reversed(size[2:])):
        centres = (2 * arange(count, dtype=theta.dtype) - (count - 1)) / (
            larger(count - 1, 1) if align_corners else count
        )
        grid = grid + maps[..., column] * along(centres, -2 - column)
    return grid.astype(dtype)
