"""Checking the shape, the dtype and the parameters of a draw."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from treadle.core.array import Array
from treadle.core.convert import number_kind, weak_kind
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, uint32
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.ops.advice import explained
from treadle.ops.arguments import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
    as_dtype,
    as_shape,
    require_kind,
    sizes_of,
)
from treadle.ops.conversion import asarray
from treadle.primitives.views import broadcast_shapes

P = ParamSpec("P")


def keyed_by_name(function: Callable[P, Array]) -> Callable[P, Array]:
    """Refuses a key in the first place, where JAX has it. Here it would pass for a shape, or for two items."""
    name, first, checked = function.__name__, function.__code__.co_varnames[0], explained(function)

    @functools.wraps(function)
    def draw(*args: P.args, **options: P.kwargs) -> Array:
        if args and "key" not in options and type(x := args[0]) is Array and (x.dtype, sizes_of(x)) == (uint32, (2,)):
            raise TypeError(f"{name} takes the key by name, and not first: {name}({first}, key=key).{here()}")
        return checked(*args, **options)

    return draw


def require_shape_first(name: str, shape: Any, low: Any, high: Any) -> None:
    """Refuses NumPy's order, `(low, high, size)`, where the first two make a range and the last two do not."""
    is_range = number_kind(shape) and number_kind(low) and shape < low
    if is_range and (isinstance(high, tuple) or (number_kind(high) and high <= low)):
        raise ValueError(
            f"{name} takes the shape first, but got the shape {shape}, low={low} and high={high}. "
            f"Write {name}(shape, low, high), with a tuple for the shape.{here()}"
        )


def draw_shape(name: str, shape: ShapeLike | None, *parameters: Array) -> tuple[int, ...]:
    """The shape of a draw, to which its parameters must broadcast. None and `()` stand for their own."""
    if isinstance(shape, float):
        raise DTypeError(f"{name} takes the shape first, but got {shape}. Write {name}(shape, ...).{here()}")
    sizes = () if shape is None else as_shape(name, shape)
    common: Any = sizes
    for parameter in parameters:
        common = broadcast_shapes(common, sizes_of(parameter))
        if common is None or (sizes and common != sizes):
            target = f"to the shape {sizes}" if sizes else "together"
            found = " and ".join(str(x.shape) for x in parameters)
            raise ShapeError(f"{name} needs parameters that broadcast {target}, but got {found}.{here()}")
    return sizes or common


def as_parameter(name: str, x: ArrayLike, dtype: DType) -> Array:
    """A parameter of a distribution. Python numbers go straight to the dtype."""
    if weak_kind(x) in (None, "c") and not isinstance(x, list | tuple):
        require_kind(name, "biuf", asarray(x).dtype)
    return asarray(x, dtype)


def draw_dtype(name: str, dtype: DTypeLike, kinds: str, description: str) -> DType:
    """The checked dtype of a draw. None stands for the default dtype of the first of the `kinds`."""
    chosen = dtypes.DEFAULT[kinds[0]] if dtype is None else as_dtype(dtype)
    if dtypes.KIND[chosen] not in kinds:
        raise DTypeError(f"{name} needs {description} dtype, but got {chosen}.{here()}")
    return chosen
