"""Integrals, slopes, filters and windows of sampled values."""

from __future__ import annotations

import math

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir.dtypes import float64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import larger
from treadle.ops import elementwise, shapes
from treadle.ops.arguments import (
    ArrayLike,
    Axes,
    DTypeLike,
    as_axes,
    as_axis,
    as_choice,
    as_dtype,
    as_size,
    count_of,
    require_kind,
    sizes_of,
)
from treadle.ops.creation import arange
from treadle.ops.products import matrix_product
from treadle.ops.repetition import pad
from treadle.ops.statistics import diff, losslessly
from treadle.primitives.windows import windows

__all__ = ["convolve", "correlate", "gradient", "hamming", "hanning", "trapezoid"]


def trapezoid(y: ArrayLike, /, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """The integral along an axis by the trapezoidal rule, of samples at `x`, or `dx` apart."""
    (heights, places), dtype = losslessly("trapezoid", y, dx if x is None else x)
    axis = as_axis("trapezoid", axis, heights._node) - heights.ndim
    heights = shapes.moveaxis(heights, axis, -1)
    if x is not None:
        places = shapes.moveaxis(places, axis, -1) if places.ndim > 1 else places
        _require_places("trapezoid", sizes_of(places)[-1:], heights)
        places = diff(places)
    elif places.ndim:
        raise ShapeError(f"trapezoid needs one number as dx, but got the shape {places.shape}. Pass x.{here()}")
    return ((heights[..., 1:] + heights[..., :-1]) * places / 2).sum(-1).astype(dtype)


def _require_places(name: str, shape: tuple[int, ...], samples: Array) -> None:
    if shape != sizes_of(samples)[-1:]:
        raise ShapeError(f"{name} needs a position for each of {samples.shape[-1]} samples, but got {shape}.{here()}")


def _slopes(f: ArrayLike, spacing: ArrayLike, axis: int) -> Array:
    (heights, places), dtype = losslessly("gradient", f, spacing)
    heights = shapes.moveaxis(heights, axis, -1)
    if sizes_of(heights)[-1] < 2:
        raise ShapeError(f"gradient needs at least 2 samples along axis {axis}, but got {heights.shape[-1]}.{here()}")
    if places.ndim:
        _require_places("gradient", sizes_of(places), heights)
        steps = diff(places)
        chords, before, after = diff(heights) / steps, steps[:-1], steps[1:]
        inner = (chords[..., :-1] * after + chords[..., 1:] * before) / (before + after)
    else:
        chords, inner = diff(heights) / places, (heights[..., 2:] - heights[..., :-2]) / (2 * places)
    return shapes.moveaxis(shapes.concat([chords[..., :1], inner, chords[..., -1:]], -1), -1, axis).astype(dtype)


def gradient(f: ArrayLike, /, *spacings: ArrayLike, axis: Axes = None) -> Array | tuple[Array, ...]:
    """The slopes of samples along each axis, by central differences, and one-sided ones at the ends.

    A spacing is the distance between samples or a vector of their positions. To differentiate a function, use `grad`.
    """
    axes = as_axes("gradient", axis, as_node(f))
    if len(spacings) not in (0, 1, len(axes)):
        raise TypeError(f"gradient needs a spacing for each of {len(axes)} axes, but got {len(spacings)}.{here()}")
    each = spacings if len(spacings) > 1 else (spacings or (1,)) * len(axes)
    slopes = tuple([_slopes(f, spacing, number) for spacing, number in zip(each, axes)])
    return slopes[0] if len(slopes) == 1 else slopes


def _vectors(name: str, x: ArrayLike, y: ArrayLike) -> list[Array]:
    vectors = [wrap(node) for node in promote(name, (x, y))]
    if any(vector.ndim != 1 or count_of(vector) == 0 for vector in vectors):
        raise ShapeError(f"{name} needs two vectors with elements, but got {[v.shape for v in vectors]}.{here()}")
    return vectors


def _sliding_products(name: str, signal: Array, taps: Array, mode: str) -> Array:
    reach = count_of(taps) - 1
    margins = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    padded = pad(signal, [margins[as_choice(name, "mode", mode, list(margins))]])
    return wrap(matrix_product(windows(padded._node, 0, count_of(taps), 1, 1), taps._node))


def convolve(x: ArrayLike, y: ArrayLike, /, mode: str = "full") -> Array:
    """The convolution of two vectors: "full", the "same" size as the longer, or where they overlap wholly, "valid"."""
    signal, taps = _vectors("convolve", x, y)
    if count_of(taps) > count_of(signal):
        signal, taps = taps, signal
    return _sliding_products("convolve", signal, taps[::-1], mode)


def correlate(x: ArrayLike, y: ArrayLike, /, mode: str = "valid") -> Array:
    """The products of `x` with each shift of the conjugate of `y`. The modes are those of `convolve`."""
    signal, taps = _vectors("correlate", x, y)
    if count_of(taps) > count_of(signal):
        return _sliding_products("correlate", elementwise.conj(taps), signal, mode)[::-1]
    return _sliding_products("correlate", signal, elementwise.conj(taps), mode)


def _raised_cosine(name: str, size: int, mean: float, dtype: DTypeLike) -> Array:
    size, dtype = larger(as_size(name, size), 0), as_dtype(float if dtype is None else dtype)
    require_kind(name, "fc", dtype)
    offsets = abs(2 * arange(size, dtype=float64) - (size - 1))  # from the middle, so the two sides agree exactly
    return (mean + (1 - mean) * elementwise.cos(math.pi * offsets / larger(size - 1, 1))).astype(dtype)


def hanning(size: int, /, dtype: DTypeLike = None) -> Array:
    """The symmetric Hann window. The periodic one, for spectra, is `hanning(size + 1)[:-1]`."""
    return _raised_cosine("hanning", size, 0.5, dtype)


def hamming(size: int, /, dtype: DTypeLike = None) -> Array:
    """The symmetric Hamming window. The periodic one, for spectra, is `hamming(size + 1)[:-1]`."""
    return _raised_cosine("hamming", size, 0.54, dtype)
