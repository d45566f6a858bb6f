"""Sampling an image at computed points."""

from __future__ import annotations

import functools
import itertools
from typing import Literal

import treadle as td
from treadle import nn
from treadle.importers.common import Unsupported
from treadle.importers.onnx.rules.axes import along, positions
from treadle.importers.onnx.rules.registry import limit, rule
from treadle.importers.onnx.values import Ints
from treadle.ir.dtypes import is_float


@rule("GridSample")
def _grid_sample(
    x: td.Array,
    grid: td.Array,
    *,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: int = 0,
) -> td.Array:
    if x.ndim not in (4, 5):
        raise Unsupported(f"GridSample works over 2 or 3 axes, and not {x.ndim - 2}.")
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    real = x if is_float(x.dtype) else x.astype(td.float64)
    return nn.grid_sample(real, grid, name, padding_mode, bool(align_corners)).astype(x.dtype)


limit("GridSample", lambda form: next((f"{n - 2} spatial axes" for n in form.ranks if n and n not in (4, 5)), None))


@rule("AffineGrid")
def _affine_grid(theta: td.Array, size: Ints, *, align_corners: int = 0) -> td.Array:
    return nn.affine_grid(theta, size, bool(align_corners))


def _neighbours(
    start: td.Array, length: td.Array, bins: int, size: int, ratio: int
) -> tuple[list[tuple[td.Array, td.Array]], td.Array]:
    """Along one axis, the two elements around each sample with their weights, and whether that sample is taken.

    They are `(regions, bins, samples)`. Without a `ratio`, a bin has a sample for each element that it covers.
    """
    counts = td.full(length.shape, ratio, length.dtype) if ratio else td.maximum(td.ceil(length / bins), 1)
    samples, counts = positions(ratio or int(counts.max(initial=1).item())), along(counts, 0, 3)
    steps = positions(bins, 1, 3).astype(start.dtype) + (samples.astype(start.dtype) + 0.5) / counts
    places = along(start, 0, 3) + steps * along(length / bins, 0, 3)
    is_taken = td.broadcast_to(samples < counts, places.shape)
    is_read, places = is_taken & (places >= -1) & (places <= size), td.clip(places, 0, size - 1)
    low, share = td.floor(places).astype(td.int64), places - td.floor(places)
    return [(low, (1 - share) * is_read), (td.minimum(low + 1, size - 1), share * is_read)], is_taken


@rule("RoiAlign")
def _roi_align(
    x: td.Array,
    rois: td.Array,
    images: td.Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
) -> td.Array:
    """The axes at work are `(regions, rows, their samples, columns, their samples, channels)`."""
    is_centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - (0.5 if is_centred else 0)
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = lengths if is_centred else td.maximum(lengths, 1)
    rows, is_row = _neighbours(corners[:, 1], lengths[:, 1], output_height, x.shape[2], sampling_ratio)
    columns, is_column = _neighbours(corners[:, 0], lengths[:, 0], output_width, x.shape[3], sampling_ratio)
    down, across, pixels = (..., None, None), (slice(None), None, None), td.moveaxis(x, 1, -1)
    terms = [
        pixels[along(images, 0, 5), row[down], column[across]] * (row_share[down] * column_share[across])[..., None]
        for (row, row_share), (column, column_share) in itertools.product(rows, columns)
    ]
    is_taken = (is_row[down] & is_column[across])[..., None]
    if mode == "max":  # of the weighted corners, as ONNX defines it
        y = functools.reduce(td.maximum, terms).max((2, 4), where=is_taken, initial=-td.inf)
    else:
        y = functools.reduce(td.add, terms).sum((2, 4)) / is_taken.sum((2, 4)).astype(x.dtype)
    return td.moveaxis(y, -1, 1)
