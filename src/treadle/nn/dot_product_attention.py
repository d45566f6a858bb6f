"""Attention. Narrow floats are computed in float32."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, NamedTuple

from treadle.core.array import Array, wrap
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.nn.arguments import widened_real
from treadle.nn.layers import dropout
from treadle.ops import elementwise as ops
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange, diagonal_numbers
from treadle.ops.index_parser import ds
from treadle.ops.reductions import finite_peak
from treadle.ops.shapes import concatenate
from treadle.primitives.views import broadcast_shapes
from treadle.transforms.checkpointing import checkpoint
from treadle.transforms.control_flow import scan

__all__ = ["attention"]

#: Causal attention is cut into bands of queries, each of which is compiled for its own number of keys.
_MIN_BAND, _MAX_BANDS = 128, 4
#: Keeping scores for the backward pass is quicker than computing them again, so up to this many are kept.
_MAX_SCORES = 1 << 25
_QUERY_BLOCK = 256


@explained
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    dropout_p: float = 0.0,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, on arrays of shape `(batch, heads, seq, dim)`.

    `k` and `v` may have fewer heads, each serving a group of query heads. A boolean mask keeps what is
    True, and a float mask is added. `causal` aligns the last query with the last key. A query that may
    see no key gives zeros. `dropout_p` is the share of the weights to drop.
    """
    problem, dtype = Attention.of(q, k, v, mask, causal, scale, dropout_p)
    return problem.solved().astype(dtype)


class Attention(NamedTuple):
    """The operands of one use of attention, or of a part of it."""

    q: Array
    k: Array
    v: Array
    #: Of rank 4.
    mask: Array | None
    #: If it is causal, the last key that the first query sees.
    reach: Any
    scale: float
    dropout_p: float

    @classmethod
    def of(
        cls, q: ArrayLike, k: ArrayLike, v: ArrayLike, mask: ArrayLike, causal: bool, scale: float | None, p: float
    ) -> tuple[Attention, DType]:
        """Also gives the dtype of the result."""
        (q, dtype), (k, _), (v, _) = (widened_real("attention", x) for x in (q, k, v))
        fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
        if not fits or q.shape[1] % max(k.shape[1], 1):
            raise ShapeError(
                "attention needs (batch, heads, seq, dim) arrays, where k matches q in dim and v in heads and seq, "
                f"and its heads divide those of q, but got {q.shape}, {k.shape} and {v.shape}.{here()}"
            )
        mask = None if mask is None else _checked_mask(asarray(mask), (*q.shape[:3], k.shape[2]))
        scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
        return cls(q, k, v, mask, k.shape[2] - q.shape[2] if causal else None, scale, p), dtype

    def of_queries(self, start: int | Array, count: int) -> Attention:
        chosen = slice(start, start + count) if isinstance(start, int) else ds(start, count)
        mask = self.mask if self.mask is None or self.mask.shape[2] == 1 else self.mask[:, :, chosen]
        return self._replace(
            q=self.q[:, :, chosen], mask=mask, reach=None if self.reach is None else self.reach + start
        )

    def of_keys(self, count: int) -> Attention:
        mask = None if self.mask is None else self.mask[..., :count]
        return self._replace(k=self.k[:, :, :count], v=self.v[:, :, :count], mask=mask)

    def solved(self) -> Array:
        queries, keys = self.q.shape[2], self.k.shape[2]
        if not all(isinstance(size, int) for size in (*self.q.shape[:3], keys)):
            return self.attend()[0]
        parts = [self]
        if self.reach is not None and 2 * _MIN_BAND <= queries <= keys:  # early queries need not meet late keys
            bands = min(_MAX_BANDS, queries // _MIN_BAND)
            edges = pairwise(queries * band // bands for band in range(bands + 1))
            parts = [self.of_queries(start, stop - start).of_keys(self.reach + stop) for start, stop in edges]
        is_long = math.prod(self.q.shape[:3]) * keys > _MAX_SCORES and min(queries, keys) >= 4 * _QUERY_BLOCK
        results = [_in_blocks(part) if is_long else part.attend()[0] for part in parts]
        return concatenate(results, 2) if len(results) > 1 else results[0]

    def attend(self) -> tuple[Array, Array, Array]:
        """The result, the weights, and what to multiply those by to normalise them."""
        q, k, v, mask, reach, scale, dropout_p = self
        batch, heads, queries, dim = q.shape
        groups, keys = k.shape[1:3]
        stacked = (batch, groups, heads // max(groups, 1) * queries)  # a group's queries share their keys
        scores = (q.reshape(*stacked, dim) @ k.mT).reshape(batch, heads, queries, keys) * scale
        if mask is not None:
            is_added = dtypes.is_float(mask.dtype)
            scores = scores + mask.astype(scores.dtype) if is_added else ops.where(mask, scores, -math.inf)
        if reach is not None:
            scores = ops.where(wrap(diagonal_numbers(queries, keys)) <= reach, scores, -math.inf)
        weights = ops.exp(scores - finite_peak(scores, (3,)))
        total = weights.sum(-1, keepdims=True)
        weights, share = dropout(weights, dropout_p), 1 / ops.where(total == 0, 1, total)
        mixed = (weights.reshape(*stacked, keys) @ v).reshape(batch, heads, queries, v.shape[3])
        return mixed * share, weights, share


def _in_blocks(problem: Attention) -> Array:
    """A block of queries at a time, whose scores the backward pass computes again. So memory is linear."""
    batch, heads, queries, _ = problem.q.shape
    whole = queries - queries % _QUERY_BLOCK

    def block(start: int | Array, count: int) -> Array:
        return checkpoint(lambda: problem.of_queries(start, count).attend()[0])()

    _, stacked = scan(lambda _, start: (None, block(start, _QUERY_BLOCK)), None, arange(0, whole, _QUERY_BLOCK))
    joined = stacked.transpose(1, 2, 0, 3, 4).reshape(batch, heads, whole, stacked.shape[-1])
    return joined if whole == queries else concatenate([joined, block(whole, queries - whole)], 2)


def _checked_mask(mask: Array, scores: tuple[int, ...]) -> Array:
    if broadcast_shapes(mask.shape, scores) != scores:
        raise ShapeError(f"attention needs a mask that broadcasts to {scores}, but got {mask.shape}.{here()}")
    if mask.dtype is not dtypes.bool_ and not dtypes.is_float(mask.dtype):
        raise DTypeError(f"attention needs a boolean or a float mask, but got {mask.dtype}.{here()}")
    return mask.reshape(*[1] * (4 - mask.ndim), *mask.shape)
