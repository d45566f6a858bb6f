"""Vectors in three dimensions."""

from __future__ import annotations

from treadle.core.array import Array, wrap
from treadle.core.convert import promote
from treadle.ir import dtypes
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, as_axis, require_kind, sizes_of
from treadle.ops.shapes import moveaxis, stack
from treadle.primitives.views import broadcast_shapes

__all__ = ["cross"]


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three elements along `axis`. The other axes broadcast."""
    first, second = promote("cross", (x1, x2))
    require_kind("cross", "iufc", first.dtype)
    wide = dtypes.accumulator(first.dtype)
    a, b = (moveaxis(wrap(x).astype(wide), as_axis("cross", axis, x), -1) for x in (first, second))
    if sizes_of(a)[-1] != 3 or sizes_of(b)[-1] != 3 or broadcast_shapes(sizes_of(a), sizes_of(b)) is None:
        raise ShapeError(
            f"cross needs shapes that broadcast and have the size 3 along axis {axis}, but got {first.shape} and "
            f"{second.shape}.{here()}"
        )
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis).astype(first.dtype)
