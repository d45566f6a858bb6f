"""GPT-2, with the names of its published checkpoints, and a key-value cache."""

from typing import NamedTuple

from pretrained import InputError, fetch_weights, read_arrays, read_config, read_tokenizer, set_weights
from tokenizers import Tokenizer

import treadle as td
from treadle import nn

DEFAULT_MODEL = "openai-community/gpt2"
#: The variants that config.json can ask for, each with the value that this file implements.
_IMPLEMENTED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Config(NamedTuple):
    """The entries of config.json that are used."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 12
    layer_norm_epsilon: float = 1e-5
    eos_token_id: int | None = 50256


class Cache:
    """One layer's keys and values for the tokens so far. Its shape is fixed, so one program serves every position."""

    def __init__(self, config: Config, capacity: int) -> None:
        shape = (1, config.n_head, capacity, config.n_embd // config.n_head)
        self.keys, self.values = td.Ref(td.zeros(shape)), td.Ref(td.zeros(shape))

    def attend(self, q: td.Array, k: td.Array, v: td.Array, start: td.Array) -> td.Array:
        """Store the keys and values of the tokens from `start` on, and let each see those up to itself."""
        count = q.shape[2]
        self.keys[:, :, td.ds(start, count)] = k
        self.values[:, :, td.ds(start, count)] = v
        return nn.attention(q, self.keys, self.values, causal=True, key_lengths=start + count)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: td.Array, cache: Cache | None, start: td.Array) -> td.Array:
        batch, length, _ = x.shape
        q, k, v = (
            part.reshape(batch, length, self.heads, -1).swapaxes(1, 2) for part in td.split(self.c_attn(x), 3, axis=-1)
        )
        mixed = nn.attention(q, k, v, causal=True) if cache is None else cache.attend(q, k, v, start)
        return self.c_proj(mixed.swapaxes(1, 2).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x: td.Array) -> td.Array:
        return self.c_proj(nn.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)

    def forward(self, x: td.Array, cache: Cache | None, start: td.Array) -> td.Array:
        x = x + self.attn(self.ln_1(x), cache, start)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    #: The layers that LoRA adapts.
    adapted = ("c_attn",)

    def __init__(self, config: Config) -> None:
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def features(self, tokens: td.Array, caches: list[Cache] | None = None, start: td.Array | int = 0) -> td.Array:
        x = self.wte(tokens) + self.wpe(start + td.arange(tokens.shape[1]))
        for block, cache in zip(self.h, caches or [None] * len(self.h)):
            x = block(x, cache, start)
        return self.ln_f(x)

    def forward(self, tokens: td.Array) -> td.Array:
        """The logits of the token that follows each of these, which have the shape (batch, length)."""
        return nn.linear(self.features(tokens), self.wte.weight)

    def next_logits(self, tokens: td.Array, caches: list[Cache], start: td.Array) -> td.Array:
        """The logits after one sequence, whose first `start` tokens are in the caches and whose rest is `tokens`."""
        return nn.linear(self.features(tokens[None], caches, start)[0, -1], self.wte.weight)


def load_config(source: str) -> Config:
    entries = read_config(source)
    if entries.get("model_type") != "gpt2":
        raise InputError(f"{source} is not a GPT-2 model: its model_type is {entries.get('model_type')!r}.")
    for name, value in _IMPLEMENTED.items():
        if entries.get(name, value) != value:
            raise InputError(f"{source} has {name}={entries[name]!r}, but only {value!r} is implemented.")
    config = Config(**{name: entries[name] for name in Config._fields if name in entries})
    sizes = (config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer)
    if not all(isinstance(size, int) and size > 0 for size in sizes) or config.n_embd % config.n_head:
        raise InputError(f"{source} has impossible sizes: {config}.")
    return config


def load_model(source: str) -> GPT2:
    model, weights = GPT2(load_config(source)), {}
    for name, array in read_arrays(fetch_weights(source)).items():
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight")):  # masks, and wte again
            # The checkpoint's linear layers are (in, out). Each output of nn.Linear reads one contiguous row.
            weights[name.removeprefix("transformer.")] = array.T if ".c_" in name else array
    set_weights(model, weights, source)
    return model


def load_tokenizer(source: str, config: Config) -> Tokenizer:
    return read_tokenizer(source, config.vocab_size)
