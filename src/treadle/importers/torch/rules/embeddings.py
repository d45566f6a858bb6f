"""Embeddings and bags of them, with their backward ops."""

from __future__ import annotations

from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.common import Rounding, Unsupported
from treadle.importers.torch.rules.operands import Optional, wide, with_derivative_of
from treadle.importers.torch.rules.registry import rule
from treadle.ir.dtypes import accumulator

_MODES = ("sum", "mean", "max")


def _by_frequency(rows: td.Array, ids: td.Array, count: int) -> td.Array:
    """Each row, divided by how often its index occurs."""
    return wide(rows) / td.zeros(count, td.int32).at[ids].add(1)[ids][..., None]


def _scattered(rows: td.Array, ids: td.Array, count: int, padding_idx: int) -> td.Array:
    """The gradient of a table, from those of the rows that were looked up."""
    rows = rows if padding_idx < 0 else td.where((ids == padding_idx)[..., None], 0, rows)
    return td.zeros((count, rows.shape[-1]), accumulator(rows.dtype)).at[ids].add(wide(rows))


@rule("embedding")
def _embedding(
    weight: td.Array | Rounding,
    ids: td.Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> td.Array:
    padding = None if padding_idx < 0 else padding_idx
    if isinstance(weight, Rounding):
        return nn.embedding(ids, weight.weight, padding)
    rows = nn.embedding(ids, weight, padding, sparse=sparse)
    if not scale_grad_by_freq:
        return rows
    return with_derivative_of(rows, _by_frequency(rows, ids, weight.shape[0]))


@rule("embedding_dense_backward")
def _embedding_backward(grad: td.Array, ids: td.Array, count: int, padding_idx: int, by_frequency: bool) -> td.Array:
    return _scattered(_by_frequency(grad, ids, count) if by_frequency else grad, ids, count, padding_idx)


def _owners(ids: td.Array, offsets: td.Array, bags: int, padding_idx: int) -> td.Array:
    """The bag of each index, or `bags` if it is in none."""
    owners = td.searchsorted(offsets, td.arange(ids.shape[0], dtype=offsets.dtype), "right") - 1
    return td.where(ids == padding_idx, bags, owners)


def _from_bags(x: td.Array, owners: td.Array) -> td.Array:
    """For each index, the row of its bag, or zeros."""
    return td.pad(x, [(0, 1), (0, 0)])[owners]


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    weight: td.Array,
    ids: td.Array,
    offsets: td.Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Optional = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[td.Array]:
    """Also gives what the backward op reads: the bag of each index, the bags' sizes, and the rows of the maxima."""
    if scale_grad_by_freq:
        raise Unsupported("scale_grad_by_freq")
    pooled = nn.embedding_bag(
        ids,
        weight,
        offsets,
        mode=_MODES[mode],
        sparse=sparse,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=None if padding_idx < 0 else padding_idx,
    )
    (bags, width), length = pooled.shape, ids.shape[0]
    owners = _owners(ids, offsets, bags, padding_idx)
    winners = sizes = td.zeros(bags + 1, td.int64).at[owners].add(1)[:bags]
    if _MODES[mode] == "max":
        places = td.where(weight[ids] == _from_bags(pooled, owners), td.arange(length, dtype=td.int64)[:, None], length)
        winners = td.pad(ids, (0, 1))[td.full((bags + 1, width), length, td.int64).at[owners].min(places)[:bags]]
    return [pooled, _owners(ids, offsets, bags, -1), sizes, winners]


@rule("_embedding_bag_backward")
def _embedding_bag_backward(
    grad: td.Array,
    ids: td.Array,
    offsets: td.Array,
    offset2bag: td.Array,
    sizes: td.Array,
    winners: td.Array,
    count: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Optional,
    padding_idx: int = -1,
) -> td.Array:
    if scale_grad_by_freq:
        raise Unsupported("scale_grad_by_freq")
    (bags, width), grad = grad.shape, wide(grad)
    if _MODES[mode] == "max":
        table = td.zeros((count, width), grad.dtype)
        return table.at[winners, td.arange(width)].add(td.where(sizes[:bags, None] > 0, grad, 0))
    shares = grad / td.maximum(sizes[:bags, None], 1) if _MODES[mode] == "mean" else grad
    rows = _from_bags(shares, _owners(ids, offsets, bags, padding_idx))
    return _scattered(rows if per_sample_weights is None else rows * per_sample_weights[:, None], ids, count, -1)


@rule("_embedding_bag_per_sample_weights_backward")
def _sample_weights_backward(
    grad: td.Array,
    weight: td.Array,
    ids: td.Array,
    offsets: td.Array,
    offset2bag: Any,
    mode: int,
    padding_idx: int = -1,
) -> td.Array:
    return (_from_bags(wide(grad), _owners(ids, offsets, grad.shape[0], padding_idx)) * weight[ids]).sum(1)
