"""Gathers and scatters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import (
    Optional,
    Sizes,
    along,
    checked,
    converted,
    is_integral,
    is_zero,
    on_an_axis,
    pulled_back,
    scalar,
    wide,
)
from treadle.importers.torch.rules.registry import rule, rules

Indices = Sequence[Optional]


def _is_mask(index: Optional) -> bool:
    return index is not None and index.dtype in (td.bool, td.uint8)


def _index(indices: Indices) -> tuple[object, ...]:
    """A mask stands for the positions that it marks."""
    try:
        groups = [[slice(None)] if x is None else td.nonzero(x) if _is_mask(x) and x.ndim else [x] for x in indices]
    except td.TraceError:
        raise Unsupported("a boolean index in compiled code") from None
    return tuple(itertools.chain.from_iterable(groups))


def _add(x: td.Array, index: Any, values: td.Array) -> td.Array:
    return x.at[index].max(values) if x.dtype == td.bool else x.at[index].add(values)


def _spread(mask: td.Array, values: td.Array, axis: int) -> td.Array:
    """Successive slices of `values` at the places that a mask marks, and any slice at the others."""
    if is_zero(values.shape[axis]):
        return td.zeros((), values.dtype)
    ranks = mask.ravel().astype(td.int64).cumsum(0).reshape(mask.shape) - 1
    return values[along(values, axis, td.clip(ranks, 0, values.shape[axis] - 1))]


@rule("index_put _unsafe_index_put")
def _index_put(x: td.Array, indices: Indices, values: td.Array, accumulate: bool = False) -> td.Array:
    values, given = converted(values, x.dtype), [(axis, y) for axis, y in enumerate(indices) if y is not None]
    if len(given) != 1 or not _is_mask(given[0][1]):
        return _add(x, _index(indices), values) if accumulate else x.at[_index(indices)].set(values)
    # A lone mask needs no size that depends on values.
    axis, mask = given[0][0], given[0][1].astype(td.bool)
    trailing = x.ndim - axis - mask.ndim
    shape = ((1,) * (axis + 1 + trailing) + values.shape)[-(axis + 1 + trailing) :]
    if shape[axis] == 1:
        values = values.reshape(*shape[:axis], *[1] * mask.ndim, *shape[axis + 1 :])
    else:
        td.check(mask.sum() == shape[axis], "A mask must mark as many places as there are values for it.")
        values = _spread(mask, values.reshape(shape), axis)
    total = values if not accumulate else x | values if x.dtype == td.bool else x + values
    return td.where(mask.reshape(*mask.shape, *[1] * trailing), total, x)


@rule("masked_scatter")
def _masked_scatter(x: td.Array, mask: td.Array, source: td.Array) -> td.Array:
    x, mask = td.broadcast_arrays(x, mask)
    td.check(mask.sum() <= source.size, "masked_scatter has fewer values than its mask marks.")
    return td.where(mask, _spread(mask, source.ravel(), 0), x)


@rule("masked_scatter_backward")
def _masked_scatter_backward(grad: td.Array, mask: td.Array, sizes: Sizes) -> td.Array:
    source = td.zeros(sizes, grad.dtype)
    return pulled_back(lambda source: _masked_scatter(td.zeros_like(grad), mask, source), grad, [source])[0]


@rule("gather")
def _gather(x: td.Array, dim: int, index: td.Array, sparse_grad: bool = False) -> td.Array:
    if is_zero(index.size):
        return td.zeros(index.shape, x.dtype)
    x, positions = td.atleast_1d(x), td.atleast_1d(index)
    within = tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(positions.shape))
    return td.take_along_axis(x[within], checked(positions, x.shape[dim]), dim).reshape(index.shape)


def _reduced_at(x: td.Array, places: Any, values: td.Array, reduce: str | None, include_self: bool) -> td.Array:
    if reduce is None:
        return x.at[places].set(values)
    if x.dtype == td.bool:
        return _reduced_at(x.astype(td.int64), places, values.astype(td.int64), reduce, include_self) != 0
    x, values = wide(x), wide(values)
    if reduce in ("amax", "amin"):
        limits = td.iinfo(x.dtype) if is_integral(x.dtype) else None
        least, most = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        place = (x if include_self else x.at[places].set(least if reduce == "amax" else most)).at[places]
        return place.max(values) if reduce == "amax" else place.min(values)
    if reduce in ("prod", "multiply"):
        return (x if include_self else x.at[places].set(1)).at[places].multiply(values)
    total = (x if include_self else x.at[places].set(0)).at[places].add(values)
    if reduce != "mean":
        return total
    counts = td.maximum(td.full(x.shape, int(include_self), td.int64).at[places].add(1), 1).astype(x.dtype)
    return total // counts if is_integral(x.dtype) else total / counts


def _scatter(
    x: td.Array, dim: int, index: td.Array, source: Any, reduce: str | None = None, *, include_self: bool = True
) -> td.Array:
    if is_zero(index.size):
        return x
    index, values = td.atleast_1d(index), scalar(source, x.dtype)
    places = list(td.ix_(*(td.arange(size, dtype=td.int64) for size in index.shape)))
    places[dim] = checked(index, x.shape[dim])
    values = values[tuple(map(slice, index.shape))] if values.ndim else values
    return _reduced_at(x, tuple(places), values, reduce, include_self)


def _index_reduce(
    x: td.Array, dim: int, index: td.Array, source: td.Array, reduce: str | None = None, *, include_self: bool = True
) -> td.Array:
    places = along(x, dim, checked(index.ravel(), x.shape[dim]))
    return _reduced_at(x, places, source.astype(x.dtype), reduce, include_self)


def _index_add(x: td.Array, dim: int, index: td.Array, source: td.Array, *, alpha: Any = 1) -> td.Array:
    if alpha != 1:
        source = source & bool(alpha) if x.dtype == td.bool else source * scalar(alpha, x.dtype)
    return _index_reduce(x, dim, index, source, "sum")


rules(
    {
        "index.Tensor _unsafe_index": lambda x, indices: x[_index(indices)],
        "index_select": on_an_axis(lambda x, dim, index: x[along(x, dim, checked(index.ravel(), x.shape[dim]))]),
        "scatter scatter_reduce": on_an_axis(_scatter),
        "scatter_add": on_an_axis(lambda x, dim, index, source: _scatter(x, dim, index, source, "sum")),
        "index_copy index_reduce": on_an_axis(_index_reduce),
        "put": lambda x, index, source, accumulate=False: _index_put(
            x.ravel(), [index.ravel()], source.ravel(), accumulate
        ).reshape(x.shape),
        "index_add": on_an_axis(_index_add),
    }
)
