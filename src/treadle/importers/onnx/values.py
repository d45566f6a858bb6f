"""The values of a graph.

A tensor is an `Array`, or a NumPy array if it is *known* before the program runs: a small constant, or arithmetic on
shapes. Under dynamic sizes a known tensor holds Treadle's sizes as objects, and stands for int64. A sequence is a list,
and an operand that is left out is None.
"""

from __future__ import annotations

from collections.abc import Callable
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
#: The value as it is, which may be known.
Raw: TypeAlias = Any


def is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def known_sizes(sizes: Any) -> NDArray:
    """Sizes, in nested lists or in an array of objects, as a known tensor."""
    objects = np.array(sizes, object)
    return objects.astype(np.int64) if all(isinstance(x, int | np.integer) for x in objects.flat) else objects


def as_array(value: Any) -> Any:
    """A scalar becomes a literal, which the compiler can see."""
    if isinstance(value, list):
        return list(map(as_array, value))
    if not is_known(value):
        return value
    if value.dtype == object:
        return td.asarray(value.tolist(), td.int64)
    return td.full(value.shape, value.item(), value.dtype) if value.size == 1 else td.asarray(value)


def as_numbers(value: Any) -> list[Any] | None:
    return None if value is None else np.ravel(value if is_known(value) else value.numpy()).tolist()


def as_number(value: Any) -> Any:
    return None if value is None else (as_numbers(value) or [None])[0]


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
    "Raw": lambda value: value,
}
