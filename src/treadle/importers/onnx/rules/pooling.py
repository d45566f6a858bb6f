"""Pooling. What `nn`'s functions cannot pad, such as unequal ends, is padded before them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import treadle as td
from treadle.importers.onnx.rules.axes import at, padded, positions
from treadle.importers.onnx.rules.registry import Form, limit, rule, rules
from treadle.importers.onnx.rules.windows import Window, too_many_axes
from treadle.importers.onnx.values import Ints
from treadle.ir.dtypes import accumulator, is_float


def _spatial(x: td.Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _lp(x: td.Array, p: float, total: Callable[[td.Array], td.Array]) -> td.Array:
    return (total(abs(x.astype(accumulator(x.dtype))) ** p) ** (1 / p)).astype(x.dtype)


rules(
    {
        "GlobalAveragePool": lambda x: x.mean(_spatial(x), keepdims=True),
        "GlobalMaxPool": lambda x: x.max(_spatial(x), keepdims=True),
    }
)


@rule("GlobalLpPool")
def _global_lp_pool(x: td.Array, *, p: float = 2) -> td.Array:
    return _lp(x, p, lambda y: y.sum(_spatial(x), keepdims=True))


class _Pool:
    """The windows over one input."""

    def __init__(self, x: td.Array, ceil_mode: int, options: dict[str, Any]) -> None:
        self.window = window = Window(**options)
        self.pads, self.is_ceil = window.padding(x.shape[2:]), bool(ceil_mode) and window.auto_pad == "NOTSET"
        self.counts = []
        for size, (before, after), span, stride in zip(x.shape[2:], self.pads, window.spans, window.strides):
            # With ceil_mode, a last window may pass the padding's end, but none starts beyond the input.
            margin = min(before + after - span + stride, before) if self.is_ceil else before + after - span + 1
            self.counts.append((size + margin + stride - 1) // stride)
        #: The padding as `nn` takes it, or None if it cannot.
        is_plain = all(before == after <= size // 2 for (before, after), size in zip(self.pads, window.kernel))
        self.plain = [before for before, _ in self.pads] if is_plain else None

    def extended(self, x: td.Array, padding: float, beyond: float) -> td.Array:
        extra = [(0, stride - 1 if self.is_ceil else 0) for stride in self.window.strides]
        return padded(padded(x, self.pads, value=padding), extra, value=beyond)

    def cropped(self, y: td.Array) -> td.Array:
        return y[(..., *map(slice, self.counts))]

    def sums(self, x: td.Array, padding: float = 0) -> td.Array:
        x, window = self.extended(x, padding, 0), self.window
        for axis, (count, stride, span) in enumerate(zip(self.counts, window.strides, window.spans)):
            starts = range(0, span, window.dilations[axis])
            taps = [at(x, 2 + axis, slice(start, start + (count - 1) * stride + 1, stride)) for start in starts]
            x = functools.reduce(td.add, taps)
        return x


@rule("AveragePool", Window)
def _average_pool(x: td.Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any) -> td.Array:
    pool = _Pool(x, ceil_mode, options)
    window = pool.window
    if pool.plain and set(window.dilations) == {1} and window.rank <= 3:
        function = window.function("avg_pool")
        return function(x, window.kernel, window.strides, pool.plain, pool.is_ceil, bool(count_include_pad))
    wide = x.astype(accumulator(x.dtype))
    return (pool.sums(wide) / pool.sums(td.ones((1, 1, *x.shape[2:]), wide.dtype), count_include_pad)).astype(x.dtype)


def _disputed_divisor(form: Form) -> str | None:
    """ONNX and ONNX Runtime disagree on the divisor of such a window, if it passes the padding."""
    given = form.attributes
    may_pass = given.get("ceil_mode") and set(given.get("strides", ())) - {1}
    is_disputed = may_pass and given.get("count_include_pad") and set(given.get("dilations", ())) - {1}
    return "strides, dilations, ceil_mode and count_include_pad" if is_disputed else None


limit("AveragePool", _disputed_divisor)


@rule("LpPool", Window)
def _lp_pool(x: td.Array, *, ceil_mode: int = 0, p: float = 2, **options: Any) -> td.Array:
    return _lp(x, p, _Pool(x, ceil_mode, options).sums)


@rule("MaxPool", Window)
def _max_pool(x: td.Array, *, ceil_mode: int = 0, storage_order: int = 0, outputs: int, **options: Any) -> Any:
    pool, real = _Pool(x, ceil_mode, options), x if is_float(x.dtype) else x.astype(td.float32)
    window, function = pool.window, pool.window.function("max_pool")
    if pool.plain and outputs == 1:
        return function(real, window.kernel, window.strides, pool.plain, window.dilations, pool.is_ceil).astype(x.dtype)
    whole = pool.extended(real, -math.inf, -math.inf)
    y, places = map(pool.cropped, function(whole, window.kernel, window.strides, 0, window.dilations, False, True))
    # An index counts through the whole input, without its padding.
    sizes, index = x.shape[2:], positions(x.shape[0], 0, x.ndim) * x.shape[1] + positions(x.shape[1], 1, x.ndim)
    for axis in range(window.rank)[:: -1 if storage_order else 1]:
        place = places // math.prod(whole.shape[3 + axis :]) % whole.shape[2 + axis]
        index = index * sizes[axis] + td.maximum(place - pool.pads[axis][0], 0)
    return y.astype(x.dtype), index


limit("MaxPool", too_many_axes)


@rule("MaxUnpool", Window)
def _max_unpool(x: td.Array, indices: td.Array, output_shape: Ints = None, **options: Any) -> td.Array:
    window = Window(**options)
    axes = zip(x.shape[2:], window.strides, window.spans, window.pads)
    shape = output_shape or (*x.shape[:2], *((size - 1) * step + span - sum(pair) for size, step, span, pair in axes))
    return td.zeros(math.prod(shape), x.dtype).at[indices.ravel()].set(x.ravel()).reshape(shape)
