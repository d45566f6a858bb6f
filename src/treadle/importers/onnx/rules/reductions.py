"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import treadle as td
from treadle.importers.onnx.rules.axes import at, padded
from treadle.importers.onnx.rules.registry import rules
from treadle.importers.onnx.values import Int, Ints
from treadle.ir.dtypes import accumulator, bounds, is_float


def _reduction(reduce: Callable[..., td.Array]) -> Callable[..., td.Array]:
    def function(x: td.Array, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> td.Array:
        over = tuple(axes) if axes else () if noop_with_empty_axes else None
        return reduce(x, over, keepdims=bool(keepdims)).astype(x.dtype)

    return function


def _extreme(reduce: Callable[..., td.Array], end: int) -> Callable[..., td.Array]:
    """Of no elements, it is this end of the dtype's range."""
    return lambda x, axes, **kept: reduce(x, axes, initial=bounds(x.dtype)[end] if 0 in x.shape else None, **kept)


def _widened(x: td.Array) -> td.Array:
    return x.astype(accumulator(x.dtype) if is_float(x.dtype) else td.float64)


def peak_and_excess(x: td.Array, axes: Any) -> tuple[td.Array, td.Array]:
    """`logsumexp` as two terms: the largest element, and the rest, which is accurate however small it is."""
    peak = td.stop_gradient(x).max(axes, keepdims=True, initial=-td.inf)
    peak = td.where(td.isfinite(peak), peak, 0)
    is_peak = (x == peak).astype(x.dtype)
    others = (td.exp(x - peak) - is_peak).sum(axes, keepdims=True) + (is_peak.sum(axes, keepdims=True) - 1)
    return peak, td.log1p(others)


def _log_sum_exp(x: td.Array, axes: Any, keepdims: bool) -> td.Array:
    total = td.add(*peak_and_excess(_widened(x), axes))
    return total if keepdims else total.squeeze(axes)


def _position(find: Callable[..., td.Array]) -> Callable[..., td.Array]:
    def function(x: td.Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> td.Array:
        found = find(td.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims)).astype(td.int64)
        return x.shape[axis] - 1 - found if select_last_index else found

    return function


def _running(total: Callable[..., td.Array], identity: int) -> Callable[..., td.Array]:
    def function(x: td.Array, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> td.Array:
        if exclusive:
            widths = [(0, 1) if reverse else (1, 0)] + [(0, 0)] * (x.ndim - 1 - axis % x.ndim)
            x = at(padded(x, widths, value=identity), axis, slice(1, None) if reverse else slice(-1))
        return total(x, axis, reverse=bool(reverse)).astype(x.dtype)

    return function


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceSum": td.sum,
    "ReduceProd": td.prod,
    "ReduceMean": lambda x, axes, **kept: td.mean(x if is_float(x.dtype) else _widened(x), axes, **kept),
    "ReduceMax": _extreme(td.max, 0),
    "ReduceMin": _extreme(td.min, 1),
    "ReduceL1": lambda x, axes, **kept: td.sum(abs(x), axes, **kept),
    "ReduceL2": lambda x, axes, **kept: td.sqrt(td.sum(td.square(_widened(x)), axes, **kept)),
    "ReduceSumSquare": lambda x, axes, **kept: td.sum(x * x, axes, **kept),
    "ReduceLogSum": lambda x, axes, **kept: td.log(td.sum(_widened(x), axes, **kept)),
    "ReduceLogSumExp": _log_sum_exp,
}

rules({name: _reduction(reduce) for name, reduce in _REDUCTIONS.items()})
rules(
    {
        "ArgMax": _position(td.argmax),
        "ArgMin": _position(td.argmin),
        "CumSum": _running(td.cumsum, 0),
        "CumProd": _running(td.cumprod, 1),
    }
)
