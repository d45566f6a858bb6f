"""Quantising the layers of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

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


class Matrix(NamedTuple):
    """One that a layer can hold quantised."""

    #: What the predicate is asked about, after the layer's own name.
    name: str
    attribute: str
    weight: ArrayLike
    #: Unless it is the weight as it is: which third of it, or "transposed".
    part: int | Literal["transposed"] | None = None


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
    converted: dict[tuple[int, Any], QuantizedArray] = {}
    changes: list[tuple[Module, str, Any]] = []
    for path, layer in model.named_modules():
        for name, attribute, weight, part in _matrices(layer):
            if predicate is not None and not predicate(f"{path}.{name}".strip("."), layer):
                continue
            is_plain = not isinstance(weight, QuantizedArray)
            if is_plain and (id(weight), part) not in converted:
                matrix = weight if part is None else weight.T if part == "transposed" else split(weight, 3)[part]
                converted[id(weight), part] = held(
                    quantized(f"{path}.{attribute}".lstrip("."), matrix, bits, group_size)
                )
            changes += [(layer, attribute, converted[id(weight), part])] if is_plain else []
            if isinstance(part, int):
                changes.append((layer, "in_proj_weight", None))
            if (is_plain or activation_bits) and not isinstance(layer, Embedding):
                changes.append((layer, "activation_bits", activation_bits))
    for change in changes:
        setattr(*change)
    return model


def _matrices(layer: Module) -> Iterable[Matrix]:
    if isinstance(layer, Linear | Embedding):
        return [Matrix("", "weight", layer.weight)]
    if not isinstance(layer, MultiheadAttention):
        return layer._matrices() if hasattr(layer, "_matrices") else ()  # as a model from ONNX has
    if layer.in_proj_weight is None:
        return [Matrix("", name, getattr(layer, name)) for name in _PROJECTIONS]
    return [Matrix("", name, layer.in_proj_weight, third) for third, name in enumerate(_PROJECTIONS)]
