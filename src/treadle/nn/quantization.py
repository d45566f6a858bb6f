"""Quantising the layers of a model."""

from __future__ import annotations

from collections.abc import Callable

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
    weights stay tied, and those that are already quantised stay as they are. If anything fails, nothing has changed.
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
    weights = [(name, layer, *pair) for name, layer in layers.items() for pair in _weights(layer).items()]
    converted: dict[int, QuantizedArray] = {}
    for name, _, attribute, weight in weights:
        if id(weight) not in converted and not isinstance(weight, QuantizedArray):
            converted[id(weight)] = held(quantized(f"{name}.{attribute}".lstrip("."), weight, bits, group_size))
    for _, layer, attribute, weight in weights:
        setattr(layer, attribute, converted.get(id(weight), weight))
    for layer in layers.values():
        if isinstance(layer, MultiheadAttention):
            layer.in_proj_weight = None
        if not isinstance(layer, Embedding):
            layer.activation_bits = activation_bits
    return model


def _weights(layer: Linear | Embedding | MultiheadAttention) -> dict[str, ArrayLike]:
    """The matrices to quantise, by the attribute that each will be."""
    if not isinstance(layer, MultiheadAttention):
        return {"weight": layer.weight}
    if layer.in_proj_weight is None:
        return {name: getattr(layer, name) for name in _PROJECTIONS}
    return dict(zip(_PROJECTIONS, split(layer.in_proj_weight, 3)))
