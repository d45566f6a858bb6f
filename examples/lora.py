"""Low-rank adapters (LoRA) for the query, key and value projections of GPT-2."""

from pathlib import Path

from gpt2 import GPT2
from pretrained import InputError, read_arrays

import treadle as td
from treadle import nn


class Adapted(nn.Module):
    """A linear layer whose weight has `up @ down` added to it. That product starts as zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        self.base = base
        self.down = nn.Parameter(td.random.normal((rank, base.in_features)) * base.in_features**-0.5)
        self.up = nn.Parameter(td.zeros((base.out_features, rank)))

    def forward(self, x: td.Array) -> td.Array:
        return self.base(x) + nn.linear(nn.linear(x, self.down), self.up)


def add_adapters(model: GPT2, rank: int) -> dict[str, nn.Parameter]:
    """Freeze the model, and give it adapters. Returns their parameters."""
    model.requires_grad_(False)
    for block in model.h:
        block.attn.c_attn = Adapted(block.attn.c_attn, rank)
    return {name: parameter for name, parameter in model.parameters().items() if parameter.requires_grad}


def merge_adapters(model: GPT2, path: Path) -> None:
    """Add saved adapters into the weights of a plain model, so that they cost nothing per token."""
    saved = read_arrays(path)
    layers = {f"h.{number}.attn.c_attn": block.attn.c_attn for number, block in enumerate(model.h)}
    if saved.keys() != {f"{name}.{factor}" for name in layers for factor in ("down", "up")}:
        raise InputError(f"{path} does not hold adapters for a GPT-2 of {len(layers)} layers.")
    merged = {}
    for name, layer in layers.items():
        up, down = saved[f"{name}.up"], saved[f"{name}.down"]
        if down.shape[1:] != (layer.in_features,) or up.shape != (layer.out_features, down.shape[0]):
            raise InputError(f"{path} does not hold adapters for a GPT-2 of width {layer.in_features}.")
        merged[f"{name}.weight"] = layer.weight + up @ down
    model.load_state_dict(merged, strict=False)
