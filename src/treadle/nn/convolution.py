"""Convolutions, on `(batch, channels, *space)`. As in PyTorch, the batch axis may be left out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.array import Array, wrap
from treadle.ir.dtypes import DType, accumulator
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size
from treadle.nn.arguments import named
from treadle.ops.arguments import ArrayLike, as_int, as_ints, sizes_of
from treadle.ops.precision import factors
from treadle.primitives.convolution import Geometry, conv, conv_transposed
from treadle.primitives.elementwise import add, cast
from treadle.primitives.views import full, reshape

PerAxis = int | Sequence[int]


def per_axis(
    name: str, option: str, value: PerAxis, rank: int, least: int = 1, each: Callable[[str, Any], int] = as_int
) -> tuple[int, ...]:
    """One int for each spatial axis, given either that or a single int for all."""
    numbers = as_ints(name, value, each)
    if len(numbers) not in (1, rank) or any(number < least for number in numbers):
        raise ValueError(f"{name} needs {option} of at least {least}, once or {rank} times, but got {value}.{here()}")
    return numbers * (rank // len(numbers))


def padding_pairs(
    name: str, padding: Any, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """(before, after) for each axis, from a word, an int, or an int or a pair for each. One axis may take a pair."""
    rank = len(taps)
    if isinstance(padding, str):
        if padding != "valid" and (padding != "same" or max(strides) > 1):
            raise ValueError(f'{name} takes padding="valid", or "same" with no stride, but got {padding!r}.{here()}')
        reaches = [d * (count - 1) * (padding == "same") for d, count in zip(dilations, taps)]
        padding = [(reach // 2, reach - reach // 2) for reach in reaches]
    entries = list(padding) if isinstance(padding, tuple | list) else [padding]
    if rank == 1 and len(entries) == 2:
        entries = [entries]
    if len(entries) not in (1, rank):
        raise ValueError(f"{name} needs padding for {rank} axes, each an int or a pair, but got {padding}.{here()}")
    pairs = (per_axis(name, "padding", entry, 2, least=0) for entry in entries * (rank // len(entries)))
    return tuple((low, high) for low, high in pairs)


def _geometry(name: str, w: Node, stride: PerAxis, padding: Any, dilation: PerAxis, groups: int) -> Geometry:
    rank = len(w.shape) - 2
    strides, dilations = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    pairs = padding_pairs(name, padding, sizes_of(w)[2:], strides, dilations)
    if as_int(name, groups) < 1:
        raise ValueError(f"{name} needs at least one group, but got {groups}.{here()}")
    return Geometry(strides, pairs, dilations, as_int(name, groups))


class _Operands:
    def __init__(self, name: str, rank: int, x: ArrayLike, w: ArrayLike, bias: ArrayLike) -> None:
        nodes = factors(name, (x, w) if bias is None else (x, w, bias))
        self.name, self.rank = name, rank
        self.dtype: DType = nodes[0].dtype
        images, self.w, *self.bias = (cast.to(node, accumulator(self.dtype)) for node in nodes)
        if len(self.w.shape) != rank + 2 or len(images.shape) not in (rank + 1, rank + 2) or 0 in self.w.shape[2:]:
            raise ShapeError(
                f"{name} needs an input and filters of {rank + 2} axes, with the channels second, "
                f"but got {images.shape} and {self.w.shape}.{here()}"
            )
        self.is_batched = len(images.shape) == rank + 2
        self.x = images if self.is_batched else reshape(images, (1, *images.shape))

    def require_channels(self, count: Size) -> None:
        shape = self.x.shape if self.is_batched else self.x.shape[1:]
        if self.x.shape[1] != count:
            advice = "Make in_channels match the input."
            if shape[-1] == count:
                advice = f"If the channels are last, pass td.moveaxis(x, -1, {-1 - self.rank})."
            elif count == 1 and not self.is_batched:
                advice = "If this is a batch with no axis of channels, pass x[:, None]."
            raise ShapeError(
                f"{self.name} needs {count} input channels on axis {int(self.is_batched)} for the filters "
                f"{self.w.shape}, but got the shape {shape}. {advice}{here()}"
            )

    def finish(self, y: Node) -> Array:
        for bias in self.bias:
            if bias.shape != y.shape[1:2]:
                raise ShapeError(f"{self.name} needs a bias of shape {y.shape[1:2]}, but got {bias.shape}.{here()}")
            y = add(y, reshape(bias, bias.shape + (1,) * self.rank))
        return wrap(cast.to(y if self.is_batched else reshape(y, y.shape[1:]), self.dtype))


def _forward(rank: int) -> Callable[..., Array]:
    name = f"conv{rank}d"

    def function(
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike = None,
        stride: PerAxis = 1,
        padding: Any = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Array:
        """Slide the filters `(outputs, inputs / groups, *taps)` over `x`, without flipping them.

        `padding` is "valid", "same", an int, or for each axis an int or `(before, after)`.
        """
        given = _Operands(name, rank, x, w, bias)
        geometry = _geometry(name, given.w, stride, padding, dilation, groups)
        given.require_channels(given.w.shape[1] * geometry.groups)
        return given.finish(conv(given.x, given.w, geometry))

    return named(function, name)


def _transposed(rank: int) -> Callable[..., Array]:
    name = f"conv_transpose{rank}d"

    def function(
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike = None,
        stride: PerAxis = 1,
        padding: Any = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Array:
        """The transpose of a convolution with these options, by the filters `(inputs, outputs / groups, *taps)`.

        A stride takes several sizes to the same one. `output_padding` is added to the least of them.
        """
        given = _Operands(name, rank, x, w, bias)
        geometry = _geometry(name, given.w, stride, padding, dilation, groups)
        (images, channels, *sizes), (inputs, outputs, *taps) = sizes_of(given.x), sizes_of(given.w)
        if channels != inputs or inputs % groups:
            raise ShapeError(
                f"{name} needs filters of shape (inputs, outputs / groups, ...), with the inputs a multiple of the "
                f"groups, but got {given.w.shape} for {channels} input channels and groups={groups}.{here()}"
            )
        axes = zip(sizes, taps, per_axis(name, "output_padding", output_padding, rank, least=0), *geometry[:3])
        space = tuple([(n - 1) * s + d * (k - 1) + 1 + extra - sum(widths) for n, k, extra, s, widths, d in axes])
        if any(size < 1 for size in (*sizes, *space)):
            raise ShapeError(f"{name} of {given.x.shape} by {given.w.shape} would have the size {space}.{here()}")
        if 0 in (images, inputs, outputs):
            return given.finish(full((images, outputs * groups, *space), 0, given.x.dtype))
        return given.finish(conv_transposed(given.x, given.w, space, geometry))

    return named(function, name)


conv1d, conv2d, conv3d = map(_forward, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
