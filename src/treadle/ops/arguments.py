"""Checking the shapes, axes and dtypes that users pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from treadle.core import streams
from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node
from treadle.core.warning import warn
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import AxisError, DTypeError, ShapeError, TraceError
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, here
from treadle.ir.shapes.sizes import Symbolic, plain, simplest
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import wrong_kind
from treadle.runtime.stream import Device, Stream

#: An `Array`, a `Ref`, a NumPy array, a Python number or nested lists of them.
ArrayLike: TypeAlias = Any
DTypeLike: TypeAlias = Any
Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]
Place: TypeAlias = Stream | Device | None

_MAX_ELEMENTS = 2**60
#: Advice for a function that is given a second array where its axis belongs.
_FOR_TWO_ARRAYS = {
    "max": " For the larger of two arrays, use td.maximum.",
    "min": " For the smaller of two arrays, use td.minimum.",
    "concatenate": " Pass the arrays as one list.",
    "stack": " Pass the arrays as one list.",
}
_FOR_BOOLEANS = {
    "in_axes": "Write the axis to map over, and None for an argument that all lanes share.",
    "out_axes": "Write the axis of the lanes, and None for a result that they all share.",
    "argnums": "List the numbers of the arguments, and pass has_aux by its name.",
    "static_argnums": "List the numbers of the static arguments, and no others.",
    "nondiff_argnums": "List the numbers of the arguments that have no derivative, and no others.",
}


def as_int(name: str, value: Any) -> int:
    try:
        return operator.index(value if type(value) is int else plain(value))
    except TraceError:
        raise
    except TypeError:
        if hasattr(value, "shape") and not isinstance(value, float):
            found = f"an array of {value.dtype} and the shape {value.shape}.{_FOR_TWO_ARRAYS.get(name, '')}"
        else:
            found = f"{value!r}." + (" For a whole quotient, use //." if isinstance(value, float) else "")
        raise DTypeError(f"{name} needs an integer, but got {found}{here()}") from None


def as_position(name: str, value: Any) -> int:
    """The number of an axis or of an argument. A boolean counts as 0 or 1, but was hardly meant so."""
    if type(value) is bool:
        advice = _FOR_BOOLEANS.get(name, "Write the number, and pass a flag by its name.")
        warn(f"{name} got the boolean {value} for a position, and takes it as {value:d}. {advice}")
    return as_int(name, value)


def as_size(name: str, value: Any) -> int:
    """As `as_int`, but a dynamic size stays one. See `sizes_of`."""
    if not isinstance(value, Symbolic):
        return as_int(name, value)
    if value.shape_env and not value.is_live:
        raise value.shape_env.leak(value)
    return simplest(plain(value))  # type: ignore[return-value]


def as_ints(name: str, values: Any, each: Callable[[str, Any], int] = as_int) -> tuple[int, ...]:
    is_many = isinstance(values, Iterable) and getattr(values, "ndim", 1) == 1
    return tuple([each(name, value) for value in (values if is_many else [values])])


def as_shape(name: str, shape: ShapeLike) -> tuple[int, ...]:
    sizes = as_ints(name, shape, as_size)
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{name} needs sizes that are not negative, but got {sizes}.{here()}")
    if math.prod(size for size in sizes if isinstance(size, int) and size) > _MAX_ELEMENTS:
        raise MemoryError(f"{name} cannot make an array as large as {sizes}.{here()}")
    return sizes


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        return dtypes.canonical(dtype)
    except DTypeError as error:
        advice = " A shape is one argument, as in td.zeros((2, 3))." if isinstance(dtype, int) else ""
        raise DTypeError(f"{error}{advice}{here()}") from None


def as_axis(name: str, axis: Any, x: Node, extra: int = 0) -> int:
    """An axis of `x`, or of `x` with `extra` more, counted from the front."""
    number, rank = axis if type(axis) is int else as_position(name, axis), len(x.shape) + extra
    if not -rank <= number < rank:
        raise AxisError(f"{name} got axis {number}, which an array of shape {x.shape} does not have.{here()}")
    return number % rank


def as_axes(name: str, axes: Axes, x: Node, extra: int = 0) -> tuple[int, ...]:
    """As `as_axis` for each. None means all."""
    if axes is None:
        return tuple(range(len(x.shape)))
    numbers = tuple([as_axis(name, axis, x, extra) for axis in as_ints(name, axes, as_position)])
    if len(set(numbers)) != len(numbers):
        raise AxisError(f"{name} got the same axis twice in {axes}, for the shape {x.shape}.{here()}")
    return numbers


def as_choice(name: str, option: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} needs {option} to be one of {tuple(choices)}, but got {value!r}.{here()}")
    return value


def require_kind(name: str, kinds: str, dtype: DType) -> None:
    """Refuse a dtype in the name of the function that the user called, before some op inside it does."""
    if dtypes.KIND[dtype] not in kinds:
        raise DTypeError(wrong_kind(name, kinds, str(dtype), dtype) + here())


def require_order(name: str, dtype: DType) -> None:
    if dtypes.is_complex(dtype):
        raise DTypeError(f"{name} needs values that have an order, but got {dtype}. Use abs or real.{here()}")


def refusal(is_unusable: ArrayLike, message: str) -> Array:
    """A zero to add to a result. Computing it raises ValueError if `is_unusable` holds."""
    return wrap(in_range(as_node(is_unusable, dtypes.int64), 0, 0, "value", message))


def placed(device: Place, stream: Place = None) -> AbstractContextManager[None]:
    """A context for the `device=` and `stream=` options. Naming the present stream's device keeps that stream."""
    if device is None:
        return streams.stream(stream)
    named, present = streams.as_stream(device), current.get().stream
    if stream is None:
        return streams.stream(present if present and present.device == device else named)
    if streams.as_stream(stream).device != named.device:
        raise ValueError(f"device={device} and stream={stream} name different devices.{here()}")
    return streams.stream(stream)


def made_on(device: Place, stream: Place = None) -> AbstractContextManager[None]:
    """As `placed`, for a new array, which belongs to the default device unless it is told otherwise."""
    is_defaulted = device is None and stream is None and streams.default_device() == streams.gpu
    return placed(streams.gpu if is_defaulted else device, stream)


def sizes_of(x: Node | Operand) -> tuple[int, ...]:
    """The shape, for the library's own use. Comparing its sizes leaves guards, even under `guards=False`."""
    return x._sizes if isinstance(x, Operand) else x.shape  # type: ignore[return-value]


def count_of(x: Operand) -> int:
    """The number of elements, as `sizes_of` would have it."""
    return math.prod(sizes_of(x))
