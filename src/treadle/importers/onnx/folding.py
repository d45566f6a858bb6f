"""Arithmetic on known tensors, in NumPy. It is how a shape stays a shape, with its dynamic sizes, under `jit`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.importers.onnx.values import MAX_KNOWN, is_known, known_sizes
from treadle.ir.graph.node import NDArray


def _sliced(x: NDArray, starts: NDArray, ends: NDArray, axes: Any = None, steps: Any = None) -> NDArray:
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts, ends)):
        index[n if axes is None else axes[n]] = slice(start, end, None if steps is None else steps[n])
    return x[tuple(index)]


def _reshaped(x: NDArray, shape: NDArray, allowzero: int = 0) -> NDArray:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _quotient(x: NDArray, y: NDArray) -> Any:
    """Integers round towards zero."""
    if x.dtype.kind in "fV":
        return x / y
    return (
        np.frompyfunc(lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b), 2, 1)(x, y) if np.all(y != 0) else None
    )


def _cast(x: NDArray, to: Any, **_: Any) -> Any:
    if x.dtype == object:
        return x if to.kind == "i" else None
    return None if x.dtype.kind in "fV" and to.kind in "iu" and not np.all(abs(x) < np.iinfo(to).max) else x.astype(to)


def _filled(shape: NDArray, value: Any = None) -> Any:
    is_small = shape.dtype != object and math.prod(shape.tolist()) <= MAX_KNOWN
    return np.full(shape.tolist(), np.float32(0) if value is None else value.ravel()[0]) if is_small else None


def _expanded(x: NDArray, shape: NDArray) -> Any:
    zeros = _filled(shape)
    return None if zeros is None else np.broadcast_arrays(x, zeros)[0]


#: Each gives its op's result, or None to leave that to the op's rule.
_FOLDS: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis) if indices.dtype != object else None,
    "Slice": _sliced,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, axes.ravel().tolist()),
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.ravel())),
    "Reshape": _reshaped,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Cast": _cast,
    "ConstantOfShape": _filled,
    "Expand": _expanded,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": lambda x, y, fmod=0: None if fmod or not np.all(y != 0) else x % y,
    "Neg": operator.neg,
    "Abs": abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
    "ReduceProd": lambda x, given=None, axes=None, keepdims=1, **_: (
        x.prod(keepdims=keepdims, dtype=x.dtype) if x.ndim == 1 and given is None else None
    ),
}


def folded(op: str, operands: Sequence[Any], attributes: dict[str, Any], is_needed: bool) -> NDArray | None:
    """The op's result, if that is known. If it `is_needed`, a size that becomes a float is fixed, and so guarded."""
    if op not in _FOLDS or not all(x is None or is_known(x) for x in operands):
        return None
    if op == "Cast" and is_needed and operands[0].dtype == object and attributes["to"].kind != "i":
        operands = [operands[0].astype(np.int64)]
    with np.errstate(all="ignore"):
        result = _FOLDS[op](*operands, **attributes)
    if result is None or np.size(result) > MAX_KNOWN:
        return None
    has_sizes = any(x is not None and x.dtype == object for x in operands)
    if not isinstance(result, np.ndarray | np.generic) or result.dtype == object:
        return known_sizes(result) if has_sizes else np.array(result, operands[0].dtype)
    return np.asarray(result)
