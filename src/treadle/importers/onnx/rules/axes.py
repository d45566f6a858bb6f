"""Working along one axis, as many rules do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import treadle as td


def at(x: Any, axis: int, index: Any) -> Any:
    """`x[:, ..., index]`, with the index on this axis."""
    return x[(*[slice(None)] * range(x.ndim)[axis], index)]


def along(vector: td.Array, axis: int, ndim: int) -> td.Array:
    """A vector, shaped to broadcast along this axis of so many."""
    return vector.reshape(vector.size, *[1] * (ndim - 1 - range(ndim)[axis]))


def positions(size: int, axis: int = 0, ndim: int = 1) -> td.Array:
    """0, 1, 2 and so on, along this axis of so many."""
    return along(td.arange(size, dtype=td.int64), axis, ndim)


def padded(x: td.Array, widths: Sequence[tuple[int, int]], mode: Any = "constant", value: Any = 0) -> td.Array:
    """`x` with its last axes extended by `(before, after)`. A negative width crops."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            x = at(x, axis, slice(-before if before < 0 else None, after if after < 0 else None))
    widths = [(0 if before < 0 else before, 0 if after < 0 else after) for before, after in widths]
    if all(type(width) is int and width == 0 for pair in widths for width in pair):
        return x
    return td.pad(x, widths, constant_values=value) if mode == "constant" else td.pad(x, widths, mode)
