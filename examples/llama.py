"""The Llama family (Llama, SmolLM2, Qwen2), with the names of its published checkpoints, and a KV cache."""

from typing import NamedTuple

import treadle as td
from treadle import nn


class Config(NamedTuple):
    """The sizes, by their names in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    #: For each pair of a head's features, how many positions turn it by one radian.
    rope_divisors: tuple[float, ...]
    #: Whether those pairs are neighbours, as llama.cpp makes them.
    rope_interleaved: bool = False


class Cache:
    """One layer's keys and values. Its shape is fixed, but attention reads only as much of each row as is filled."""

    def __init__(self, config: Config, batch: int, capacity: int, dtype: object = td.float16) -> None:
        shape = (batch, config.num_key_value_heads, capacity, config.head_dim)
        self.keys, self.values = td.Ref(td.zeros(shape, dtype)), td.Ref(td.zeros(shape, dtype))

    def attend(self, q: td.Array, k: td.Array, v: td.Array, positions: td.Array) -> td.Array:
        """Store the keys and values of the tokens at these positions, and let each see those up to itself."""
        rows = td.arange(q.shape[0])[:, None]
        self.keys[rows, :, positions] = k.swapaxes(1, 2)
        self.values[rows, :, positions] = v.swapaxes(1, 2)
        return nn.attention(q, self.keys, self.values, causal=True, key_lengths=positions[:, -1] + 1)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=False)

    def forward(self, x: td.Array, cache: Cache | None, positions: td.Array, divisors: td.Array) -> td.Array:
        (batch, length, _), config = x.shape, self.config
        q, k, v = (
            layer(x).reshape(batch, length, -1, config.head_dim).swapaxes(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (nn.rope(y, positions=positions, freqs=divisors, traditional=config.rope_interleaved) for y in (q, k))
        mixed = nn.attention(q, k, v, causal=True) if cache is None else cache.attend(q, k, v, positions)
        return self.o_proj(mixed.swapaxes(1, 2).reshape(batch, length, -1))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: td.Array) -> td.Array:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: td.Array, cache: Cache | None, positions: td.Array, divisors: td.Array) -> td.Array:
        x = x + self.self_attn(self.input_layernorm(x), cache, positions, divisors)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """The arithmetic is in float32, whatever the weights are kept in."""

    #: The layers that LoRA adapts. Unlike the queries and keys, they are the same in a GGUF file.
    adapted = ("v_proj", "o_proj")

    def __init__(self, config: Config) -> None:
        self.config, self.divisors = config, td.asarray(config.rope_divisors, td.float64)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def features(self, tokens: td.Array, caches: list[Cache] | None = None, starts: td.Array | int = 0) -> td.Array:
        """For tokens of (batch, length), which follow the `starts` tokens that each row has in the caches."""
        x = self.embed_tokens(tokens).astype(td.float32)
        positions = td.broadcast_to(td.asarray(starts)[..., None] + td.arange(tokens.shape[1]), tokens.shape)
        for block, cache in zip(self.layers, caches or [None] * len(self.layers)):
            x = block(x, cache, positions, self.divisors)
        return self.norm(x)

    def forward(self, tokens: td.Array, caches: list[Cache] | None = None, starts: td.Array | int = 0) -> td.Array:
        """The logits of the token that follows each of these."""
        return self.lm_head(self.features(tokens, caches, starts))
