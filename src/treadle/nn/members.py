"""Finding the modules and refs in an attribute, and noting what a trace sees of it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from treadle import tree
from treadle.core.array import Array
from treadle.core.ref import Ref
from treadle.ir.observations import Observations
from treadle.ops.quantization import PARTS, QuantizedArray

#: A longer list or dict is not followed unless it holds members, since each call would go through it.
_MAX_FOLLOWED_ITEMS = 256


def found_in(name: str, value: Any, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """The value if it is of one of the kinds, or else those in its lists, tuples and dicts, with dotted names."""
    if isinstance(value, kinds):
        yield name, value
    elif isinstance(value, QuantizedArray):
        yield from found_in(name, dict(zip(PARTS, tree.leaves(value))), kinds)
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from found_in(f"{name}.{key}", item, kinds)


def is_held(weights: QuantizedArray) -> bool:
    return all(isinstance(part, Ref) for part in tree.leaves(weights))


def held(weights: QuantizedArray) -> QuantizedArray:
    """The weights as a module keeps them: in refs, which are among its buffers."""
    return weights if is_held(weights) else tree.map(Ref, weights)


def observe_contents(observations: Observations, value: Any, members: tuple[type, ...]) -> None:
    """Note whatever can be changed in place: the items of lists and dicts at any depth, and arrays."""
    if isinstance(value, Array):
        observations.note((id(value),), partial(getattr, value, "_node"))
    if not isinstance(value, list | tuple | dict):
        return
    if len(value) > _MAX_FOLLOWED_ITEMS and not any(found_in("", value, members)):
        return
    if not isinstance(value, tuple):
        if isinstance(value, dict):
            observations.note((id(value), "keys", None), partial(tuple, value))
        if not observations.note((id(value),), partial(tuple, value.values() if isinstance(value, dict) else value)):
            return  # it has been seen, or holds itself
    for item in value.values() if isinstance(value, dict) else value:
        observe_contents(observations, item, members)
