"""Other libraries' arrays whose memory is not their value: lazy views, masks and booleans with stray bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import NDArray
from treadle.ir.scope import here

#: PyTorch's lazy views: the method that detects each, and the method that materialises it.
_LAZY_VIEWS = {"is_conj": "resolve_conj", "is_neg": "resolve_neg", "_is_zerotensor": "clone"}


def _pending(value: Any) -> list[str]:
    return [resolve for test, resolve in _LAZY_VIEWS.items() if hasattr(type(value), test) and getattr(value, test)()]


def is_lazy_view(value: Any) -> bool:
    return bool(_pending(value))


def resolved(value: Any) -> Any:
    """The array itself, or a copy if it is a lazy view."""
    for resolve in _pending(value):
        value = getattr(value, resolve)()
    return value


def to_numpy(value: Any) -> NDArray:
    """The value of something that has `__array__`."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.generic):
        return np.asarray(value)
    array = np.asanyarray(resolved(value))
    if isinstance(array, np.ma.MaskedArray) and (array is value or np.ma.is_masked(array)):
        raise DTypeError(
            f"An array has no mask, but got a MaskedArray. Say what the masked elements are, with filled.{here()}"
        )
    return np.asarray(array)


def has_stray_bits(array: NDArray) -> bool:
    """Whether it has booleans other than 0 and 1, as a view of bytes may. Generated code takes only those two."""
    return array.dtype.kind == "b" and bool(array.view(np.uint8).max(initial=0) > 1)
