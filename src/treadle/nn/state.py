"""Writing saved values into refs, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.core.convert import as_written
from treadle.core.ref import Ref
from treadle.core.writes import commit
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops.conversion import from_dlpack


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


def checked_value(name: str, ref: Ref, value: Any) -> Node:
    if hasattr(value, "detach"):  # a PyTorch tensor, which gives NumPy neither a parameter nor bfloat16
        value = from_dlpack(value.detach(), copy=True)
    node = as_written(value, ref.dtype)
    if node.shape != ref.shape:
        raise ShapeError(f"{name} has the shape {ref.shape}, but got a value of shape {node.shape}.{here()}")
    return node


class StateKeyError(KeyError, ValueError):
    """The names in a state are not those that were expected."""

    __str__ = ValueError.__str__
