"""Making arrays."""

from __future__ import annotations

import math
from typing import Any

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, number_kind, scalar_node, weak_kind
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, default_float, float64, int32, int64
from treadle.ir.errors import DTypeError
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, here
from treadle.ir.shapes.sizes import Symbolic, larger, plain, product
from treadle.ops.advice import explained
from treadle.ops.arguments import (
    ArrayLike,
    DTypeLike,
    Place,
    ShapeLike,
    as_choice,
    as_dtype,
    as_shape,
    as_size,
    made_on,
)
from treadle.ops.conversion import asarray
from treadle.ops.datatypes import result_type
from treadle.primitives.arithmetic import div, floor, mul, sub
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.logic import eq, le
from treadle.primitives.views import broadcast, common_shape, iota, replaced, reshape
from treadle.runtime.state import runtime

__all__ = [
    "arange",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "identity",
    "linspace",
    "logspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tri",
    "zeros",
    "zeros_like",
]


def _optional(dtype: DTypeLike, default: DType | None = None) -> Any:
    return default if dtype is None else as_dtype(dtype)


@explained
def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None
) -> Array:
    """An array filled with one value."""
    with made_on(device, stream):
        return wrap(broadcast.bind([as_node(fill_value, _optional(dtype))], as_shape("full", shape)))


@explained
def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None) -> Array:
    """An array of zeros."""
    return full(as_shape("zeros", shape), 0, _optional(dtype, default_float()), device=device, stream=stream)


@explained
def ones(shape: ShapeLike, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None) -> Array:
    """An array of ones."""
    return full(as_shape("ones", shape), 1, _optional(dtype, default_float()), device=device, stream=stream)


def empty(shape: ShapeLike, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None) -> Array:
    """The same as `zeros`, which costs nothing until it is evaluated."""
    return zeros(shape, dtype, device=device, stream=stream)


def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None
) -> Array:
    """An array of the same shape and dtype, filled with one value."""
    like = x if isinstance(x, Operand) else asarray(x)
    if runtime.gpu and device is None and stream is None and current.get().stream is None:
        device = like.device
    return full(like.shape, fill_value, _optional(dtype, like.dtype), device=device, stream=stream)


def zeros_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None) -> Array:
    """Zeros of the same shape and dtype."""
    return full_like(x, 0, dtype, device=device, stream=stream)


def ones_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None) -> Array:
    """Ones of the same shape and dtype."""
    return full_like(x, 1, dtype, device=device, stream=stream)


def empty_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Place = None, stream: Place = None) -> Array:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype, device=device, stream=stream)


def _real_number(name: str, value: Any) -> Any:
    number = value.item() if hasattr(value, "item") else plain(value)
    if not isinstance(number, int | float | Symbolic):
        raise DTypeError(f"{name} needs real numbers, but got {value!r}.{here()}")
    return number


def _ramp(count: int, start: Any, step: Any, wide: DType) -> Node:
    ramp = cast.to(iota(count), wide)
    ramp = ramp if number_kind(step) and step == 1 else mul(ramp, reshape(as_node(step, wide), ()))
    return ramp if number_kind(start) and start == 0 else add(ramp, reshape(as_node(start, wide), ()))


@explained
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float | None = 1,
    dtype: DTypeLike = None,
    *,
    device: Place = None,
    stream: Place = None,
) -> Array:
    """`start`, `start + step` and so on, up to but not including `stop`."""
    step = 1 if step is None else step
    given = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (_real_number("arange", x) for x in given)
    if any(isinstance(x, Symbolic) for x in (start, stop)) and all(
        x.is_integer() and not isinstance(source, Operand)
        for x, source in zip((start, stop, step), given)
        if isinstance(x, float)
    ):
        dtype = _optional(dtype, default_float() if any(isinstance(x, float) for x in (start, stop, step)) else int32)
        start, stop, step = (int(x) if isinstance(x, float) else x for x in (start, stop, int(step)))
        count = larger(-((start - stop) // step), 0)
        with made_on(device, stream):
            scalar_node(stop - 1, dtype if dtypes.is_integer(dtype) else int64)  # raises if it does not fit
            return wrap(cast.to(_ramp(count, start, step, int64), dtype))
    start, stop, step = (int(x) if isinstance(x, Symbolic) else x for x in (start, stop, step))
    if step == 0 or math.isnan(step) or not (math.isfinite(start) and math.isfinite(stop)):
        raise ValueError(
            f"arange needs finite ends and a step other than 0 or NaN, but got {start, stop, step}.{here()}"
        )
    is_whole = not any(isinstance(x, float) for x in (start, stop, step))
    steps = -((start - stop) // step) if is_whole else (stop - start) / step
    has_start = stop > start if step > 0 else stop < start  # even if the step is so long that `steps` is 0
    (count,) = as_shape("arange", math.ceil(min(max(steps, 1), 2**63)) if has_start else 0)
    if math.isinf(step):  # it is never taken, and 0 times it would be NaN
        step, given = 1.0, (given[0], given[1], 1.0)
    dtype = _optional(dtype, int32 if is_whole else default_float())
    ends = (start, start + (count - 1) * step) if count else ()
    for end in ends if dtypes.is_integer(dtype) else ():
        constant(end, dtype)  # raises if it does not fit
    with made_on(device, stream):
        if is_whole and (dtypes.is_integer(dtype) or all(abs(end) < 2**63 for end in ends)):
            # The results fit, so it does no harm that the arithmetic wraps.
            first, stride = ((int(x) + 2**63) % 2**64 - 2**63 for x in (start, step))
            ramp = _ramp(count, first, stride, int64)
        else:  # arrays are used as they are, so that they keep their derivatives
            origin, _, spacing = (x if isinstance(x, Operand) else float(x) for x in given)
            ramp = _ramp(count, origin, spacing, float64)
        return wrap(cast.to(ramp, dtype))


@explained
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    *,
    dtype: DTypeLike = None,
    device: Place = None,
    endpoint: bool = True,
    stream: Place = None,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`. If those are arrays, along a new first axis."""
    (num,) = as_shape("linspace", num)
    with made_on(device, stream):
        own = result_type(*(x if weak_kind(x) else asarray(x) for x in (start, stop)), 0.0)
        first, last = (as_node(x, result_type(own, float64)) for x in (start, stop))
        numbers = iota(num, len(common_shape("linspace", [first, last])))
        steps = larger(num - bool(endpoint), 1)
        # The ends may be too far apart to subtract, which their halves are not.
        half_step = div(sub(mul(last, 0.5), mul(first, 0.5)), steps)
        ramp = mul(add(mul(cast.to(numbers, first.dtype), half_step), mul(first, 0.5)), 2)
        if endpoint:
            ramp = select(eq(numbers, scalar_node(steps, int64)), last, ramp)
        ramp, dtype = select(eq(numbers, 0), first, ramp), _optional(dtype, own)
        return wrap(cast.to(floor(ramp) if dtypes.is_integer(dtype) else ramp, dtype))


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    *,
    base: ArrayLike = 10.0,
    dtype: DTypeLike = None,
    endpoint: bool = True,
) -> Array:
    """`base` to the powers that `linspace` gives."""
    own = linspace(start, stop, 0).dtype
    if not weak_kind(base):  # its axes line up with those of the ends, and not with the new one
        base = asarray(base, result_type(asarray(base), float64))
        start = asarray(start, result_type(own, float64)) + zeros(base.shape)
    exponents = linspace(start, stop, num, dtype=result_type(own, float64), endpoint=endpoint)
    return (base**exponents).astype(_optional(dtype, own))


def meshgrid(*arrays: ArrayLike, indexing: str = "xy", sparse: bool = False) -> list[Array]:
    """Each vector's elements at every point of their grid. With "xy", the first two axes are exchanged."""
    nodes, axes = list(map(as_node, arrays)), list(range(len(arrays)))
    if as_choice("meshgrid", "indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = reversed(axes[:2])
    ones = (1,) * len(nodes)
    lines = [reshape(node, replaced(ones, axis, product(node.shape))) for node, axis in zip(nodes, axes)]
    return [wrap(line if sparse else broadcast(line, common_shape("meshgrid", lines))) for line in lines]


def diagonal_numbers(rows: int, columns: int) -> Node:
    """For each element of a matrix, how far above the main diagonal it is."""
    return sub(iota(columns), iota(rows, 1))


def against_diagonal(name: str, compare: Elementwise, rows: int, columns: int, k: int) -> Node:
    """For each element of a matrix, how the number of its diagonal compares with `k`."""
    k = as_size(name, k)
    k = k if isinstance(k, Symbolic) else min(max(k, -(2**62)), 2**62)
    return compare(diagonal_numbers(rows, columns), scalar_node(k, int64))


def eye(
    rows: int,
    columns: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike = None,
    *,
    device: Place = None,
    stream: Place = None,
) -> Array:
    """A matrix with ones on the `k`th diagonal."""
    rows, columns = as_shape("eye", (rows, rows if columns is None else columns))
    with made_on(device, stream):
        return wrap(cast.to(against_diagonal("eye", eq, rows, columns, k), _optional(dtype, default_float())))


def identity(size: int, /, dtype: DTypeLike = None) -> Array:
    """A square matrix with ones on its diagonal."""
    return eye(size, dtype=dtype)


def tri(rows: int, columns: int | None = None, /, k: int = 0, dtype: DTypeLike = None) -> Array:
    """A matrix with ones on and below the `k`th diagonal."""
    rows, columns = as_shape("tri", (rows, rows if columns is None else columns))
    return wrap(cast.to(against_diagonal("tri", le, rows, columns, k), _optional(dtype, default_float())))
