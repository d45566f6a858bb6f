"""Sorting, searching, and ops whose shapes depend on values, which work only outside `jit`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import (
    Optional,
    checked,
    is_integral,
    is_zero,
    on_an_axis,
    scalar,
    wide,
    with_derivative_of,
)
from treadle.importers.torch.rules.registry import rule, rules
from treadle.ir.dtypes import DType


def _sort(x: td.Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[td.Array]:
    positions = td.argsort(x, dim, descending=descending)
    return [td.take_along_axis(x, positions, dim), positions]


def _ranked(x: td.Array, rank: td.Array, dim: int, keepdim: bool) -> list[td.Array]:
    """The elements that have this rank along a dim, and their positions."""
    ranks = td.broadcast_to(rank, [1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)])
    found = (td.take_along_axis(y, ranks, dim) for y in _sort(x, dim))
    return [y if keepdim else y.squeeze(dim) for y in found]


def _median(x: td.Array, dim: int, keepdim: bool = False) -> list[td.Array]:
    """The lower of two in the middle, or the first NaN."""
    numbers = (x == x).sum(dim, keepdims=True)
    return _ranked(x, td.where(numbers < x.shape[dim], numbers, (numbers - 1) // 2), dim, keepdim)


def _overall_median(x: td.Array) -> td.Array:
    """The elements that tie share the derivative."""
    if is_zero(x.size):
        raise Unsupported("no elements")
    middle = _median(x.ravel(), 0)[0]
    return middle if is_integral(x.dtype) else with_derivative_of(middle, x.mean(where=x == middle))


@rule("searchsorted")
def _searchsorted(
    edges: td.Array,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Optional = None,
    common: DType,
) -> td.Array:
    edges = (edges if sorter is None else td.take_along_axis(edges, checked(sorter, edges.shape[-1]))).astype(common)
    search: Callable[..., td.Array] = partial(td.searchsorted, side="right" if right or side == "right" else "left")
    for _ in edges.shape[1:]:
        search = td.vmap(search)
    return search(edges, scalar(x, common))


@rule("histc")
def _histogram(x: td.Array, bins: int = 100, min: float = 0, max: float = 0) -> td.Array:
    """Equal limits stand for the range of the elements. Those outside the limits are not counted."""
    x = td.stop_gradient(wide(x)).ravel()
    low, high = (x.min(), x.max()) if min == max and not is_zero(x.size) else (scalar(n, x.dtype) for n in (min, max))
    low, high = low - (low == high), high + (low == high)
    td.check(td.isfinite(high - low), "histc needs a finite range.")
    places = td.minimum(((x - low) * bins / (high - low)).astype(td.int64), bins - 1)
    return td.bincount(td.where((x >= low) & (x <= high), places, bins), size=bins)


@rule("_unique2")
def _unique(x: td.Array, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> list[Any]:
    values, _, inverse, counts = td.unique_all(x)
    return [values, inverse if return_inverse else td.zeros(0), counts if return_counts else td.zeros(0)]


@rule("repeat_interleave.Tensor")
def _repeated_positions(repeats: td.Array, *, output_size: int | None = None) -> td.Array:
    if output_size is not None:
        td.check(repeats.sum() == output_size, "The repeats do not add up to output_size.")
    return td.repeat(td.arange(repeats.size, dtype=td.int64), repeats, size=output_size)


rules(
    {
        "sort": on_an_axis(_sort),
        "topk": on_an_axis(lambda x, k, dim=-1, largest=True, sorted=True: list(td.top_k(x, k, dim, largest=largest))),
        "kthvalue": on_an_axis(lambda x, k, dim=-1, keepdim=False: _ranked(x, scalar(k - 1, td.int64), dim, keepdim)),
        "median.dim": on_an_axis(_median),
        "median.default": _overall_median,
        "bucketize": lambda x, edges, *, out_int32=False, right=False, common: _searchsorted(
            edges, x, right=right, common=common
        ),
        "nonzero": lambda x: td.argwhere(x) if x.ndim else td.argwhere(x[None])[:, :0],
        "nonzero_static": lambda x, *, size, fill_value=-1: td.argwhere(
            td.atleast_1d(x), size=size, fill_value=fill_value
        )[:, : x.ndim],
        "masked_select": lambda x, mask: operator.getitem(*(y.ravel() for y in td.broadcast_arrays(x, mask))),
        "bincount": lambda x, weights=None, minlength=0: td.bincount(x, weights, minlength),
        "equal": lambda x, y: x.shape == y.shape and bool((x == y).all()),
        "_local_scalar_dense": lambda x: x.item(),
    }
)
