"""Writing saved values into refs, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle import tree
from treadle.core.array import Array, wrap
from treadle.core.convert import as_written
from treadle.core.ref import Ref
from treadle.core.writes import commit
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops.conversion import asarray, from_dlpack
from treadle.ops.quantization import PARTS, QuantizedArray, parts_of


class IncompatibleKeys(NamedTuple):
    """The names that `load_state_dict` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_refs(owner: str, refs: Mapping[str, Ref], state: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    """Write values into refs by name, after checking all of them."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict needs a dict of arrays, but got {type(state).__name__}. "
            f"Pass what state_dict() or td.load(path) gives.{here()}"
        )
    missing, unexpected = sorted(refs.keys() - state.keys()), sorted(state.keys() - refs.keys())
    if strict and (missing or unexpected):
        raise StateKeyError(
            f"The state does not fit {owner}: it lacks {missing}, and has {unexpected} too many. "
            f"It must be flat, with the names that state_dict() gives.{here()}"
        )
    values = {name: checked_value(name, ref, state[name]) for name, ref in refs.items() if name in state}
    commit([refs[name]._cell for name in values], list(values.values()))
    return IncompatibleKeys(missing, unexpected)


def with_quantized(state: Mapping[str, Array], own: Mapping[str, QuantizedArray]) -> dict[str, Any]:
    """The state, with the two arrays of each of a module's `own` quantised weights as one value."""
    owners = {f"{name}.{part}": name for name in own for part in PARTS}
    names = dict.fromkeys(owners.get(name, name) for name in state)
    return {name: tree.map(asarray, own[name]) if name in own else state[name] for name in names}


def without_quantized(state: Mapping[str, Any], own: Mapping[str, QuantizedArray]) -> Mapping[str, Any]:
    """The reverse of `with_quantized`, for a state whose weights are quantised just as the module's own are."""
    if not isinstance(state, Mapping):
        return state
    flat = dict(state)
    for name in own.keys() & state.keys():
        value, wanted = flat.pop(name), own[name]
        if not isinstance(value, QuantizedArray):
            raise DTypeError(f"{name} is quantised, but its value is not. Load first, and then quantise.{here()}")
        if (value.shape, value.bits, value.group_size) != (wanted.shape, wanted.bits, wanted.group_size):
            raise ShapeError(f"{name} is a {wanted}, but got a {value}.{here()}")
        flat |= {f"{name}.{part}": wrap(node) for part, node in zip(PARTS, parts_of(value))}
    return flat


def other_scales(refs: Mapping[str, Ref], flat: Mapping[str, Any], own: Mapping[str, QuantizedArray]) -> list[str]:
    """The names of the scales whose dtype is not that of their ref. Converting them would change the weights."""
    return [x for name in own if (x := f"{name}.scales") in flat and asarray(flat[x]).dtype is not refs[x].dtype]


def checked_value(name: str, ref: Ref, value: Any) -> Node:
    if isinstance(value, QuantizedArray):
        raise DTypeError(
            f"{name} is not quantised, but its value is. Call nn.quantize first, or assign the value to the layer's "
            f"attribute, or td.dequantize it.{here()}"
        )
    if hasattr(value, "detach"):  # a PyTorch tensor, which gives NumPy neither a parameter nor bfloat16
        value = from_dlpack(value.detach(), copy=True)
    node = as_written(value, ref.dtype)
    if node.shape != ref.shape:
        raise ShapeError(f"{name} has the shape {ref.shape}, but got a value of shape {node.shape}.{here()}")
    return node


class StateKeyError(KeyError, ValueError):
    """The names in a state are not those that were expected."""

    __str__ = ValueError.__str__
