"""Arithmetic on known tensors, in NumPy. It is how a shape stays a shape, with its dynamic sizes, under `jit`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.importers.onnx.values import MAX_KNOWN, as_numbers, dtype_of, is_known, known_sizes, known_tensor, slices
from treadle.ir.graph.node import NDArray
from treadle.ir.shapes.sizes import Symbolic, larger, smaller


def _sliced(x: NDArray, starts: NDArray, ends: NDArray, axes: Any = None, steps: Any = None) -> Any:
    if object in (starts.dtype, ends.dtype):
        return None
    return x[slices(x.shape, *map(as_numbers, (starts, ends, axes, steps)))]


def _reshaped(x: NDArray, shape: NDArray, allowzero: int = 0) -> NDArray:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _quotient(x: NDArray, y: NDArray) -> Any:
    """Integers round towards zero."""
    if x.dtype.kind in "fV":
        return x / y
    if not np.all(y != 0):
        return None
    return _each(lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b), x, y)


def _each(function: Callable[[Any, Any], Any], x: NDArray, y: NDArray) -> NDArray:
    """A function of two integers or sizes, for each pair of elements."""
    x, y = np.broadcast_arrays(x, y)
    results = known_sizes(list(map(function, x.ravel().tolist(), y.ravel().tolist()))).reshape(x.shape)
    return results if object in (x.dtype, y.dtype) else results.astype(x.dtype)


def _extremum(of_numbers: np.ufunc, of_sizes: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pair(x: NDArray, y: NDArray) -> Any:
        return _each(of_sizes, x, y) if object in (x.dtype, y.dtype) else of_numbers(x, y)

    return lambda *xs: functools.reduce(pair, xs)


_minimum, _maximum = _extremum(np.minimum, smaller), _extremum(np.maximum, larger)


def _clipped(x: NDArray, min: Any = None, max: Any = None) -> Any:
    if any(bound is not None and not (is_known(bound) and bound.ndim == 0) for bound in (min, max)):
        return None
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _total(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """A reduction of a vector of integers."""

    def fold(x: NDArray, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if x.ndim != 1 or not x.size or x.dtype.kind not in "iO" or noop_with_empty_axes:
            return None
        return functools.reduce(combine, x[:, None]).reshape([1] if keepdims else [])

    return fold


def _range(start: NDArray, limit: NDArray, delta: NDArray, **_: Any) -> Any:
    if any(x.dtype.kind != "i" for x in (start, limit, delta)):
        return None
    numbers = range(start.item(), limit.item(), delta.item())
    return np.array(numbers, start.dtype) if len(numbers) <= MAX_KNOWN else None


def _cast(x: NDArray, to: Any, is_needed: bool) -> Any:
    """Sizes stay sizes in int64. If they are needed they do in any integer, and are fixed to become anything else."""
    if x.dtype == object:
        if to == np.int64 or (is_needed and to.kind in "iu"):
            return x
        return x.astype(np.int64).astype(to) if is_needed else None
    is_undefined = x.dtype.kind in "fV" and to.kind in "iu" and not np.all(abs(x) < np.iinfo(to).max)
    return None if is_undefined else x.astype(to)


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
    "Unsqueeze": lambda x, axes: np.expand_dims(x, np.ravel(axes).tolist()),
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(np.ravel(axes))),
    "Reshape": _reshaped,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Tile": lambda x, counts: np.tile(x, counts) if _filled(counts) is not None else None,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Range": _range,
    "ConstantOfShape": _filled,
    "Expand": _expanded,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": lambda x, y, fmod=0: None if fmod or not np.all(y != 0) else x % y,
    "Neg": operator.neg,
    "Abs": abs,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Min": _minimum,
    "Max": _maximum,
    "Clip": _clipped,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
    "ReduceSum": _total(operator.add),
    "ReduceProd": _total(operator.mul),
    "ReduceMin": _total(_minimum),
    "ReduceMax": _total(_maximum),
}


def folded(op: str, operands: Sequence[Any], attributes: dict[str, Any], is_needed: bool) -> NDArray | None:
    """The op's result, if that is known. If it `is_needed`, a size that becomes a float is fixed, and so guarded."""
    with np.errstate(all="ignore"):
        if op in ("Cast", "CastLike") and is_known(operands[0]):
            return _cast(operands[0], attributes["to"] if op == "Cast" else dtype_of(operands[1]), is_needed)
        if op not in _FOLDS or not all(x is None or is_known(x) for x in operands):
            return None
        result = _FOLDS[op](*operands, **attributes)
    if result is None:
        return None
    # Of objects, NumPy gives a result without axes as the object itself.
    result = known_sizes(result) if type(result) is int or isinstance(result, Symbolic) else np.asarray(result)
    return known_tensor(result) if result.size <= MAX_KNOWN else None
