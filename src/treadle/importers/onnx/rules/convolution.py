"""Convolutions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import treadle as td
from treadle.importers.onnx.rules.axes import along, padded, positions
from treadle.importers.onnx.rules.registry import limit, rule
from treadle.importers.onnx.rules.windows import Window, too_many_axes
from treadle.importers.onnx.values import Ints
from treadle.ir.dtypes import accumulator


@rule("Conv", Window)
def conv(x: td.Array, w: td.Array, bias: td.Array | None = None, *, group: int = 1, **options: Any) -> td.Array:
    window = Window.of(w.shape[2:], options)
    return window.function("conv")(x, w, bias, window.strides, window.padding(x.shape[2:]), window.dilations, group)


@rule("ConvTranspose", Window)
def _conv_transpose(
    x: td.Array,
    w: td.Array,
    bias: td.Array | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **options: Any,
) -> td.Array:
    window = Window.of(w.shape[2:], options)
    strides, pads, extras = window.strides, window.pads, tuple(output_padding or [0] * window.rank)
    if output_shape or window.is_same:
        wanted = output_shape[-window.rank :] or [size * stride for size, stride in zip(x.shape[2:], strides)]
        axes = zip(x.shape[2:], strides, window.spans, extras, wanted)
        pads = [window.halves(int((size - 1) * step + span + extra - end)) for size, step, span, extra, end in axes]
    function = window.function("conv_transpose")
    if all(before == after >= 0 and extra < step for (before, after), extra, step in zip(pads, extras, strides)):
        return function(x, w, bias, strides, [before for before, _ in pads], extras, group, window.dilations)
    whole = function(x, w, None, strides, 0, 0, group, window.dilations)
    y = padded(whole, [(-before, extra - after) for (before, after), extra in zip(pads, extras)])
    return y if bias is None else y + along(bias, 1, y.ndim)


limit("Conv ConvTranspose", too_many_axes)


def _taps(window: Window, sizes: Sequence[int]) -> list[td.Array]:
    """For each axis, the coordinate that each tap reads in each window. They broadcast to `(*kernel, *windows)`."""
    rank, found = window.rank, []
    for axis, (size, (before, after)) in enumerate(zip(sizes, window.padding(sizes))):
        count = (size + before + after - window.spans[axis]) // window.strides[axis] + 1
        starts = positions(count, rank + axis, 2 * rank) * window.strides[axis] - before
        found.append(starts + positions(window.kernel[axis], axis, 2 * rank) * window.dilations[axis])
    return list(td.broadcast_arrays(*found))


@rule("Col2Im", Window)
def _col2im(x: td.Array, image_shape: Ints, block_shape: Ints, **options: Any) -> td.Array:
    window = Window.of(block_shape, options)
    index = [tap + before for tap, (before, _) in zip(_taps(window, image_shape), window.pads)]
    leading = x.shape[0], x.shape[1] // math.prod(block_shape)
    image = td.zeros((*leading, *(size + sum(pair) for size, pair in zip(image_shape, window.pads))), x.dtype)
    image = image.at[(..., *index)].add(x.reshape(*leading, *index[0].shape))
    return padded(image, [(-before, -after) for before, after in window.pads])


def _interpolated(x: td.Array, places: list[td.Array]) -> td.Array:
    """Linear interpolation, with zeros outside. The coordinates, `(batch, ...)` for each axis, count elements."""
    pixels, images, terms = td.moveaxis(x, 1, -1), positions(x.shape[0], 0, places[0].ndim), []
    for corner in itertools.product((0, 1), repeat=len(places)):
        index, weight = [images], td.ones((), places[0].dtype)
        for place, is_high, size in zip(places, corner, x.shape[2:]):
            near, share = td.floor(place).astype(td.int64) + is_high, place - td.floor(place)
            weight = weight * td.where((near >= 0) & (near < size), share if is_high else 1 - share, 0)
            index.append(td.clip(near, 0, size - 1))
        terms.append(pixels[tuple(index)] * weight[..., None])
    return td.moveaxis(functools.reduce(td.add, terms), -1, 1).astype(x.dtype)


@rule("DeformConv", Window)
def _deformable_conv(
    x: td.Array,
    w: td.Array,
    offsets: td.Array,
    bias: td.Array | None = None,
    mask: td.Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **options: Any,
) -> td.Array:
    """Each tap is sampled at its moved place, and the samples are multiplied by the filters."""
    window, sizes, outer = Window.of(w.shape[2:], options), x.shape[2:], offsets.shape[2:]
    batch, taps, count = x.shape[0], math.prod(window.kernel), math.prod(outer)
    moves = offsets.reshape(batch * offset_group, taps, window.rank, count).astype(accumulator(x.dtype))
    places = [tap.reshape(taps, count) + moves[:, :, axis] for axis, tap in enumerate(_taps(window, sizes))]
    samples = _interpolated(x.reshape(batch * offset_group, -1, *sizes), places)
    if mask is not None:
        samples = samples * mask.reshape(batch * offset_group, 1, taps, count)
    y = w.reshape(group, w.shape[0] // group, -1) @ samples.reshape(batch, group, -1, count)
    y = y.reshape(batch, w.shape[0], *outer)
    return y if bias is None else y + along(bias, 1, y.ndim)
