"""Arguments of the layers that work on the last one, two or three axes."""

from __future__ import annotations

from typing import Any

from treadle.core.array import Array
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, as_ints
from treadle.ops.creation import asarray


def per_axis(name: str, role: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One integer for all the axes, or one for each."""
    numbers = as_ints(name, value)
    if len(numbers) not in (1, rank) or min(numbers) < least:
        raise ValueError(
            f"{name} needs {role} of at least {least}, for all or each of {rank} axes, but got {value}.{here()}",
        )
    return numbers * (rank // len(numbers))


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
