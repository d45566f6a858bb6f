"""A small GPT: pre-norm transformer blocks over learned token and position embeddings."""

from typing import NamedTuple

import treadle as td
from treadle import nn


class Config(NamedTuple):
    vocabulary: int
    context: int = 64
    width: int = 128
    heads: int = 4
    layers: int = 4


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.mix = nn.Linear(config.width, config.width)
        self.mlp_norm = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, 4 * config.width)
        self.down = nn.Linear(4 * config.width, config.width)

    def forward(self, x: td.Array) -> td.Array:
        batch, length, _ = x.shape
        q, k, v = (
            part.reshape(batch, length, self.heads, -1).swapaxes(1, 2)
            for part in td.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        )
        x = x + self.mix(nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape))
        return x + self.down(nn.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        for embedding in (self.tokens, self.positions):
            embedding.weight *= 0.1

    def forward(self, tokens: td.Array) -> td.Array:
        """The logits of the token that follows each of these."""
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def loss(self, windows: td.Array) -> td.Array:
        """The mean cross-entropy of predicting each token of each window from those before it."""
        return nn.cross_entropy(self(windows[:, :-1]), windows[:, 1:], axis=-1)
