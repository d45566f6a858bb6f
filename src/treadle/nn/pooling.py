"""Pooling over the last axes of `(batch, channels, ...)`. The batch axis may be left out.

A box is pooled one axis at a time, which reads fewer elements than going through it whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from treadle.core.array import Array, wrap
from treadle.ir import dtypes
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import at_most
from treadle.nn.arguments import along, as_channels, as_real, named
from treadle.nn.convolution import per_axis
from treadle.nn.module import Module
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, ShapeLike, as_size, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.indexing import take
from treadle.ops.reductions import widened
from treadle.ops.repetition import pad
from treadle.ops.shapes import expand_dims, stop_gradient
from treadle.primitives.surrogate import surrogate
from treadle.primitives.views import slice_
from treadle.primitives.windows import windows

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]

OutputSize = int | Sequence[int | None] | None


class _Windows(Protocol):
    """Where the windows lie along one axis, which is counted from the end."""

    @property
    def axis(self) -> int: ...

    def cut(self, x: Array, fill: float) -> Array:
        """`x` with the axis replaced by two: the window and the place in it. Empty places hold `fill`."""

    def lengths(self, with_padding: bool) -> Array | int:
        """How many elements each window has."""


class _Sliding(NamedTuple):
    axis: int
    extent: int
    number: int
    size: int
    stride: int
    padding: int
    dilation: int

    def cut(self, x: Array, fill: float) -> Array:
        reach = (self.number - 1) * self.stride + (self.size - 1) * self.dilation + 1
        # Only with ceil_mode does a window reach past the padding, and then by less than a stride.
        fits = at_most(reach, self.extent + 2 * self.padding)
        after, position = self.padding + (0 if fits else self.stride - 1), x.ndim + self.axis
        if self.padding or after:
            widths = [(self.padding, after) if axis == position else (0, 0) for axis in range(x.ndim)]
            x = pad(x, widths, constant_values=fill)
        return wrap(
            slice_.along(windows(x._node, position, self.size, self.stride, self.dilation), position, 0, self.number)
        )

    def lengths(self, with_padding: bool) -> Array | int:
        margin = self.padding if with_padding else 0
        low, high = self.padding - margin, self.padding + self.extent + margin
        if low == 0 and at_most((self.number - 1) * self.stride + self.size, high):
            return self.size
        starts = arange(self.number, dtype=dtypes.int64) * self.stride
        return ops.minimum(starts + self.size, high) - ops.maximum(starts, low)


class _Adaptive(NamedTuple):
    """Adaptive pooling: window `i` is the least that covers the `i`th of `number` equal parts."""

    axis: int
    extent: int
    number: int

    def _bounds(self) -> tuple[Array, Array]:
        edges = arange(self.number + 1, dtype=dtypes.int64) * self.extent
        return edges[:-1] // self.number, (edges[1:] + self.number - 1) // self.number

    def cut(self, x: Array, fill: float) -> Array:
        position, size = x.ndim + self.axis, self.extent // self.number
        if self.extent % self.number == 0:
            return x.reshape(*x.shape[:position], self.number, size, *x.shape[position + 1 :])
        starts, ends = self._bounds()
        places = starts[:, None] + arange(size + 2, dtype=dtypes.int64)
        elements = take(x, ops.minimum(places, self.extent - 1), position)
        return ops.where(along(places < ends[:, None], self.axis), elements, asarray(fill, x.dtype))

    def lengths(self, with_padding: bool) -> Array | int:
        starts, ends = self._bounds()
        return ends - starts if self.extent % self.number else self.extent // self.number


def _sliding(
    name: str, x: Array, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[_Windows]:
    options = zip(
        per_axis(name, "kernel_size", size, rank),
        per_axis(name, "stride", size if stride is None else stride, rank),
        per_axis(name, "padding", padding, rank, least=0),
        per_axis(name, "dilation", dilation, rank),
    )
    plan: list[_Windows] = []
    for axis, (size, stride, padding, dilation) in enumerate(options, -rank):
        if 2 * padding > size:
            raise ValueError(f"{name} needs padding of at most half the kernel, but got {padding} for {size}.{here()}")
        extent, span = sizes_of(x)[axis], (size - 1) * dilation + 1
        # Windows start below `extent + margin` in the padded axis. With ceil_mode, none starts beyond the input.
        margin = min(2 * padding - span + stride, padding) if ceil_mode else 2 * padding - span + 1
        number = (extent + margin + stride - 1) // stride
        if number < 1:
            raise ShapeError(f"{name} cannot fit a window of {span} on axis {x.ndim + axis} of {x.shape}.{here()}")
        plan.append(_Sliding(axis, extent, number, size, stride, padding, dilation))
    return plan


def _adaptive(name: str, x: Array, rank: int, output_size: OutputSize) -> list[_Windows]:
    sizes: Any = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(sizes) == rank:
        sizes = [extent if size is None else size for size, extent in zip(sizes, sizes_of(x)[-rank:])]
    numbers = per_axis(name, "output_size", sizes, rank, each=as_size)
    return [_Adaptive(axis, sizes_of(x)[axis], number) for axis, number in enumerate(numbers, -rank)]


def _average(name: str, x: Array, plan: list[_Windows], with_padding: bool = True, divisor: Any = None) -> Array:
    if divisor == 0:
        raise ValueError(f"{name} cannot have a divisor_override of 0.{here()}")
    x, dtype = widened(name, x)
    count: Any = 1
    for way in plan:
        x, lengths = way.cut(x, 0).sum(way.axis), way.lengths(with_padding)
        count = count * (along(lengths, way.axis) if isinstance(lengths, Array) else lengths)
    return (x / (count if divisor is None else divisor)).astype(dtype)


def _largest(name: str, x: Array, plan: list[_Windows], return_indices: bool) -> Any:
    """Max pooling. The first of tied elements is picked by position, since `max` would share the derivative."""
    picked, box = as_real(name, x), sizes_of(x)[-len(plan) :]
    peaks, nowhere, lowest = stop_gradient(x), math.prod(box), dtypes.bounds(x.dtype)[0]
    places = arange(nowhere, dtype=dtypes.int32 if nowhere < 2**31 else dtypes.int64).reshape(box)
    for way in plan:
        values, places = way.cut(peaks, lowest), way.cut(places, nowhere)
        peaks = values.max(way.axis)
        is_peak = (values == expand_dims(peaks, way.axis)) | ops.isnan(values)
        first = ops.where(is_peak, places, nowhere).min(way.axis, keepdims=True)
        picked = ops.where(places == first, way.cut(picked, 0), 0).sum(way.axis)
        places = first.squeeze(way.axis)
    x = wrap(surrogate(peaks._node, picked.astype(x.dtype)._node))
    return (x, places.astype(dtypes.int64)) if return_indices else x


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def function(
        x: ArrayLike,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        dilation: ShapeLike = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The largest element of each window, or NaN if it has one. The first of several gets the derivative.

        `stride` is `kernel_size` by default. `ceil_mode` keeps a last window that is partly outside. With
        `return_indices`, also gives the position of each result in its flattened channel.
        """
        x = as_channels(name, x, rank)
        plan = _sliding(name, x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _largest(name, x, plan, return_indices)

    return named(function, name)


def _avg_pool(rank: int) -> Callable[..., Array]:
    name = f"avg_pool{rank}d"

    def function(
        x: ArrayLike,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Array:
        """The mean of each window, in which padding counts as zeros unless `count_include_pad` is False.

        `stride` is `kernel_size` by default. `ceil_mode` keeps a last window that is partly outside.
        """
        x = as_channels(name, x, rank)
        plan = _sliding(name, x, rank, kernel_size, stride, padding, 1, ceil_mode)
        return _average(name, x, plan, count_include_pad, divisor_override)

    return named(function, name)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    def function(x: ArrayLike, output_size: OutputSize, return_indices: bool = False) -> Any:
        """The largest element of each of this many windows along each axis. None keeps the size of an axis."""
        x = as_channels(name, x, rank)
        return _largest(name, x, _adaptive(name, x, rank, output_size), return_indices)

    return named(function, name)


def _adaptive_avg_pool(rank: int) -> Callable[..., Array]:
    name = f"adaptive_avg_pool{rank}d"

    def function(x: ArrayLike, output_size: OutputSize) -> Array:
        """The mean of each of this many windows along each axis. None keeps the size of an axis."""
        x = as_channels(name, x, rank)
        return _average(name, x, _adaptive(name, x, rank, output_size))

    return named(function, name)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


class _Pool(Module):
    _function: ClassVar[Callable[..., Any]]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        dilation: ShapeLike = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode

    def forward(self, x: ArrayLike) -> Any:
        options = (self.dilation, self.ceil_mode, self.return_indices)
        return type(self)._function(x, self.kernel_size, self.stride, self.padding, *options)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, x: ArrayLike) -> Array:
        options = (self.ceil_mode, self.count_include_pad, self.divisor_override)
        return type(self)._function(x, self.kernel_size, self.stride, self.padding, *options)


class _AdaptiveMaxPool(_Pool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, x: ArrayLike) -> Any:
        return type(self)._function(x, self.output_size, self.return_indices)


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: ArrayLike) -> Array:
        return type(self)._function(x, self.output_size)


class MaxPool1d(_MaxPool):
    """`max_pool1d`."""

    _function = max_pool1d


class MaxPool2d(_MaxPool):
    """`max_pool2d`."""

    _function = max_pool2d


class MaxPool3d(_MaxPool):
    """`max_pool3d`."""

    _function = max_pool3d


class AvgPool1d(_AvgPool):
    """`avg_pool1d`."""

    _function = avg_pool1d


class AvgPool2d(_AvgPool):
    """`avg_pool2d`."""

    _function = avg_pool2d


class AvgPool3d(_AvgPool):
    """`avg_pool3d`."""

    _function = avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`adaptive_max_pool1d`."""

    _function = adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`adaptive_max_pool2d`."""

    _function = adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`adaptive_max_pool3d`."""

    _function = adaptive_max_pool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d`."""

    _function = adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d`."""

    _function = adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`adaptive_avg_pool3d`."""

    _function = adaptive_avg_pool3d
