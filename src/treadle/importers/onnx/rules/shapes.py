"""Constants, shapes and views."""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Ints, known_sizes

rules(
    {
        "Identity": lambda x: x,
        "Shape": lambda x, *, start=0, end=None: known_sizes(x.shape[start:end]),
        "Size": lambda x: known_sizes(x.size),
        "Transpose": lambda x, *, perm=None: td.transpose(x, perm),
        "Concat": lambda *parts, axis: td.concat(parts, axis),
    }
)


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


@rule("Reshape")
def _reshape(x: td.Array, shape: Ints, *, allowzero: int = 0) -> td.Array:
    return x.reshape([x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(shape)])


@rule("Unsqueeze")
def _unsqueeze(x: td.Array, axes: Ints) -> td.Array:
    return td.expand_dims(x, tuple(axes))


@rule("Squeeze")
def _squeeze(x: td.Array, axes: Ints = None) -> td.Array:
    return x.squeeze(axes)


@rule("Expand")
def _expand(x: td.Array, shape: Ints) -> td.Array:
    return td.broadcast_to(x, td.broadcast_shapes(x.shape, tuple(shape)))


@rule("Slice")
def _slice(x: td.Array, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> td.Array:
    """An end that is out of reach is left open, which puts no guard on a dynamic size."""
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        is_open = type(end) is int and (end >= 2**31 - 1 if step > 0 else end <= 1 - 2**31)
        index[axis] = slice(start, None if is_open else end, step)
    return x[tuple(index)]
