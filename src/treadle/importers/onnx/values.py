"""The values of a graph.

A tensor is an `Array`, or a NumPy array if it is *known* before the program runs: a small constant, or arithmetic on
shapes. Under dynamic sizes a known tensor holds Treadle's sizes as objects, and stands for int64. A sequence is a list,
and an operand that is left out is None.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import helper

import treadle as td
from treadle.importers.common import Unsupported
from treadle.ir.dtypes import KIND, DType, canonical
from treadle.ir.graph.node import NDArray

#: A larger tensor is never known, and arithmetic on shapes that would make one is done on arrays.
MAX_KNOWN = 256

# What a rule's operand may be annotated as, to get it in that form. Any other gets arrays.
#: Python's numbers or sizes. Outside `jit` they may be computed. An attribute of the same name gives them too.
Ints: TypeAlias = Any
Floats: TypeAlias = Any
Int: TypeAlias = Any
Float: TypeAlias = Any
#: A known tensor, for a rule that needs its dtype or its shape as well as its numbers.
Known: TypeAlias = Any
#: The value as it is, which may be known.
Raw: TypeAlias = Any


def is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def known_sizes(sizes: Any) -> NDArray:
    """A size, or a sequence of them, as a known tensor. `np.array` would ask each for its value, and so fix it."""
    is_vector = isinstance(sizes, list | tuple)
    objects = np.fromiter(sizes if is_vector else [sizes], object)
    return known_tensor(objects if is_vector else objects.reshape(()))


def known_tensor(x: NDArray) -> NDArray:
    """It holds objects only if some are dynamic sizes."""
    is_plain = x.dtype == object and all(isinstance(size, int | np.integer) for size in x.flat)
    return x.astype(np.int64) if is_plain else x


def dtype_of(value: Any) -> DType:
    return td.int64 if value.dtype == object else canonical(value.dtype)


def as_array(value: Any) -> Any:
    """A scalar becomes a literal, which the compiler can see."""
    if isinstance(value, list):
        return list(map(as_array, value))
    if not is_known(value):
        return value
    if value.dtype == object:
        return td.asarray(value.tolist(), td.int64)
    return td.full(value.shape, value.item(), value.dtype) if value.size == 1 else td.asarray(value)


def as_known(value: Any) -> Any:
    return value if value is None or is_known(value) else value.numpy()


def as_numbers(value: Any) -> list[Any] | None:
    return None if value is None else as_known(value).ravel().tolist()


def as_number(value: Any) -> Any:
    return None if value is None else (as_numbers(value) or [None])[0]


def slices(shape: Sequence[int], starts: Any, ends: Any, axes: Any, steps: Any) -> tuple[slice, ...]:
    """The index for Slice's operands. An end that is out of reach is left open, which puts no guard on a size."""
    index = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        is_open = type(end) is int and (end >= 2**31 - 1 if step > 0 else end <= 1 - 2**31)
        if step < 0 and type(start) is int:  # ONNX moves such a start to the nearest element
            start = -1 if start >= 2**31 - 1 else 0 if start < -shape[axis] else start
        index[axis] = slice(start, None if is_open else end, step)
    return tuple(index)


def dtype_for(code: int) -> DType:
    """Treadle's dtype for a `TensorProto.DataType`."""
    try:
        dtype = helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise Unsupported(f"the data type {code}") from None
    if dtype not in KIND:
        raise Unsupported(f"the data type {helper.tensor_dtype_to_string(code).removeprefix('TensorProto.')}")
    return canonical(dtype)


CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "Ints": as_numbers,
    "Floats": as_numbers,
    "Int": as_number,
    "Float": as_number,
    "Known": as_known,
    "Raw": lambda value: value,
}
