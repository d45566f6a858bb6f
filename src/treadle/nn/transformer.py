"""The encoder and decoder of "Attention Is All You Need" (Vaswani and others, 2017)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from treadle.core.array import Array, wrap
from treadle.ir.scope import here
from treadle.nn.activations import gelu, relu
from treadle.nn.containers import ModuleList
from treadle.nn.init import xavier_uniform_
from treadle.nn.layers import Dropout, Linear
from treadle.nn.module import Module
from treadle.nn.multihead import MultiheadAttention
from treadle.nn.normalization import LayerNorm
from treadle.ops.arguments import ArrayLike, DTypeLike, as_choice, as_shape
from treadle.ops.conversion import asarray
from treadle.ops.creation import diagonal_numbers
from treadle.ops.elementwise import where

__all__ = [
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

Function: TypeAlias = Callable[[Array], Array]

_ACTIVATIONS: dict[str, Function] = {"relu": relu, "gelu": gelu}


class _Layer(Module):
    """Blocks in a row, each with a norm, a dropout and a residual connection."""

    _attends_to_memory: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        def attention() -> MultiheadAttention:
            return MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype)

        self.self_attn = attention()
        if self._attends_to_memory:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        for block in (1, 2, 3) if self._attends_to_memory else (1, 2):
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            self.add_module(f"dropout{block}", Dropout(dropout))
        if not callable(activation):
            activation = _ACTIVATIONS[as_choice(type(self).__name__, "activation", activation, list(_ACTIVATIONS))]
        self.activation, self.norm_first = activation, norm_first

    def _feed_forward(self, x: Array) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _through(self, x: ArrayLike, *blocks: Function) -> Array:
        result = asarray(x)
        for number, block in enumerate(blocks, 1):
            norm, drop = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            result = result + drop(block(norm(result))) if self.norm_first else norm(result + drop(block(result)))
        return result


def _attending(layer: Module, memory: ArrayLike, mask: ArrayLike, padding: ArrayLike, is_causal: bool) -> Function:
    """A block whose input attends to `memory`, or to itself."""

    def block(x: Array) -> Any:
        keys = x if memory is None else memory
        return layer(x, keys, keys, padding, need_weights=False, attn_mask=mask, is_causal=is_causal)[0]

    return block


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network. The layouts and masks are those of `MultiheadAttention`."""

    _attends_to_memory = False

    def forward(
        self,
        src: ArrayLike,
        src_mask: ArrayLike = None,
        src_key_padding_mask: ArrayLike = None,
        is_causal: bool = False,
    ) -> Array:
        to_itself = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._through(src, to_itself, self._feed_forward)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's output, and a feed-forward network."""

    _attends_to_memory = True

    def forward(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike = None,
        memory_mask: ArrayLike = None,
        tgt_key_padding_mask: ArrayLike = None,
        memory_key_padding_mask: ArrayLike = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Array:
        if memory is None:
            raise TypeError(f"A decoder needs an encoder's output, but got None. Use an encoder layer.{here()}")
        to_itself = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        return self._through(tgt, to_itself, to_memory, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        (self.num_layers,) = as_shape(type(self).__name__, (num_layers,))
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _through(self, x: ArrayLike, *args: Any) -> Array:
        for layer in self.layers:
            x = layer(x, *args)
        return asarray(x if self.norm is None else self.norm(x))


class TransformerEncoder(_Stack):
    """Copies of an encoder layer, which start with equal weights, and then any `norm`."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        """The last two options tune PyTorch's implementation, and have no effect here."""
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: ArrayLike,
        mask: ArrayLike = None,
        src_key_padding_mask: ArrayLike = None,
        is_causal: bool | None = None,
    ) -> Array:
        return self._through(src, mask, src_key_padding_mask, bool(is_causal))


class TransformerDecoder(_Stack):
    """Copies of a decoder layer, which start with equal weights, and then any `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike = None,
        memory_mask: ArrayLike = None,
        tgt_key_padding_mask: ArrayLike = None,
        memory_key_padding_mask: ArrayLike = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Array:
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return self._through(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


class Transformer(Module):
    """An encoder and a decoder, each of which ends in a layer norm."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        options = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias)

        def stack(kind: type[_Stack], layer: type[_Layer], count: int) -> Module:
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
            return kind(layer(*options, dtype=dtype), count, norm)

        if custom_encoder is None:
            custom_encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters().values():
            if parameter.ndim > 1:
                xavier_uniform_(parameter)

    def forward(
        self,
        src: ArrayLike,
        tgt: ArrayLike,
        src_mask: ArrayLike = None,
        tgt_mask: ArrayLike = None,
        memory_mask: ArrayLike = None,
        src_key_padding_mask: ArrayLike = None,
        tgt_key_padding_mask: ArrayLike = None,
        memory_key_padding_mask: ArrayLike = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: DTypeLike = None) -> Array:
        """A mask to add, which hides from each of `sz` positions those after it."""
        rows, columns = as_shape("generate_square_subsequent_mask", (sz, sz))
        mask = where(wrap(diagonal_numbers(rows, columns)) > 0, -math.inf, 0.0)
        return mask if dtype is None else mask.astype(dtype)
