"""Quantising the layers of a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.errors import TraceError
from treadle.ir.scope import current, here
from treadle.nn.layers import Embedding, Linear, require_activation_bits
from treadle.nn.members import held
from treadle.nn.module import Module
from treadle.nn.multihead import MultiheadAttention
from treadle.ops.arguments import ArrayLike
from treadle.ops.quantization import QuantizedArray, checked_options, quantized
from treadle.ops.shapes import split

__all__ = ["quantize"]

_PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def quantize(
    model: Module,
    *,
    bits: int = 8,
    group_size: int = 32,
    activation_bits: int | None = None,
    predicate: Callable[[str, Module], bool] | None = None,
) -> Module:
    """Quantise the weights of each `Linear`, `Embedding` and `MultiheadAttention` in place, and give the model back.

    With a `predicate(name, layer)`, only the layers for which it is true. `activation_bits` is as in `linear`. Tied
    weights stay tied among those layers, and quantised ones stay as they are. If anything fails, nothing has changed.
    """
    if not isinstance(model, Module):
        raise TypeError(f"nn.quantize needs a Module, but got {type(model).__name__}. Try td.quantize.{here()}")
    if current.get().trace is not None:
        raise TraceError(f"nn.quantize cannot convert a module inside a transform. Call it beforehand.{here()}")
    bits, group_size = checked_options(bits, group_size)
    require_activation_bits("quantize", activation_bits)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | Embedding | MultiheadAttention) and (predicate is None or predicate(name, layer))
    }
    converted: dict[tuple[int, int | None], QuantizedArray] = {}
    changes: list[tuple[Module, str, Any]] = []
    for name, layer in layers.items():
        plain = {key: pair for key, pair in _weights(layer).items() if not isinstance(pair[0], QuantizedArray)}
        for attribute, (weight, third) in plain.items():
            if (key := (id(weight), third)) not in converted:
                matrix = weight if third is None else split(weight, 3)[third]
                converted[key] = held(quantized(f"{name}.{attribute}".lstrip("."), matrix, bits, group_size))
            changes.append((layer, attribute, converted[key]))
        if isinstance(layer, MultiheadAttention):
            changes.append((layer, "in_proj_weight", None))
        if (plain or activation_bits) and not isinstance(layer, Embedding):
            changes.append((layer, "activation_bits", activation_bits))
    for change in changes:
        setattr(*change)
    return model


def _weights(layer: Linear | Embedding | MultiheadAttention) -> dict[str, tuple[ArrayLike, int | None]]:
    """The matrices to quantise, by the attribute that each will be: a weight, and which third of it, if not all."""
    if not isinstance(layer, MultiheadAttention):
        return {"weight": (layer.weight, None)}
    if layer.in_proj_weight is None:
        return {name: (getattr(layer, name), None) for name in _PROJECTIONS}
    return {name: (layer.in_proj_weight, third) for third, name in enumerate(_PROJECTIONS)}
