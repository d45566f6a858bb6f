"""Convolutions as layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

from treadle.core.array import Array
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.nn import convolution
from treadle.nn.arguments import as_channels
from treadle.nn.convolution import PerAxis, padding_pairs, per_axis
from treadle.nn.layers import uniform_parameter
from treadle.nn.module import Module
from treadle.ops.arguments import ArrayLike, DTypeLike, as_choice, as_ints, sizes_of
from treadle.ops.repetition import pad

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

#: What `pad` calls each padding mode.
_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Filters(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Array]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: Any,
        dilation: PerAxis,
        groups: int,
    ) -> None:
        name, rank = type(self).__name__, self._rank
        if min(as_ints(name, (in_channels, out_channels, groups))) < 1 or in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"{name} needs positive counts of channels that the groups divide, but got {in_channels} and "
                f"{out_channels} for groups={groups}.{here()}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, rank)
        self.stride, self.dilation = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
        self.padding = padding
        pairs = self._pairs()
        if not isinstance(padding, str):
            self.padding = tuple(before if before == after else (before, after) for before, after in pairs)

    def _pairs(self) -> tuple[tuple[int, int], ...]:
        """The padding as (before, after) for each axis."""
        return padding_pairs(type(self).__name__, self.padding, self.kernel_size, self.stride, self.dilation)

    def _add_weights(self, first: int, second: int, bias: bool, dtype: DTypeLike) -> None:
        shape = (first, second // self.groups, *self.kernel_size)
        self.weight = uniform_parameter(shape, math.prod(shape[1:]), dtype)
        self.bias = uniform_parameter((self.out_channels,), math.prod(shape[1:]), dtype) if bias else None


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Any = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike = None,
    ) -> None:
        """`padding_mode` is "zeros", "reflect", "replicate" or "circular"."""
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        self.padding_mode = as_choice(type(self).__name__, "padding_mode", padding_mode, tuple(_MODES))
        self._add_weights(out_channels, in_channels, bias, dtype)

    def _extended(self, x: ArrayLike) -> Array:
        """`x` padded by `padding_mode`, for the modes other than "zeros"."""
        name, pairs = type(self).__name__, self._pairs()
        x = as_channels(name, x, self._rank)
        for size, pair in zip(sizes_of(x)[-self._rank :], pairs):
            if self.padding_mode == "reflect" and max(pair) >= size:
                raise ShapeError(f"{name} cannot reflect {max(pair)} elements of an axis of {size}.{here()}")
        return pad(x, [(0, 0)] * (x.ndim - self._rank) + list(pairs), _MODES[self.padding_mode])

    def forward(self, x: ArrayLike) -> Array:
        x, padding = (x, self.padding) if self.padding_mode == "zeros" else (self._extended(x), 0)
        return type(self)._function(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Any = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        name = type(self).__name__
        if padding_mode != "zeros":
            raise ValueError(f'{name} takes only padding_mode="zeros", but got {padding_mode!r}.{here()}')
        self.output_padding = per_axis(name, "output_padding", output_padding, self._rank, least=0)
        self._add_weights(in_channels, out_channels, bias, dtype)

    def _padding_to(self, x: ArrayLike, output_size: PerAxis) -> list[int]:
        name, rank = type(self).__name__, self._rank
        x, wanted = as_channels(name, x, rank), as_ints(name, output_size)
        axes = zip(sizes_of(x)[-rank:], self.stride, self.dilation, self.kernel_size, self._pairs())
        least = [(size - 1) * stride + gap * (taps - 1) + 1 - sum(pair) for size, stride, gap, taps, pair in axes]
        extras = [size - low for size, low in zip(wanted[-rank:], least)]
        if len(wanted) not in (rank, x.ndim) or not all(0 <= n < stride for n, stride in zip(extras, self.stride)):
            most = [low + stride - 1 for low, stride in zip(least, self.stride)]
            raise ShapeError(f"{name} needs an output_size from {least} to {most}, but got {output_size}.{here()}")
        return extras

    def forward(self, x: ArrayLike, output_size: PerAxis | None = None) -> Array:
        """`output_size` chooses the `output_padding` that gives it."""
        extras = self.output_padding if output_size is None else self._padding_to(x, output_size)
        options = (self.stride, self.padding, extras, self.groups, self.dilation)
        return type(self)._function(x, self.weight, self.bias, *options)


class Conv1d(_Conv):
    """`conv1d`."""

    _rank = 1
    _function = convolution.conv1d


class Conv2d(_Conv):
    """`conv2d`."""

    _rank = 2
    _function = convolution.conv2d


class Conv3d(_Conv):
    """`conv3d`."""

    _rank = 3
    _function = convolution.conv3d


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d`."""

    _rank = 1
    _function = convolution.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d`."""

    _rank = 2
    _function = convolution.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """`conv_transpose3d`."""

    _rank = 3
    _function = convolution.conv_transpose3d
