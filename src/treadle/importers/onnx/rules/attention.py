"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import treadle as td
from treadle import nn
from treadle.importers.common import restricted
from treadle.importers.onnx.rules.axes import along, padded, positions
from treadle.importers.onnx.rules.registry import rule
from treadle.ir.dtypes import accumulator


def split_heads(x: td.Array, heads: int) -> td.Array:
    """`(batch, seq, heads * dim)` as `(batch, heads, seq, dim)`. An array that has four axes stays as it is."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: td.Array) -> td.Array:
    return x.swapaxes(1, 2).flatten(2)


@rule("Attention")
def _attention(
    q: td.Array,
    k: td.Array,
    v: td.Array,
    mask: td.Array | None = None,
    past_key: td.Array | None = None,
    past_value: td.Array | None = None,
    lengths: td.Array | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: Any = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> tuple[td.Array, ...]:
    is_joined, offset = q.ndim == 3, 0 if past_key is None else past_key.shape[2]
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = td.concat([past_key, k], 2), td.concat([past_value, v], 2)
    if mask is not None:
        mask = mask if mask.dtype == td.bool else mask.astype(q.dtype)
        if mask.shape[-1] != k.shape[2]:
            mask = padded(mask, [(0, k.shape[2] - mask.shape[-1])], value=mask.dtype != td.bool and -math.inf)

    is_fused = outputs < 4 and not softcap and softmax_precision in (None, q.dtype, accumulator(q.dtype))
    # `nn.attention` aligns the last query with the last valid key, and ONNX the first query with the first new key.
    causal = bool(is_causal) and is_fused and (lengths is not None or offset + q.shape[2] == k.shape[2])
    keys = positions(k.shape[2])
    ahead = keys - positions(q.shape[2], 0, 2) - (offset if lengths is None else along(lengths, 0, 4) - q.shape[2])
    limits = [
        ahead <= 0 if is_causal and not causal else None,
        ahead >= -left_window_size if left_window_size >= 0 else None,
        ahead <= right_window_size if right_window_size >= 0 else None,
        keys < along(lengths, 0, 4) if lengths is not None and not is_fused else None,
    ]
    mask = functools.reduce(restricted, [limit for limit in limits if limit is not None], mask)

    if is_fused:
        y, stages = nn.attention(q, k, v.astype(q.dtype), mask, causal, scale, key_lengths=lengths), []
    else:
        y, *stages = _in_stages(q, k, v, mask, scale, softcap, softmax_precision)
    shown = [stages[qk_matmul_output_mode].astype(q.dtype)] if stages else []
    return (join_heads(y) if is_joined else y).astype(q.dtype), k, v, *shown


def _in_stages(
    q: td.Array, k: td.Array, v: td.Array, mask: td.Array | None, scale: float | None, softcap: float, precision: Any
) -> tuple[td.Array, ...]:
    """The result, and then the scores as they are, capped, masked and normalised."""
    wide = accumulator(q.dtype)
    q, k, v = (td.repeat(x.astype(wide), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    masked = capped = softcap * td.tanh(scores / softcap) if softcap else scores
    if mask is not None:
        masked = td.where(mask, capped, -math.inf) if mask.dtype == td.bool else capped + mask
    is_blind = (masked == -math.inf).all(-1, keepdims=True)
    weights = nn.softmax(td.where(is_blind, 0, masked).astype(wide if precision is None else precision), -1)
    weights = td.where(is_blind, 0, weights).astype(wide)
    return weights @ v, scores, capped, masked, weights


@rule("RotaryEmbedding")
def _rotary_embedding(
    x: td.Array,
    cos: td.Array,
    sin: td.Array,
    position_ids: td.Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> td.Array:
    heads = split_heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    cos, sin = ((y if position_ids is None else y[position_ids])[:, None, :, :half] for y in (cos, sin))
    turned, rest = heads[..., : 2 * half], heads[..., 2 * half :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else td.split(turned, 2, -1)
    y = td.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)
    y = td.concat([y, rest], -1) if rest.shape[-1] else y
    return join_heads(y) if x.ndim == 3 else y
