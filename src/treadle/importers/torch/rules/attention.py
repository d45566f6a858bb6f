"""Attention, which stays whole, as does its backward op."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import treadle as td
from treadle import nn
from treadle.core.array import wrap
from treadle.importers.common import restricted
from treadle.importers.torch.rules.operands import Optional, wide
from treadle.importers.torch.rules.registry import rule
from treadle.nn.dot_product_attention import attention_operands
from treadle.rewrites.attention import attention, attention_backward


def _attention_options(q: td.Array, k: td.Array, mask: Optional, is_causal: bool) -> tuple[Optional, bool]:
    """The mask, and whether to be causal. PyTorch aligns the first query with the first key, and Treadle the last."""
    if not is_causal or q.shape[-2] == k.shape[-2]:
        return mask, is_causal
    seen = td.arange(k.shape[-2]) <= td.arange(q.shape[-2])[:, None]
    return restricted(mask, seen), False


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


@rule("_native_multi_head_attention")
def _multihead(
    query: td.Array,
    key: td.Array,
    value: td.Array,
    width: int,
    heads: int,
    in_weight: td.Array,
    in_bias: td.Array,
    out_weight: td.Array,
    out_bias: td.Array,
    mask: Optional = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[td.Array, td.Array]:
    """The fast path of `MultiheadAttention`. Any mask hides where it is not zero, and one of type 1 is of padding."""
    q, k, v = (
        nn.linear(x, weight, bias).reshape(*x.shape[:2], heads, width // heads).swapaxes(1, 2)
        for x, weight, bias in zip((query, key, value), td.split(in_weight, 3), td.split(in_bias, 3))
    )
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = nn.softmax(scores if seen is None else td.where(seen, scores, -math.inf))
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed, weights = nn.attention(q, k, v, seen), td.zeros(0)
    return nn.linear(mixed.swapaxes(1, 2).reshape(query.shape), out_weight, out_bias), weights


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(x: td.Array, *args: Any) -> td.Array:
    """The fast path of `TransformerEncoderLayer`."""
    use_gelu, norm_first, eps = args[6:9]
    options = (*(args[17:18] or [None]), False, False, *args[18:])

    def attend(x: td.Array) -> td.Array:
        return _multihead(x, x, x, *args[:6], *options)[0]

    def feed_forward(x: td.Array) -> td.Array:
        return nn.linear((nn.gelu if use_gelu else nn.relu)(nn.linear(x, args[13], args[14])), args[15], args[16])

    for block, (weight, bias) in ((attend, args[9:11]), (feed_forward, args[11:13])):
        norm = partial(nn.layer_norm, weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
