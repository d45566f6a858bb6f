"""Keys for Python values, which are equal only where the values would be traced alike."""

from __future__ import annotations

from typing import Any

import numpy as np


class Identity:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def value_key(value: Any) -> Any:
    """A hashable key that tells apart 1, 1.0 and True, and 0.0 and -0.0. Unhashable values are keyed by identity."""
    if isinstance(value, dict):
        return type(value), value_key(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(value_key, value))
    if isinstance(value, set | frozenset):
        return type(value), frozenset(map(value_key, value))
    if isinstance(value, float | complex | np.inexact | range):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    is_array = hasattr(value, "__array__") and not isinstance(value, np.generic)  # whose == gives no bool
    return Identity(value) if is_array else (type(value), value)
