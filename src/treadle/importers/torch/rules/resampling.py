"""Resizing and grid sampling, with their backward ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import Sizes, is_integral, pulled_back, wide
from treadle.importers.torch.rules.registry import rule, rules

Scales = Sequence[float | None] | None
#: A function of an operand, a size, `align_corners` and scales. Either the size or the scales may be missing.
Resize = Callable[[td.Array, Any, Any, Scales], td.Array]


def _interpolate(mode: str, x: td.Array, size: Sizes | None, align_corners: bool | None, scales: Scales) -> td.Array:
    if is_integral(x.dtype) and align_corners is not None:
        raise Unsupported(str(x.dtype))
    if size is not None and (align_corners or not any(scales or ())):
        return nn.interpolate(x, size, None, mode, align_corners)
    factors = [scale or size[axis] / x.shape[axis + 2] for axis, scale in enumerate(scales or ())] if size else scales
    y = nn.interpolate(x, None, factors, mode, align_corners)  # type: ignore[arg-type]
    if size is not None and y.shape[2:] != tuple(size):
        raise Unsupported("scales that do not lead to its size")
    return y


def _triangle(distance: td.Array) -> td.Array:
    return td.maximum(1 - distance, 0)


def _cubic(distance: td.Array) -> td.Array:
    """Keys's kernel, with the slope of -0.5 that Pillow has."""
    near, far = (
        (1.5 * distance - 2.5) * distance * distance + 1,
        -0.5 * (((distance - 5) * distance + 8) * distance - 4),
    )
    return td.where(distance < 1, near, td.where(distance < 2, far, 0))


def _antialiased(
    kernel: Callable[[td.Array], td.Array], x: td.Array, size: Sizes | None, align_corners: bool, scales: Scales
) -> td.Array:
    """Each axis is multiplied by a matrix of weights, from a kernel that widens as the axis shrinks."""
    if is_integral(x.dtype) or align_corners:
        raise Unsupported("align_corners" if align_corners else str(x.dtype))
    y = wide(x)
    for axis, (old, scale) in enumerate(zip(x.shape[2:], scales or (None, None))):
        new = size[axis] if size else math.floor(old * (scale or 1))
        if new != old:
            spacing = td.asarray(1 / scale, td.float64) if scale else td.asarray(old, td.float64) / new
            gaps = td.arange(old, dtype=td.float64)[:, None] + 0.5 - (td.arange(new, dtype=td.float64) + 0.5) * spacing
            weights = kernel(abs(gaps) / td.maximum(spacing, 1))
            y = (y.swapaxes(axis + 2, -1) @ (weights / weights.sum(0)).astype(y.dtype)).swapaxes(axis + 2, -1)
    return y


def _register(name: str, resize: Resize, blends: bool) -> None:
    """Only the ops that blend take `align_corners`."""

    def forward(x: td.Array, size: Sizes | None, *rest: Any) -> td.Array:
        align_corners, *scales = rest if blends else (None, *rest)
        is_listed = len(scales) == 1 and not isinstance(scales[0], float)
        return resize(x, size, align_corners, scales[0] if is_listed else [*scales, *[None] * x.ndim][: x.ndim - 2])

    def backward(grad: td.Array, size: Sizes, own: Sizes, *rest: Any) -> td.Array:
        return pulled_back(lambda x: forward(x, size, *rest), grad, [td.zeros(own, grad.dtype)])[0]

    rules({name: forward, f"{name}_backward": backward})


for _rank, _mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_nearest{_rank}d", partial(_interpolate, "nearest"), False)
    _register(f"_upsample_nearest_exact{_rank}d", partial(_interpolate, "nearest-exact"), False)
    _register(f"upsample_{_mode}{_rank}d", partial(_interpolate, _mode), True)
_register("upsample_bicubic2d", partial(_interpolate, "bicubic"), True)
_register("_upsample_bilinear2d_aa", partial(_antialiased, _triangle), True)
_register("_upsample_bicubic2d_aa", partial(_antialiased, _cubic), True)


@rule("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: td.Array, grid: td.Array, mode: int, padding: int, align_corners: bool) -> td.Array:
    modes = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return nn.grid_sample(x, grid, *modes, align_corners)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(grad: td.Array, x: td.Array, grid: td.Array, *rest: Any) -> list[td.Array]:
    return pulled_back(lambda x, grid: _grid_sample(x, grid, *rest[:-1]), grad, (x, grid), (True, True))
