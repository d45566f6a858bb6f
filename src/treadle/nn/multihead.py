"""The attention layer."""

from __future__ import annotations

import math
from functools import partial

from treadle import random
from treadle.core.array import Array, wrap
from treadle.ir import dtypes
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.nn.dot_product_attention import attention, attention_with_weights
from treadle.nn.init import xavier_uniform_
from treadle.nn.layers import Linear, layer_product, require_probability
from treadle.nn.module import Module, Parameter
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, DTypeLike, as_ints, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import diagonal_numbers, zeros
from treadle.ops.repetition import pad
from treadle.ops.shapes import broadcast_to, concatenate, split

__all__ = ["MultiheadAttention"]


def _xavier(rows: int, columns: int, dtype: DTypeLike) -> Parameter:
    weight = Parameter(zeros((rows, columns), dtype))
    xavier_uniform_(weight)
    return weight


def _penalty(role: str, mask: ArrayLike, *shapes: tuple[int, ...]) -> Array:
    """One of the masks of `MultiheadAttention`, as floats to add."""
    mask = asarray(mask)
    if sizes_of(mask) not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ShapeError(f"MultiheadAttention needs {role} of shape {expected}, but got {sizes_of(mask)}.{here()}")
    if mask.dtype is not dtypes.bool_ and not dtypes.is_float(mask.dtype):
        raise DTypeError(f"MultiheadAttention needs a boolean or a float {role}, but got {mask.dtype}.{here()}")
    return ops.where(mask, -math.inf, 0.0) if mask.dtype is dtypes.bool_ else mask


class MultiheadAttention(Module):
    """Projections into heads, `attention`, and a projection out.

    Inputs are `(seq, batch, features)`, or `(batch, seq, features)` with `batch_first`, or `(seq, features)`.
    As in PyTorch, and unlike in `attention`, a boolean mask is True for what is *hidden*.
    """

    activation_bits: int | None = None  # which `quantize` sets

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        if min(as_ints("MultiheadAttention", (embed_dim, num_heads))) < 1 or embed_dim % num_heads:
            raise ShapeError(f"MultiheadAttention cannot cut {embed_dim} features into {num_heads} heads.{here()}")
        require_probability("MultiheadAttention", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = _xavier(3 * embed_dim, embed_dim, dtype) if is_packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else _xavier(embed_dim, size, dtype) for size in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, dtype)) if bias else None
        self.bias_k, self.bias_v = (
            Parameter(random.normal((1, 1, embed_dim), dtype=dtype) * embed_dim**-0.5) if add_bias_kv else None
            for _ in range(2)
        )
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias[...] = 0

    def _batches(self, inputs: list[Array]) -> list[Array]:
        """The queries, keys and values as `(batch, seq, features)`."""
        widths = [self.embed_dim, self.kdim, self.vdim]
        if {x.ndim for x in inputs} in ({2}, {3}) and [sizes_of(x)[-1] for x in inputs] == widths:
            q, k, v = (x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1) for x in inputs)
            if sizes_of(q)[0] == sizes_of(k)[0] and sizes_of(k)[:2] == sizes_of(v)[:2]:
                return [q, k, v]
        layout = "(batch, seq, features)" if self.batch_first else "(seq, batch, features)"
        raise ShapeError(
            f"MultiheadAttention needs a query, a key and a value like {layout}, with {widths} features "
            f"and a value for each key, but got {[sizes_of(x) for x in inputs]}.{here()}"
        )

    def _heads(self, inputs: list[Array]) -> list[Array]:
        """The inputs projected to `(batch, heads, seq, dim)`, with any keys and values of the layer's own last."""
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = separate if self.in_proj_weight is None else split(self.in_proj_weight, 3)
        biases = (None,) * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        q, k, v = map(partial(layer_product, self), inputs, weights, biases)
        if self.bias_k is not None:
            row = (sizes_of(q)[0], 1, self.embed_dim)
            k, v = (concatenate([x, broadcast_to(own, row)], 1) for x, own in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k, v = (pad(x, ((0, 0), (0, 1), (0, 0))) for x in (k, v))
        return [x.reshape(*sizes_of(x)[:2], self.num_heads, self.head_dim).swapaxes(1, 2) for x in (q, k, v)]

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike = None,
        need_weights: bool = True,
        attn_mask: ArrayLike = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array | None]:
        """The result, and the weights if they are needed. With no `attn_mask`, `is_causal` makes one."""
        inputs = [asarray(x) for x in (query, key, value)]
        is_batched, inputs = inputs[0].ndim == 3, self._batches(inputs)
        (batch, queries, _), keys, heads = sizes_of(inputs[0]), sizes_of(inputs[1])[1], self.num_heads
        if is_causal and attn_mask is None:
            if queries != keys:
                raise ShapeError(f"is_causal needs an attn_mask to align {queries} queries with {keys} keys.{here()}")
            attn_mask = wrap(diagonal_numbers(queries, keys)) > 0
        mask = None
        if attn_mask is not None:
            mask = _penalty("attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))
            mask = mask.reshape((batch, heads, queries, keys) if mask.ndim == 3 else (1, 1, queries, keys))
        if key_padding_mask is not None:
            padding = _penalty("key_padding_mask", key_padding_mask, (batch, keys) if is_batched else (keys,))
            mask = padding.reshape(batch, 1, 1, keys) + (0 if mask is None else mask)
        q, k, v = self._heads(inputs)
        if mask is not None:
            mask = pad(mask, [(0, 0)] * 3 + [(0, (self.bias_k is not None) + self.add_zero_attn)])

        p = self.dropout if self.training else 0.0
        mixed, weights = (
            attention_with_weights(q, k, v, mask, p) if need_weights else (attention(q, k, v, mask, dropout_p=p), None)
        )
        result = self.out_proj(mixed.swapaxes(1, 2).reshape(batch, queries, self.embed_dim))
        result = result[0] if not is_batched else result if self.batch_first else result.swapaxes(0, 1)
        if weights is None:
            return result, None
        weights = (weights.mean(1) if average_attn_weights else weights).astype(result.dtype)
        return result, weights if is_batched else weights[0]
