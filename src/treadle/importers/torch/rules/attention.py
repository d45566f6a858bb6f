"""Attention, which stays whole, as does its backward op."""

from __future__ import annotations

import math

import treadle as td
from treadle import nn
from treadle.core.array import wrap
from treadle.importers.torch.rules.operands import Optional, wide
from treadle.importers.torch.rules.registry import rule
from treadle.nn.dot_product_attention import attention_operands
from treadle.rewrites.attention import attention, attention_backward


def _attention_options(q: td.Array, k: td.Array, mask: Optional, is_causal: bool) -> tuple[Optional, bool]:
    """The mask, and whether to be causal. PyTorch aligns the first query with the first key, and Treadle the last."""
    if not is_causal or q.shape[-2] == k.shape[-2]:
        return mask, is_causal
    seen = td.arange(k.shape[-2]) <= td.arange(q.shape[-2])[:, None]
    return seen if mask is None else mask & seen if mask.dtype == td.bool else td.where(seen, mask, -math.inf), False


@rule("scaled_dot_product_attention")
def _attention(
    q: td.Array,
    k: td.Array,
    v: td.Array,
    attn_mask: Optional = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> td.Array:
    mask, causal = _attention_options(q, k, attn_mask, is_causal)
    batch = td.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))

    def as_heads(x: td.Array) -> td.Array:
        x = x[(None,) * (3 - x.ndim)]
        return (
            x[None]
            if x.ndim == 3
            else x
            if len(batch) == 1
            else td.broadcast_to(x, batch + x.shape[-3:]).reshape(-1, *x.shape[-3:])
        )

    rank = min(max(q.ndim, k.ndim), 3)
    q, k, v = (as_heads(td.broadcast_to(x, batch + x.shape[-3:])) for x in (q, k, v))
    result = nn.attention(q, k, v, None if mask is None else as_heads(mask), causal, scale, dropout_p=dropout_p)
    return result.reshape(*batch, *result.shape[-rank:])


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    q: td.Array,
    k: td.Array,
    v: td.Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Optional = None,
    scale: float | None = None,
) -> tuple[td.Array, td.Array]:
    """Also gives each query's logsumexp, or 0 if it sees no key."""
    operands, form, _ = attention_operands(q, k, v, *_attention_options(q, k, attn_mask, is_causal), scale, dropout_p)
    output, statistics = map(wrap, attention.apply(operands, *form))
    return output, statistics[..., 0] + td.log(td.where(statistics[..., 1] == 0, 1, statistics[..., 1]))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_attention_backward(
    grad: td.Array,
    q: td.Array,
    k: td.Array,
    v: td.Array,
    output: td.Array,
    logsumexp: td.Array,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Optional = None,
    scale: float | None = None,
) -> list[td.Array]:
    operands, form, _ = attention_operands(q, k, v, *_attention_options(q, k, attn_mask, is_causal), scale, dropout_p)
    results = wide(grad), wide(output), td.stack([logsumexp, td.ones_like(logsumexp)], -1)
    active = (True,) * 3 + (False,) * (len(operands) - 3)
    return list(map(wrap, attention_backward.apply([*operands, *(x._node for x in results)], *form, active)))
