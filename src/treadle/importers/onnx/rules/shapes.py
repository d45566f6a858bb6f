"""Shapes, views, joining and padding."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

import treadle as td
from treadle.importers.onnx.rules.axes import at, padded, positions
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Ints, Raw, as_array, is_known, known_sizes, known_tensor, slices

rules(
    {
        "Identity": lambda x: x,
        "Transpose": lambda x, *, perm=None: td.transpose(x, perm),
        "Concat": lambda *parts, axis: td.concat(parts, axis),
        "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    }
)


@rule("Shape")
def _shape(x: Raw, *, start: int = 0, end: int | None = None) -> Any:
    return known_sizes(x.shape[start:end])


@rule("Size")
def _size(x: Raw) -> Any:
    return known_sizes(x.size)


@rule("Reshape")
def _reshape(x: td.Array, shape: Ints, *, allowzero: int = 0) -> td.Array:
    copies = 0 if allowzero else x.ndim
    shape = [x.shape[axis] if axis < copies and size == 0 else size for axis, size in enumerate(shape)]
    return x.reshape(shape)


@rule("Unsqueeze")
def _unsqueeze(x: td.Array, axes: Ints) -> td.Array:
    return td.expand_dims(x, tuple(axes))


@rule("Squeeze")
def _squeeze(x: td.Array, axes: Ints = None) -> td.Array:
    return x.squeeze(axes)


@rule("Expand")
def _expand(x: td.Array, shape: Ints) -> td.Array:
    return td.broadcast_to(x, td.broadcast_shapes(x.shape, tuple(shape)))


@rule("Tile")
def _tile(x: td.Array, repeats: Ints) -> td.Array:
    return td.tile(x, tuple(repeats))


@rule("Slice")
def _slice(x: td.Array, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> td.Array:
    return x[slices(x.shape, starts, ends, axes, steps)]


def pieces(x: Any, axis: int, lengths: list[int]) -> list[Any]:
    """`x` cut along an axis. The pieces of a known tensor are known."""
    edges = [0, *itertools.accumulate(lengths)]
    if edges[-1] != x.shape[axis] or any(length < 0 for length in lengths):
        raise td.ShapeError(f"Cannot split axis {axis} of {x.shape} into the lengths {lengths}.")
    parts = [at(x, axis, slice(*pair)) for pair in itertools.pairwise(edges)]
    return list(map(known_tensor, parts)) if is_known(x) else parts


@rule("Split")
def _split(x: Raw, split: Ints = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> tuple[Any, ...]:
    if not split:
        length = (x.shape[axis] + outputs - 1) // outputs
        split = [*[length] * (outputs - 1), x.shape[axis] - length * (outputs - 1)]
    return tuple(pieces(x, axis, split))


@rule("Pad")
def _pad(
    x: td.Array,
    pads: Ints,
    value: Raw = None,
    axes: Ints = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> td.Array:
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes or range(x.ndim), pads, pads[len(pads) // 2 :]):
        widths[axis] = before, after
    if value is None or value.size == 0:
        return padded(x, widths, mode, x.dtype.type(0).item())
    return padded(x, widths, mode, value.item() if is_known(value) else as_array(value).reshape(()))


@rule("Trilu")
def _triangle(x: td.Array, k: td.Array | None = None, *, upper: int = 1) -> td.Array:
    above = positions(x.shape[-1]) - positions(x.shape[-2], 0, 2) - (0 if k is None else k.reshape(()))
    return td.where(above >= 0 if upper else above <= 0, x, td.zeros((), x.dtype))


@rule("DepthToSpace")
def _depth_to_space(x: td.Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> td.Array:
    if mode == "DCR":
        x = _channels_transposed(x, blocksize**2)
    return td.nn.pixel_shuffle(x, blocksize)


@rule("SpaceToDepth")
def _space_to_depth(x: td.Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> td.Array:
    y = td.nn.pixel_unshuffle(x, blocksize)
    return _channels_transposed(y, x.shape[1]) if mode == "DCR" else y


def _channels_transposed(x: td.Array, rows: int) -> td.Array:
    return x.reshape(x.shape[0], rows, x.shape[1] // rows, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)
