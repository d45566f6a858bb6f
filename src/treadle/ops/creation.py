"""Making arrays."""

from __future__ import annotations

import math
from typing import Any

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, common_dtype, number_kind, scalar_node, weak_kind
from treadle.core.streams import stream as on
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, float32, float64, int32, int64
from treadle.ir.errors import DTypeError
from treadle.ir.leaves import constant
from treadle.ir.node import Node
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, DTypeLike, Place, ShapeLike, as_dtype, as_int, as_shape
from treadle.primitives.arithmetic import floor, mul, sub
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.logic import eq
from treadle.primitives.views import broadcast, identity, iota

__all__ = [
    "arange",
    "array",
    "asarray",
    "astype",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "result_type",
    "zeros",
    "zeros_like",
]


def _optional(dtype: DTypeLike, default: DType | None = None) -> Any:
    return default if dtype is None else as_dtype(dtype)


def asarray(value: ArrayLike, /, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """An array of this value. NumPy data is copied, and keeps its dtype."""
    with on(stream):
        node = as_node(value, _optional(dtype))
        # A function that captures an array takes it as a parameter, but would fold a bare constant in.
        return wrap(identity(node) if node.op is constant else node)


def array(value: ArrayLike, /, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """The same as `asarray`, since arrays are values."""
    return asarray(value, dtype, stream=stream)


def astype(x: ArrayLike, dtype: DTypeLike, /, *, stream: Place = None) -> Array:
    """Convert. On the way to an integer, floats are truncated and saturate, and NaN becomes 0."""
    return asarray(x, as_dtype(dtype), stream=stream)


def result_type(*operands: Any) -> DType:
    """The dtype in which these arrays, dtypes and numbers meet."""
    strong = [
        x.dtype if isinstance(x, Operand) else as_dtype(x if isinstance(x, type) else getattr(x, "dtype", x))
        for x in operands
        if not weak_kind(x)
    ]
    return common_dtype("result_type", strong, list(filter(None, map(weak_kind, operands))))


def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """An array filled with one value."""
    with on(stream):
        return wrap(broadcast.bind([as_node(fill_value, _optional(dtype))], as_shape("full", shape)))


def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """An array of zeros."""
    return full(as_shape("zeros", shape), 0, _optional(dtype, float32), stream=stream)


def ones(shape: ShapeLike, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """An array of ones."""
    return full(as_shape("ones", shape), 1, _optional(dtype, float32), stream=stream)


def empty(shape: ShapeLike, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """The same as `zeros`, which costs nothing until it is evaluated."""
    return zeros(shape, dtype, stream=stream)


def full_like(x: ArrayLike, /, fill_value: ArrayLike, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """An array of the same shape and dtype, filled with one value."""
    like = x if isinstance(x, Operand) else asarray(x)
    return full(like.shape, fill_value, _optional(dtype, like.dtype), stream=stream)


def zeros_like(x: ArrayLike, /, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """Zeros of the same shape and dtype."""
    return full_like(x, 0, dtype, stream=stream)


def ones_like(x: ArrayLike, /, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """Ones of the same shape and dtype."""
    return full_like(x, 1, dtype, stream=stream)


def empty_like(x: ArrayLike, /, dtype: DTypeLike = None, *, stream: Place = None) -> Array:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype, stream=stream)


def _number(name: str, value: Any) -> Any:
    number = value.item() if hasattr(value, "item") else value
    if not number_kind(number):
        raise DTypeError(f"{name} needs numbers, but got {value!r}.{here()}")
    return number


def _ramp(count: int, start: Any, step: Any, wide: DType) -> Node:
    ramp = cast.to(iota(count), wide)
    ramp = ramp if step == 1 else mul(ramp, scalar_node(step, wide))
    return ramp if start == 0 else add(ramp, scalar_node(start, wide))


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike = None,
    *,
    stream: Place = None,
) -> Array:
    """`start`, `start + step` and so on, up to but not including `stop`."""
    start, stop, step = (_number("arange", x) for x in ((0, start, step) if stop is None else (start, stop, step)))
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"arange needs finite numbers and a step other than 0, but got {start, stop, step}.{here()}")
    is_whole = not any(isinstance(x, float) for x in (start, stop, step))
    (count,) = as_shape(
        "arange", max(0, int(-((start - stop) // step)) if is_whole else math.ceil((stop - start) / step))
    )
    dtype = _optional(dtype, int32 if is_whole else float32)
    if count and dtypes.is_integer(dtype):
        for end in (start, start + (count - 1) * step):
            constant(end, dtype)  # raises if it does not fit
    with on(stream):
        return wrap(cast.to(_ramp(count, start, step, int64 if is_whole else float64), dtype))


def linspace(
    start: float,
    stop: float,
    /,
    num: int = 50,
    *,
    dtype: DTypeLike = None,
    endpoint: bool = True,
    stream: Place = None,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`."""
    (num,), start, stop = as_shape("linspace", num), _number("linspace", start), _number("linspace", stop)
    with on(stream):
        ramp = _ramp(num, start, (stop - start) / max(num - endpoint, 1), float64)
        if endpoint and num > 1:
            ramp = select(eq(iota(num), scalar_node(num - 1, int64)), scalar_node(stop, float64), ramp)
        dtype = _optional(dtype, float32)
        return wrap(cast.to(floor(ramp) if dtypes.is_integer(dtype) else ramp, dtype))


def diagonal_numbers(rows: int, columns: int) -> Node:
    """For each element of a matrix, how far above the main diagonal it is."""
    return sub(iota(columns), iota(rows, 1))


def eye(
    rows: int, columns: int | None = None, /, k: int = 0, dtype: DTypeLike = None, *, stream: Place = None
) -> Array:
    """A matrix with ones on the `k`th diagonal."""
    shape = as_shape("eye", (rows, rows if columns is None else columns))
    with on(stream):
        on_diagonal = eq(diagonal_numbers(*shape), scalar_node(as_int("eye", k), int64))
        return wrap(cast.to(on_diagonal, _optional(dtype, float32)))
