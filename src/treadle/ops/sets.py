"""The distinct elements of an array, in ascending order.

`size` is as in `nonzero`: it keeps the smallest elements, or fills out with `fill_value`, by default the
smallest. A place that is filled out has the count 0 and the index 0. The derivative of a value goes to its
first occurrence.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir import dtypes
from treadle.ir.dtypes import bool_, int64
from treadle.ir.graph.node import Node
from treadle.ir.memo import cached_property
from treadle.ir.shapes.sizes import smaller
from treadle.ops.arguments import ArrayLike, as_axis, count_of, sizes_of
from treadle.ops.cumulative import cumsum
from treadle.ops.elementwise import imag, isnan, real, where
from treadle.ops.searching import count_nonzero, filled, result_size, rows_at, true_positions
from treadle.ops.shapes import concat, ravel
from treadle.ops.sorting import argsort, searchsorted, sort
from treadle.primitives.indexing import scatter
from treadle.primitives.views import full, iota, move_axis, reshape, stop_gradient

__all__ = ["isin", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"]

#: Up to this many candidates, comparing with each is quicker than sorting them.
_FEW = 64


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _row_order(rows: Array) -> Node:
    """The stable lexicographic order of the rows of a matrix."""
    order = iota(sizes_of(rows)[0])
    for column in list(rows.T)[::-1]:
        for key in (imag(column), real(column)) if dtypes.is_complex(rows.dtype) else (column,):
            order = rows_at(order, argsort(wrap(rows_at(key._node, order)), stable=True)._node)
    return order


class _Runs:
    """The runs of equal slices along the first axis, once that is sorted."""

    def __init__(self, name: str, x: Node, size: int | None, fill_value: ArrayLike, equal_nan: bool = False) -> None:
        self._x, self._fill_value = x, fill_value
        length, *others = sizes_of(x)
        rows = wrap(reshape(stop_gradient(x), (length, math.prod(others))))
        if equal_nan and dtypes.is_complex(x.dtype):
            rows = where(isnan(rows), math.nan, rows)
        self._order = _row_order(rows)
        rows = wrap(rows_at(rows._node, self._order))
        differs = rows[1:] != rows[:-1]
        if equal_nan:
            differs &= ~(isnan(rows[1:]) & isnan(rows[:-1]))
        self._is_start = concat([wrap(full((smaller(length, 1),), True, bool_)), differs.any(1)])
        self._count = count_nonzero(self._is_start)
        self._bounds = wrap(true_positions(self._is_start, result_size(name, size, self._count) + 1, length))

    @cached_property
    def indices(self) -> Array:
        return wrap(filled(rows_at(self._order, self._bounds[:-1]._node), self._count, 0))

    @property
    def values(self) -> Array:
        smallest = wrap(rows_at(self._x, rows_at(self._order, full((), 0, int64))))
        fill = smallest if self._fill_value is None else self._fill_value
        return wrap(filled(rows_at(self._x, self.indices._node), self._count, fill))

    @property
    def counts(self) -> Array:
        return self._bounds[1:] - self._bounds[:-1]

    def inverse(self, shape: Any) -> Array:
        numbers = (cumsum(self._is_start, dtype=int64) - 1)._node
        return wrap(reshape(scatter(full(numbers.shape, 0, int64), numbers, [self._order], unique=True), shape))


def unique_values(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None) -> Array:
    """The distinct elements. Every NaN is distinct."""
    return _Runs("unique_values", ravel(x)._node, size, fill_value).values


def unique_counts(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    runs = _Runs("unique_counts", ravel(x)._node, size, fill_value)
    return UniqueCountsResult(runs.values, runs.counts)


def unique_inverse(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None) -> UniqueInverseResult:
    """The distinct elements, and where among them each element of `x` is, which may be beyond a small `size`."""
    array = wrap(as_node(x))
    runs = _Runs("unique_inverse", ravel(array)._node, size, fill_value)
    return UniqueInverseResult(runs.values, runs.inverse(sizes_of(array)))


def unique_all(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None) -> UniqueAllResult:
    """The distinct elements, their first positions in the flattened array, the inverse and the counts."""
    array = wrap(as_node(x))
    runs = _Runs("unique_all", ravel(array)._node, size, fill_value)
    return UniqueAllResult(runs.values, runs.indices, runs.inverse(sizes_of(array)), runs.counts)


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: ArrayLike = None,
) -> Any:
    """NumPy's `unique`: the distinct elements, or slices along an axis, and then whatever else is asked for."""
    node = as_node(x)
    along = 0 if axis is None else as_axis("unique", axis, node)
    slices = ravel(wrap(node))._node if axis is None else move_axis(node, along, 0)
    runs = _Runs("unique", slices, size, fill_value, equal_nan)
    results = [wrap(move_axis(runs.values._node, 0, along))]
    if return_index:
        results.append(runs.indices)
    if return_inverse:
        results.append(runs.inverse(node.shape if axis is None else slices.shape[:1]))
    if return_counts:
        results.append(runs.counts)
    return tuple(results) if len(results) > 1 else results[0]


def isin(x: ArrayLike, candidates: ArrayLike, /, *, invert: bool = False) -> Array:
    """Whether each element of `x` equals any of the candidates."""
    elements, others = map(wrap, promote("isin", (x, candidates), compares=True))
    others = ravel(others)
    if count_of(others) <= _FEW or dtypes.is_complex(others.dtype):
        found = (elements[..., None] == others).any(-1)
    else:
        others = sort(others)
        found = wrap(rows_at(others._node, searchsorted(others, elements)._node)) == elements
    return ~found if invert else found
