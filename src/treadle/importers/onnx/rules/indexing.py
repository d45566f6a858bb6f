"""Gathers and scatters."""

from __future__ import annotations

from typing import Any, Literal

import treadle as td
from treadle import nn
from treadle.importers.common import Rounding
from treadle.importers.onnx.rules.axes import along, at, positions
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Raw, as_array, is_known
from treadle.ir.dtypes import accumulator, is_float

_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


@rule("Gather")
def _gather(x: td.Array | Rounding, indices: Raw, *, axis: int = 0) -> td.Array:
    if isinstance(x, Rounding):
        rows = as_array(indices)
        return nn.embedding(td.where(rows < 0, rows + x.weight.shape[0], rows), x.weight)
    return at(x, axis, indices.item() if is_known(indices) and indices.ndim == 0 else as_array(indices))


def _elements(indices: td.Array, axis: int) -> tuple[td.Array, ...]:
    """The index that takes each element's own place, but on one axis."""
    ndim = indices.ndim
    return tuple(indices if n == axis % ndim else positions(size, n, ndim) for n, size in enumerate(indices.shape))


def _tuples(indices: td.Array, batch_dims: int = 0) -> tuple[td.Array, ...]:
    """The index whose coordinates lie along the last axis, after those of the batch."""
    batch = (positions(indices.shape[axis], axis, indices.ndim - 1) for axis in range(batch_dims))
    return *batch, *td.unstack(indices, axis=-1)


rules(
    {
        "GatherElements": lambda x, indices, *, axis=0: x[_elements(indices, axis)],
        "GatherND": lambda x, indices, *, batch_dims=0: x[_tuples(indices, batch_dims)],
        "ai.onnx.ml.ArrayFeatureExtractor": lambda x, indices: td.atleast_2d(x[..., indices.ravel()]),
    }
)


def _scattered(x: td.Array, index: Any, updates: td.Array, reduction: str) -> td.Array:
    if reduction != "mean":
        return getattr(x.at[index], _UPDATES[reduction])(updates)
    wide = accumulator(x.dtype) if is_float(x.dtype) else td.uint64 if x.dtype == td.uint64 else td.int64
    counts, totals = td.ones(x.shape, wide).at[index].add(1), x.astype(wide).at[index].add(updates.astype(wide))
    return (totals / counts if is_float(x.dtype) else totals // counts).astype(x.dtype)


@rule("ScatterElements Scatter")
def _scatter_elements(
    x: td.Array,
    indices: td.Array,
    updates: td.Array,
    *,
    axis: int = 0,
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none",
) -> td.Array:
    return _scattered(x, _elements(indices, axis), updates, reduction)


@rule("ScatterND")
def _scatter_nd(
    x: td.Array,
    indices: td.Array,
    updates: td.Array,
    *,
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none",
) -> td.Array:
    if indices.shape[-1] == 0:  # each update is of the whole tensor
        return _scattered(x[None], td.zeros(indices.shape[:-1], td.int64), updates, reduction)[0]
    return _scattered(x, _tuples(indices), updates, reduction)


@rule("TensorScatter")
def _tensor_scatter(
    cache: td.Array,
    update: td.Array,
    starts: td.Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> td.Array:
    places = positions(update.shape[axis]) + (0 if starts is None else starts[:, None])
    index = positions(cache.shape[0], 0, 2), places % cache.shape[axis] if mode == "circular" else places
    return td.moveaxis(td.moveaxis(cache, axis, 1).at[index].set(td.moveaxis(update, axis, 1)), 1, axis)


@rule("ReverseSequence")
def _reverse_sequence(x: td.Array, lengths: td.Array, *, batch_axis: int = 1, time_axis: int = 0) -> td.Array:
    times, ends = positions(x.shape[time_axis], time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return td.take_along_axis(x, td.broadcast_to(td.where(times < ends, ends - 1 - times, times), x.shape), time_axis)
