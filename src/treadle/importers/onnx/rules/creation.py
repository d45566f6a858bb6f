"""Constants, ranges and other tensors that are made from nothing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.axes import positions
from treadle.importers.onnx.rules.registry import rule
from treadle.importers.onnx.values import Int, Ints, Known, dtype_of
from treadle.ir.dtypes import accumulator, is_float
from treadle.ir.shapes.sizes import larger


@rule("Constant")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    floats, ints = value_floats if value_float is None else value_float, value_ints if value_int is None else value_int
    return value if value is not None else np.array(ints, np.int64) if floats is None else np.array(floats, np.float32)


@rule("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: Any = None) -> td.Array:
    return td.zeros(shape, td.float32) if value is None else td.full(shape, value.item(), value.dtype)


@rule("Range")
def _range(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> td.Array:
    """The limit may have another dtype, and a dynamic size stays one in a range of floats that are whole."""
    dtype, first, step = dtype_of(start), start.item(), delta.item()
    end = (limit if limit.dtype == object else limit.astype(dtype)).item()
    if not is_float(dtype):
        return (td.arange(larger(-((first - end) // step), 0), dtype=td.int64) * step + first).astype(dtype)
    if limit.dtype == object and first.is_integer() and step.is_integer():
        count = larger(-((int(first) - end) // int(step)), 0)
    else:
        count = max(math.ceil((float(end) - first) / step), 0)
    return (td.arange(count, dtype=accumulator(dtype) if stash_type == 1 else td.float64) * step + first).astype(dtype)


@rule("EyeLike")
def _eye_like(x: td.Array, *, dtype: Any = None, k: int = 0) -> td.Array:
    return td.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype)


@rule("OneHot")
def _one_hot(indices: td.Array, depth: Int, values: td.Array, *, axis: int = -1) -> td.Array:
    depth = int(depth) if isinstance(depth, float) else depth
    labels = td.expand_dims(indices.astype(td.int64), axis)
    is_hot = td.where(labels < 0, labels + depth, labels) == positions(depth, axis, labels.ndim)
    return td.where(is_hot, values[1], values[0])
