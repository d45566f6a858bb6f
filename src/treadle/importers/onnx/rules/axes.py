"""Working along one axis, as many rules do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import treadle as td
from treadle.ir.shapes.sizes import same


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
    if mode == "constant":  # a crop may reach into the other end's padding
        return _cropped(_extended(x, widths, constant_values=value), widths)
    return _extended(_cropped(x, widths), widths, mode=mode)


def _extended(x: td.Array, widths: Sequence[tuple[int, int]], **options: Any) -> td.Array:
    widths = [(0 if before < 0 else before, 0 if after < 0 else after) for before, after in widths]
    return x if all(same(width, 0) for pair in widths for width in pair) else td.pad(x, widths, **options)


def _cropped(x: td.Array, widths: Sequence[tuple[int, int]]) -> td.Array:
    return x[tuple(slice(-before if before < 0 else None, after if after < 0 else None) for before, after in widths)]
