"""Arguments of the layers that work on the last one, two or three axes."""

from __future__ import annotations

from treadle.core.array import Array
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike
from treadle.ops.creation import asarray


def as_channels(name: str, x: ArrayLike, rank: int) -> Array:
    """An array of channels with `rank` axes each, in a batch or not."""
    x = asarray(x)
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank:]:
        raise ShapeError(
            f"{name} needs an optional batch axis, then channels, then {rank} axes that are not empty, "
            f"but got the shape {x.shape}.{here()}"
        )
    return x


def along(vector: Array, axis: int) -> Array:
    """Shaped to broadcast along an axis that is counted from the end."""
    return vector.reshape(vector.shape + (1,) * (-1 - axis))
