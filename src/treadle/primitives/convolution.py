"""Convolution, as networks mean it: the filter is not flipped. `compiler/passes/conv_lowering.py` says how it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from treadle.ir.dtypes import DType, is_narrow, widest
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.shapes.sizes import Shape, Size, hint, product, require
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import concatenate
from treadle.primitives.views import (
    flipped,
    full,
    move_axis,
    pad,
    replaced,
    reshape,
    slice_,
    spread,
    transpose,
    with_batch,
)
from treadle.primitives.windows import overlap_add, window_count

Padding = tuple[tuple[Size, Size], ...]
#: With fewer channels than this, a vector of them is mostly empty.
_MANY_CHANNELS = 8


class Geometry(NamedTuple):
    """A convolution's attributes. The first three have an entry for each spatial axis."""

    strides: tuple[int, ...]
    padding: Padding
    dilations: tuple[int, ...]
    groups: Size
    #: Whether it may be computed by an identity that rounds differently, as `opt_level=1` allows.
    is_relaxed: bool = False

    def plain(self, dilations: tuple[int, ...], padding: Padding | None = None) -> Geometry:
        """Another convolution of as many groups, with no stride."""
        return self._replace(
            strides=(1,) * len(dilations), padding=padding or ((0, 0),) * len(dilations), dilations=dilations
        )


class Bilinear(Primitive):
    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        (x, y), (dx, dy) = inputs, tangents
        return reduce(add, filter(None, [dx and self.bind((dx, y), *out.attrs), dy and self.bind((x, dy), *out.attrs)]))


class Conv(Bilinear):
    """Convolves images `(batch, groups * inputs, *space)` with filters `(groups * outputs, inputs, *taps)`."""

    name = "conv"
    attr_names = Geometry._fields
    attr_defaults = Geometry._field_defaults

    def __call__(self, x: Node, w: Node, geometry: Geometry) -> Node:
        return self.bind((x, w), *geometry)

    def infer(
        self,
        inputs: Sequence[Node],
        strides: tuple[int, ...],
        padding: Padding,
        dilations: tuple[int, ...],
        groups: Size,
        is_relaxed: bool,
    ) -> tuple[Shape, DType]:
        x, w = inputs
        if x.dtype is not w.dtype or is_narrow(x.dtype):
            raise DTypeError(f"conv cannot accumulate {x.dtype} and {w.dtype}.")
        if len(x.shape) < 3 or len(w.shape) != len(x.shape) or not require(1, groups):
            raise ShapeError(f"conv cannot apply filters of {w.shape} to {x.shape} with groups={groups}.")
        if x.shape[1] != w.shape[1] * groups or w.shape[0] // groups * groups != w.shape[0]:
            raise ShapeError(
                f"conv needs filters of shape (outputs, inputs / groups, ...), with the outputs a multiple of the "
                f"groups, but got {w.shape} for {x.shape[1]} input channels and groups={groups}."
            )
        if not all(require(0, width) for pair in padding for width in pair):
            raise ShapeError(f"conv needs padding that is not negative, but got {padding}.")
        axes = zip(x.shape[2:], padding, w.shape[2:], strides, dilations, strict=True)
        space = [window_count(n + low + high, taps, s, d) for n, (low, high), taps, s, d in axes]
        return (x.shape[0], w.shape[0], *space), x.dtype

    def reference(self, node: Node, x: NDArray, w: NDArray) -> Any:
        geometry = Geometry(*node.attrs)
        w = w.reshape(geometry.groups, len(w) // geometry.groups, *w.shape[1:])
        by_tap = np.moveaxis(w, (0, 1, 2), (-3, -2, -1))
        terms = (
            np.einsum("ngc...,goc->ngo...", seen, by_tap[tap])
            for tap, seen in _by_tap(x, w.shape[3:], node.shape[2:], geometry)
        )
        return np.reshape(sum(terms), node.shape).astype(node.dtype)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        (x, w), geometry = inputs, Geometry(*out.attrs)
        if 0 in out.shape or 0 in x.shape:
            return None
        if position == 0:
            return _by_phases(cotangent, w, x.shape[2:], geometry)
        return filter_gradient.bind((x, cotangent), *geometry, w.shape[2:])

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        (x, w), geometry = inputs, Geometry(*node.attrs)
        shape, groups = (size, *node.shape), geometry.groups
        if 0 in shape:
            return full(shape, 0, node.dtype)
        if not mapped[1]:  # the lanes are more images
            return reshape(self(_merged(x, 0), w, geometry), shape)
        if mapped[0]:  # more groups
            y = self(_merged(_swapped(x, 0, 1), 1), _merged(w, 0), geometry._replace(groups=size * groups))
            return _swapped(_split(y, 1, size), 0, 1)
        y = self(
            x, _merged(_merged(_swapped(_split(w, 1, groups), 0, 1), 0), 0), geometry
        )  # more outputs in each group
        return reshape(move_axis(_split(_split(y, 1, groups), 2, size), 2, 0), shape)


class FilterGradient(Bilinear):
    """The cotangent of a convolution's filters, from its images and the cotangent of its result."""

    name = "conv_filter_gradient"
    attr_names = (*Geometry._fields, "taps")

    def infer(
        self,
        inputs: Sequence[Node],
        strides: tuple[int, ...],
        padding: Padding,
        dilations: tuple[int, ...],
        groups: Size,
        is_relaxed: bool,
        taps: Shape,
    ) -> tuple[Shape, DType]:
        x, y = inputs
        if min(len(x.shape), len(y.shape)) < 3 or not require(1, groups):
            raise ShapeError(f"{self.name} cannot combine {x.shape} and {y.shape} with groups={groups}.")
        w = placeholder((y.shape[1], x.shape[1] // groups, *taps), y.dtype)
        if conv.infer([x, w], strides, padding, dilations, groups, is_relaxed) != y.type:
            raise ShapeError(f"{y.shape} is not the shape of a convolution of {x.shape} by {w.shape}.")
        return w.type

    def reference(self, node: Node, x: NDArray, y: NDArray) -> Any:
        geometry, taps = Geometry(*node.attrs[:-1]), node.attrs[-1]
        grouped = y.reshape(len(y), geometry.groups, y.shape[1] // geometry.groups, 1, *y.shape[2:])
        summed = (0, *range(4, grouped.ndim))
        terms = [(seen[:, :, None] * grouped).sum(summed) for _, seen in _by_tap(x, taps, y.shape[2:], geometry)]
        return np.stack(terms, -1).reshape(node.shape).astype(node.dtype)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        (x, y), geometry = inputs, Geometry(*out.attrs[:-1])
        return conv(x, cotangent, geometry) if position else _by_phases(y, cotangent, x.shape[2:], geometry)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        (x, y), geometry, taps = inputs, Geometry(*node.attrs[:-1]), node.attrs[-1]
        shape, groups = (size, *node.shape), geometry.groups
        if 0 in shape:
            return full(shape, 0, node.dtype)
        if mapped[0]:  # the lanes are more groups
            x, y = (_merged(_swapped(with_batch(z, m, size), 0, 1), 1) for z, m in zip(inputs, mapped))
            return reshape(self.bind((x, y), *geometry._replace(groups=size * groups), taps), shape)
        y = _merged(_merged(move_axis(_split(y, 2, groups), 0, 2), 1), 1)  # more outputs in each group
        return reshape(_swapped(_split(_split(self.bind((x, y), *node.attrs), 0, groups), 1, size), 0, 1), shape)


conv, filter_gradient = Conv(), FilterGradient()


def _by_tap(x: NDArray, taps: Any, space: Any, geometry: Any) -> Iterator[tuple[tuple[int, ...], NDArray]]:
    """Each tap, and the elements that it meets, as `(images, groups, inputs, *space)`."""
    x = np.pad(x, ((0, 0), (0, 0), *geometry.padding)).astype(widest(x.dtype))
    x = x.reshape(len(x), geometry.groups, x.shape[1] // geometry.groups, *x.shape[2:])
    for tap in np.ndindex(taps):
        axes = zip(tap, geometry.dilations, space, geometry.strides)
        yield tap, x[:, :, :, *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, n, s in axes)]


def filter_gradient_as_conv(x: Node, y: Node, geometry: Geometry, taps: Shape) -> Node:
    """With the batch for channels, and strides and dilations exchanged, the cotangent `y` is a filter."""
    strides, padding, dilations, groups, _ = geometry
    spans = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(y.shape[2:], strides, taps, dilations)]
    seen = slice_(padded(x, padding), (0,) * len(x.shape), (1,) * len(x.shape), (*x.shape[:2], *spans))
    by_channel = _merged(_swapped(_split(seen, 1, groups), 0, 2), 1)
    exchanged = Geometry(dilations, ((0, 0),) * len(strides), strides, groups)
    return _swapped(conv(by_channel, _swapped(y, 0, 1), exchanged), 0, 1)


def padded(x: Node, padding: Padding) -> Node:
    """`x` with zeros around its last axes."""
    widths = ((0, 0),) * (len(x.shape) - len(padding)) + padding
    return pad(x, [low for low, _ in widths], tuple([n + low + high for n, (low, high) in zip(x.shape, widths)]))


def conv_transposed(y: Node, w: Node, space: Shape, geometry: Geometry) -> Node:
    """The transpose of the convolution by `w` of images of the size `space`.

    Each element of `y` is multiplied by every tap, and the products are added up where they land. So no
    weight meets a zero that is not there, which would make a NaN of an infinite one.
    """
    groups, rank, channels = geometry.groups, len(space), w.shape[1]
    by_tap = transpose(_split(w, 0, groups), [0, *range(3, 3 + rank), 2, 1])
    filters = reshape(by_tap, (product(by_tap.shape[:-1]), by_tap.shape[-1], *[1] * rank))
    images = y
    if _adds_by_pixel(w, geometry):  # as images of one pixel, the products come with their channels last
        images = reshape(move_axis(y, 1, rank + 1), (y.shape[0] * product(y.shape[2:]), y.shape[1], *[1] * rank))
    x = move_axis(conv(images, filters, geometry.plain((1,) * rank)), 1, rank + 1)
    x = _interleaved(reshape(x, (y.shape[0], *y.shape[2:], groups, *w.shape[2:], channels)), rank)
    for axis in reversed(range(rank)):
        at, stride, dilation = 1 + 2 * axis, geometry.strides[axis], geometry.dilations[axis]
        length = (x.shape[at] - 1) * stride + (x.shape[at + 1] - 1) * dilation + 1
        x = overlap_add.bind([x], at, length, stride, dilation)
    widths = []
    for axis, (size, (low, _)) in enumerate(zip(space, geometry.padding), 1):
        x, around = _placed(x, axis, -low, size)
        widths.append(around)
    return move_axis(padded(_merged(x, rank + 1), (*widths, (0, 0))), rank + 1, 1)


def _adds_by_pixel(w: Node, geometry: Geometry) -> bool:
    """Whether a transposed convolution should add up its taps in vectors of channels, whatever its images' layout.

    Vectors along the rows need taps that the stride divides. Even then they gain only on one axis, or in groups.
    """
    is_uneven = any(hint(taps) % stride for taps, stride in zip(w.shape[2:], geometry.strides))
    is_dense = len(geometry.strides) > 1 and hint(geometry.groups) == 1
    return hint(geometry.groups * w.shape[1]) >= _MANY_CHANNELS and (is_uneven or is_dense)


def _by_phases(y: Node, w: Node, space: Shape, geometry: Geometry) -> Node:
    """As `conv_transposed`, for finite weights, with nothing stored that is larger than the result.

    With a stride, each *phase* of the result, its positions modulo the stride, meets only some of the
    taps. So the phases are the output channels of convolutions with no stride, and are then interleaved.
    """
    groups, rank, channels = geometry.groups, len(space), w.shape[1]
    w = _split(w, 0, groups)
    strides, padding, longer = list(geometry.strides), [], []
    for axis, (size, (low, _), dilation) in enumerate(zip(space, geometry.padding, geometry.dilations)):
        if dilation > 1:
            y, strides[axis] = spread(y, 2 + axis, strides[axis]), 1
        stride, at = strides[axis], 3 + 2 * axis
        taps = (w.shape[at] + stride - 1) // stride
        longer.append(w.shape[at] - (taps - 1) * stride)
        if taps != 1:
            w = pad(w, (0,) * len(w.shape), replaced(w.shape, at, taps * stride))
        w = flipped(_split(w, at, taps), at)
        reach, skipped = (taps - 1) * dilation, low // stride
        length = (low + size + stride - 1) // stride - skipped + reach
        y, widths = _placed(y, 2 + axis, reach - skipped, length)
        padding.append(widths)

    def phases(y: Node, padding: Padding, w: Node, axis: int) -> Node:
        """Along each axis, the first phases may have one more tap than the others."""
        if axis == rank:
            counts = w.shape[4::2]
            w = transpose(w, [0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)])
            w = reshape(w, (product(w.shape[: rank + 2]), *w.shape[rank + 2 :]))
            x = move_axis(conv(y, w, geometry.plain(geometry.dilations, padding)), 1, rank + 1)
            return reshape(x, (*x.shape[:-1], groups, *counts, channels))
        at, count = 3 + 2 * axis, longer[axis]
        if count == w.shape[at + 1]:
            return phases(y, padding, w, axis + 1)
        others = slice_.along(slice_.along(w, at + 1, count, w.shape[at + 1] - count), at, 1, w.shape[at] - 1)
        (low, high), size = padding[axis], y.shape[2 + axis]
        later, widths = _placed(y, 2 + axis, low - 1, low + size + high - 1)
        parts = [
            (y, padding, slice_.along(w, at + 1, 0, count)),
            (later, (*padding[:axis], widths, *padding[axis + 1 :]), others),
        ]
        return concatenate([phases(*part, axis + 1) for part in parts], rank + 2 + axis)

    x = _interleaved(phases(y, tuple(padding), w, 0), rank)
    for axis, (size, (low, _), stride) in enumerate(zip(space, geometry.padding, strides), 1):
        x = _merged(pad(x, (0,) * len(x.shape), replaced(x.shape, axis + 1, stride)), axis)
        x = slice_.along(x, axis, low - low // stride * stride, size)
    return move_axis(_merged(x, rank + 1), rank + 1, 1)


def _interleaved(x: Node, rank: int) -> Node:
    """Transpose `(images, *space, groups, *taps, channels)` so that each spatial axis is beside its taps, and the
    groups follow."""
    pairs = (a for axis in range(1, rank + 1) for a in (axis, rank + 1 + axis))
    return transpose(x, [0, *pairs, rank + 1, 2 * rank + 2])


def _placed(x: Node, axis: int, start: Size, length: Size) -> tuple[Node, tuple[Size, Size]]:
    """Crop an axis that begins at `start` to `range(length)`. Returns what is left, and the padding that fills the
    range."""
    size = x.shape[axis]
    first, low = (0, start) if start >= 0 else (-start, 0)
    kept = size - first if start + size <= length else length - low
    if kept < 1:
        return slice_.along(x, axis, 0, 0), (0, length)
    return slice_.along(x, axis, first, kept), (low, length - low - kept)


def _split(x: Node, axis: int, outer: Size) -> Node:
    return reshape(x, (*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :]))


def _merged(x: Node, axis: int) -> Node:
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _swapped(x: Node, first: int, second: int) -> Node:
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(len(x.shape))])
