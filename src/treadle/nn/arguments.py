"""Checking and shaping what layers are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from treadle.core.array import Array
from treadle.ir.dtypes import DType, is_narrow
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, require_kind, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.precision import autocast_dtype
from treadle.ops.reductions import widened

F = TypeVar("F", bound=Callable[..., Any])


def as_real(name: str, x: ArrayLike) -> Array:
    """`x` as an array, refusing a complex one, for which the result would be meaningless."""
    x = asarray(x)
    require_kind(name, "biuf", x.dtype)
    return x


def widened_real(name: str, x: ArrayLike) -> tuple[Array, DType]:
    """`x` as real floats of at least 32 bits, and the dtype to give the result."""
    x, dtype = widened(name, x)
    require_kind(name, "f", dtype)
    return x, dtype


def widened_prediction(name: str, x: ArrayLike) -> tuple[Array, DType]:
    """As `widened_real`, for a loss. Under `autocast` that stays in float32."""
    x, dtype = widened_real(name, x)
    return x, x.dtype if is_narrow(dtype) and autocast_dtype() is not None else dtype


def as_channels(name: str, x: ArrayLike, rank: int) -> Array:
    """An array of channels with `rank` axes each, in a batch or not."""
    x = asarray(x)
    if x.ndim - rank not in (1, 2) or 0 in sizes_of(x)[-rank:]:
        raise ShapeError(
            f"{name} needs an optional batch axis, then channels, then {rank} axes that are not empty, "
            f"but got the shape {x.shape}.{here()}"
        )
    return x


def along(vector: Array, axis: int) -> Array:
    """The vector, shaped to broadcast along an axis that is counted from the end."""
    return vector.reshape(vector.shape + (1,) * (-1 - axis))


def named(function: F, name: str) -> F:
    """Name one of the functions that a factory makes for each rank."""
    function.__name__ = function.__qualname__ = name
    return function
