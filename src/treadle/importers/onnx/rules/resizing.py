"""Resize. Its common forms are `nn.interpolate`, and the rest are weighted gathers along one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import treadle as td
from treadle import nn
from treadle.importers.onnx.rules.axes import along, at
from treadle.importers.onnx.rules.registry import rule
from treadle.importers.onnx.values import Floats, Ints
from treadle.ir.dtypes import accumulator, bounds, is_float

_NEAREST: dict[str, Callable[[td.Array], td.Array]] = {
    "round_prefer_floor": lambda x: td.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: td.floor(x + 0.5),
    "floor": td.floor,
    "ceil": td.ceil,
}


@dataclass
class _Axis:
    """One axis to resize. Without a `scale`, that is the ratio of the two sizes."""

    axis: int
    old: int
    new: int
    scale: float | None
    region: Sequence[float]


@dataclass(kw_only=True)
class _Method:
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
    ] = "half_pixel"
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor"
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0

    def interpolated(self, x: td.Array, plan: list[_Axis]) -> td.Array | None:
        """The result, if `nn.interpolate` gives it."""
        transform, sizes = self.coordinate_transformation_mode, list(x.shape)
        is_whole = all(way.axis > 1 and (way.scale is None or way.scale.is_integer()) for way in plan)
        if not (is_whole and 3 <= x.ndim <= 5 and is_float(x.dtype)) or self.antialias or self.exclude_outside:
            return None
        for way in plan:
            sizes[way.axis] = way.new
        if self.mode == "nearest":
            return nn.interpolate(x, sizes[2:]) if (transform, self.nearest_mode) == ("asymmetric", "floor") else None
        if transform == "pytorch_half_pixel" and all(way.new > 1 for way in plan):
            transform = "half_pixel"
        is_bicubic = x.ndim == 4 and self.cubic_coeff_a == -0.75
        if transform not in ("half_pixel", "align_corners") or not (self.mode == "linear" or is_bicubic):
            return None
        mode = "bicubic" if self.mode == "cubic" else ("linear", "bilinear", "trilinear")[x.ndim - 3]
        return nn.interpolate(x, sizes[2:], mode=mode, align_corners=transform == "align_corners")

    def _sources(self, way: _Axis) -> td.Array:
        """Where each element of the result lies in the input."""
        transform, places = self.coordinate_transformation_mode, td.arange(way.new, dtype=td.float64)
        if transform in ("align_corners", "tf_crop_and_resize"):
            start, end = way.region
            if way.new == 1:
                return (places + (0 if transform == "align_corners" else (start + end) / 2)) * (way.old - 1)
            return places * (end - start) * (way.old - 1) / (way.new - 1) + td.full((), start, td.float64) * (
                way.old - 1
            )
        if transform == "pytorch_half_pixel" and way.new == 1:
            return places
        half = 0 if transform == "asymmetric" else 0.5
        if way.scale is None:
            return (places + half) * way.old / way.new - half
        if transform == "half_pixel_symmetric":
            return (2 * places + 1 - way.new) / (2 * way.scale) + td.asarray(way.old - 1, td.float64) / 2
        return (places + half) / way.scale - half

    def _weight(self, distance: td.Array) -> td.Array:
        if self.mode == "linear":
            return td.maximum(1 - distance, 0)
        a = self.cubic_coeff_a
        near, far = (
            ((a + 2) * distance - (a + 3)) * distance**2 + 1,
            a * (((distance - 5) * distance + 8) * distance - 4),
        )
        return td.where(distance <= 1, near, td.where(distance < 2, far, 0))

    def resized(self, x: td.Array, way: _Axis) -> td.Array:
        sources = self._sources(way)

        def read(places: td.Array) -> td.Array:
            return at(x, way.axis, td.clip(places.astype(td.int64), 0, way.old - 1))

        if self.mode == "nearest":
            y = read(_NEAREST[self.nearest_mode](sources))
        else:
            # Antialiasing stretches the filter over all the elements that one of the result stands for.
            shrink = min(way.scale or int(way.new) / int(way.old), 1) if self.antialias else 1
            reach = math.ceil((1 if self.mode == "linear" else 2) / shrink)
            taps = [td.floor(sources) + offset for offset in range(1 - reach, 1 + reach)]
            weights = [self._weight(abs(tap - sources) * shrink) for tap in taps]
            if self.exclude_outside:
                weights = [td.where((tap >= 0) & (tap < way.old), weight, 0) for tap, weight in zip(taps, weights)]
            total = functools.reduce(td.add, weights)
            shares = (along((weight / total).astype(x.dtype), way.axis, x.ndim) for weight in weights)
            y = functools.reduce(td.add, (read(tap) * share for tap, share in zip(taps, shares)))
        if self.coordinate_transformation_mode != "tf_crop_and_resize":
            return y
        is_outside = along((sources < 0) | (sources > way.old - 1), way.axis, x.ndim)
        return td.where(is_outside, td.full((), self.extrapolation_value, td.float64).astype(y.dtype), y)


def _scaled(size: int, scale: float) -> int:
    """`floor(size * scale)`, in integers, which a dynamic size can do."""
    numerator, denominator = scale.as_integer_ratio()
    return size * numerator // denominator


@rule("Resize", _Method)
def _resize(
    x: td.Array,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Ints = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    **options: Any,
) -> td.Array:
    method, axes = _Method(**options), [axis % x.ndim for axis in axes or range(x.ndim)]
    olds, crops = [x.shape[axis] for axis in axes], method.coordinate_transformation_mode == "tf_crop_and_resize"
    if not sizes:
        sizes = list(map(_scaled, olds, scales))
    elif keep_aspect_ratio_policy == "stretch":
        scales = [None] * len(axes)
    else:
        pick = min if keep_aspect_ratio_policy == "not_larger" else max
        scale = pick(int(new) / int(old) for new, old in zip(sizes, olds))
        sizes, scales = [int(scale * int(old) + 0.5) for old in olds], [scale] * len(axes)
    regions = list(zip(roi, roi[len(axes) :])) if crops and roi else [(0, 1)] * len(axes)
    plan = [
        way
        for way in map(_Axis, axes, olds, sizes, scales, regions)
        if way.region != (0, 1) or (way.new != way.old if way.scale is None else way.scale != 1)
    ]
    if (y := method.interpolated(x, plan)) is not None:
        return y
    if method.mode == "nearest":
        return functools.reduce(method.resized, plan, x)
    y = functools.reduce(method.resized, plan, x.astype(accumulator(x.dtype) if is_float(x.dtype) else td.float64))
    return (y if is_float(x.dtype) else td.clip(td.round(y), *bounds(x.dtype))).astype(x.dtype)
