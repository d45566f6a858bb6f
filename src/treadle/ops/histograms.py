"""Counting values by the intervals that they fall in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, float64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, count_of, refusal, require_order
from treadle.ops.creation import arange
from treadle.ops.elementwise import isfinite, where
from treadle.ops.searching import bincount
from treadle.ops.shapes import ravel, stop_gradient
from treadle.ops.sorting import searchsorted
from treadle.primitives.sorting import sort_keys

__all__ = ["digitize", "histogram"]


def _provided(edges: Array, condition: Array, message: str) -> Array:
    """The edges, which raise `ValueError` when they are read unless the condition holds."""
    return where(refusal(~condition, message) == 0, edges, 0)


def _even_edges(values: Array, count: int, bounds: Sequence[ArrayLike] | None) -> Array:
    if count < 1:
        raise ValueError(f"histogram needs at least 1 bin, but got {count}.{here()}")
    if bounds is None:
        bounds = (values.min(), values.max()) if count_of(values) else (0, 1)
    if len(bounds) != 2:
        raise ValueError(f"histogram needs a range (low, high), but got {len(bounds)} values.{here()}")
    low, high = (wrap(as_node(bound, float64)) for bound in bounds)
    margin = (low == high).astype(float64) / 2
    low, high, steps = low - margin, high + margin, arange(count + 1, dtype=float64)
    edges = where(steps == count, high, low + steps * ((high - low) / count)).astype(values.dtype)
    edges = _provided(
        edges,
        isfinite(low) & isfinite(high) & (low < high),
        "histogram needs a finite range from low to high. If the values have NaN or infinities, pass range=.",
    )
    message = f"histogram cannot tell {count} bins apart in so narrow a range of {values.dtype}. Use fewer."
    return _provided(edges, (edges[:-1] < edges[1:]).all() | ~isfinite(high - low) | (low > high), message)


def _given_edges(values: Array, bins: ArrayLike) -> Array:
    """The user's edges as an array. A list of numbers is weak, and takes the dtype of the values."""
    edges = wrap(as_node(bins, values.dtype if isinstance(bins, list | tuple | range) else None))
    if edges.ndim != 1 or count_of(edges) < 2:
        raise ShapeError(f"histogram needs a number of bins or at least 2 edges, but got {edges.shape}.{here()}")
    return _provided(edges, (edges[:-1] <= edges[1:]).all(), "histogram needs edges that increase.")


def _exact_dtype(dtype: DType) -> DType:
    """A float that keeps values of this dtype apart. In float32, neighbouring timestamps would be equal."""
    require_order("histogram", dtype)
    return dtypes.accumulator(dtype) if dtypes.is_float(dtype) else float64


def histogram(
    x: ArrayLike,
    /,
    bins: ArrayLike = 10,
    range: Sequence[ArrayLike] | None = None,
    density: bool = False,
    weights: ArrayLike = None,
) -> tuple[Array, Array]:
    """How many elements each bin has, or the sum of their weights, and the edges of the bins.

    `bins` is the edges, or a number of equal bins across `range`, by default from the least element to the
    greatest. A bin includes its left edge, and the last also its right. With `density`, the integral is 1.
    """
    node = as_node(x)
    if isinstance(bins, str):
        raise TypeError(f"histogram needs a number of bins or their edges, but got {bins!r}.{here()}")
    if weights is not None and (shape := as_node(weights).shape) != node.shape:
        raise ShapeError(f"histogram needs weights of the shape {node.shape}, but got {shape}.{here()}")
    values = stop_gradient(ravel(wrap(node))).astype(_exact_dtype(node.dtype))
    edges = _even_edges(values, int(bins), range) if isinstance(bins, int | np.integer) else _given_edges(values, bins)
    count = count_of(edges) - 1
    places = where(values == edges[-1], count, searchsorted(edges, values, side="right")) - 1
    totals = bincount(where(places < 0, count, places), None if weights is None else ravel(weights), size=count)
    if density:
        ends = edges.astype(_exact_dtype(edges.dtype))
        totals = totals / (ends[1:] - ends[:-1]) / totals.sum()
    return totals, edges


def digitize(x: ArrayLike, /, bins: ArrayLike, right: bool = False) -> Array:
    """The number of each element's bin, where 0 is before the first edge. The edges may rise or fall.

    A bin includes its lower edge, or with `right` its upper one.
    """
    nodes = promote("digitize", (x, bins), compares=True)
    require_order("digitize", nodes[0].dtype)
    values, edges = (wrap(sort_keys(node)) for node in nodes)
    if edges.ndim != 1:
        raise ShapeError(f"digitize needs a vector of edges, but got the shape {edges.shape}.{here()}")
    rises, falls = (edges[:-1] <= edges[1:]).all(), (edges[:-1] >= edges[1:]).all()
    edges = _provided(where(rises, edges, edges[::-1]), rises | falls, "digitize needs edges that only rise or fall.")
    places = searchsorted(edges, values, side="left" if right else "right")
    return where(rises, places, edges.size - places)
