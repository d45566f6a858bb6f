"""Low-rank adapters (LoRA) for the linear layers of a model, which may be quantised."""

from pathlib import Path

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


def _layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The layers that the model lists as `adapted`."""
    return {name: layer for name, layer in model.named_modules() if name.rpartition(".")[2] in model.adapted}


def add_adapters(model: nn.Module, rank: int) -> dict[str, nn.Parameter]:
    """Freeze the model, and give it adapters. Returns their parameters."""
    model.requires_grad_(False)
    for name, layer in _layers(model).items():
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, Adapted(layer, rank))
    return {name: parameter for name, parameter in model.parameters().items() if parameter.requires_grad}


def _read_adapters(model: nn.Module, path: Path) -> dict[str, td.Array]:
    saved, layers = read_arrays(path), _layers(model)
    if saved.keys() != {f"{name}.{factor}" for name in layers for factor in ("down", "up")}:
        raise InputError(f"{path} does not hold adapters for the {len(layers)} layers of this model that take them.")
    rank = next(array for name, array in saved.items() if name.endswith(".down")).shape[:1]
    for name, layer in layers.items():
        shapes = saved[f"{name}.down"].shape, saved[f"{name}.up"].shape
        if shapes != ((*rank, layer.in_features), (layer.out_features, *rank)) or not rank:
            raise InputError(f"{path} does not hold adapters for a model of width {layer.in_features}.")
    return saved


def merge_adapters(model: nn.Module, path: Path) -> None:
    """Add saved adapters into the weights of a plain model, so that they cost nothing per token."""
    saved, layers = _read_adapters(model, path), _layers(model).items()
    merged = {f"{name}.weight": layer.weight + saved[f"{name}.up"] @ saved[f"{name}.down"] for name, layer in layers}
    model.load_state_dict(merged, strict=False)


def attach_adapters(model: nn.Module, path: Path) -> None:
    """Put saved adapters beside the weights, which may be too narrow to take them in."""
    saved = _read_adapters(model, path)
    add_adapters(model, next(len(array) for name, array in saved.items() if name.endswith(".down")))
    model.load_state_dict(saved, strict=False)
