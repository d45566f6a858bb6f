"""The integer ops. Their products and sums are exact."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.axes import along, at
from treadle.importers.onnx.rules.convolution import conv
from treadle.importers.onnx.rules.registry import limit, rule
from treadle.importers.onnx.rules.windows import Window, too_many_axes
from treadle.importers.onnx.values import Raw, as_array, is_known
from treadle.ir.dtypes import accumulator, bounds, is_float


def _spread(values: td.Array, x: td.Array, axis: int, block_size: int = 0) -> td.Array:
    """Scales or zero points, for the whole of `x`, for each place along an axis or for each block of them."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return at(td.repeat(values, block_size, axis), axis, slice(x.shape[axis]))
    return along(values, axis, x.ndim) if values.ndim == 1 else values


def _centred(x: td.Array, zero_point: Raw, axis: int, block_size: int = 0) -> td.Array:
    """Integers less their zero point, in as few bits as that takes."""
    if zero_point is None or (is_known(zero_point) and not np.any(zero_point)):
        return x
    wide = td.int16 if x.itemsize == 1 else td.int32
    return x.astype(wide) - _spread(as_array(zero_point), x, axis, block_size).astype(wide)


def _rounded(x: td.Array, zero_point: td.Array) -> td.Array:
    """The nearest integers, moved by the zero point and saturated in its dtype."""
    wide = accumulator(x.dtype)
    return td.clip(td.round(x).astype(wide) + zero_point.astype(wide), *bounds(zero_point.dtype)).astype(
        zero_point.dtype
    )


@rule("QuantizeLinear com.microsoft.QuantizeLinear")
def _quantize(
    x: td.Array,
    scale: td.Array,
    zero_point: td.Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    precision: Any = None,
    saturate: int = 1,  # concerns only the 8-bit floats
) -> td.Array:
    if zero_point is None:
        zero_point = td.zeros((), td.uint8 if output_dtype is None else output_dtype)
    if precision is None:
        precision = scale.dtype if is_float(scale.dtype) else td.float64
    quotient = x.astype(precision) / _spread(scale, x, axis, block_size).astype(precision)
    return _rounded(quotient, _spread(zero_point, x, axis, block_size))


@rule("DequantizeLinear com.microsoft.DequantizeLinear")
def _dequantize(
    x: td.Array,
    scale: td.Array,
    zero_point: Raw = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
) -> td.Array:
    dtype = scale.dtype if output_dtype is None else output_dtype
    centred = _centred(x, zero_point, axis, block_size).astype(accumulator(dtype))
    return (centred * _spread(scale, x, axis, block_size)).astype(dtype)


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(x: td.Array) -> tuple[td.Array, td.Array, td.Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = td.where(high == low, 1, (high - low) / 255)
    zero_point = td.round(td.clip(-low / scale, 0, 255)).astype(td.uint8)
    return _rounded(x / scale, zero_point), scale, zero_point


@rule("MatMulInteger")
def _matmul_integer(x: td.Array, y: td.Array, x_zero_point: Raw = None, y_zero_point: Raw = None) -> td.Array:
    """The second zero point comes off the product, so that weights are multiplied as they are, and can stay packed."""
    x = _centred(x, x_zero_point, -2)
    if y_zero_point is None or min(x.ndim, y.ndim) < 2:
        return td.matmul(x, _centred(y, y_zero_point, -1), dtype=td.int32)
    shift = _spread(as_array(y_zero_point), y, -1).astype(td.int32)
    return td.matmul(x, y, dtype=td.int32) - x.sum(-1, dtype=td.int32, keepdims=True) * shift


@rule("ConvInteger", Window)
def _conv_integer(
    x: td.Array, w: td.Array, x_zero_point: Raw = None, w_zero_point: Raw = None, *, group: int = 1, **options: Any
) -> td.Array:
    """It runs in the narrowest float that holds every sum exactly, since floats have the fast routines."""
    may_round = w.shape[2:] == (3, 3) and group == 1  # in Winograd's convolution
    real = td.float32 if math.prod(w.shape[1:]) * 255**2 <= 2**24 and not may_round else td.float64
    x, w = _centred(x, x_zero_point, 1).astype(real), _centred(w, w_zero_point, 0).astype(real)
    return td.round(conv(x, w, group=group, **options)).astype(td.int32)


def _requantized(sums: td.Array, first: td.Array, second: td.Array, scale: td.Array, zero_point: td.Array) -> td.Array:
    """Sums of products of operands with these two scales, in another scale."""
    factor = first.astype(td.float32) * second.astype(td.float32) / scale.astype(td.float32)
    return _rounded(sums.astype(td.float32) * factor, zero_point)


@rule("QLinearMatMul")
def _qlinear_matmul(
    x: td.Array,
    x_scale: td.Array,
    x_zero_point: Raw,
    w: td.Array,
    w_scale: td.Array,
    w_zero_point: Raw,
    scale: td.Array,
    zero_point: td.Array,
) -> td.Array:
    y = _matmul_integer(x, w, x_zero_point, w_zero_point)
    scales = _spread(x_scale, y, -2), _spread(w_scale, y, -1), _spread(scale, y, -2)
    return _requantized(y, *scales, _spread(zero_point, y, -2))


@rule("QLinearConv", Window)
def _qlinear_conv(
    x: td.Array,
    x_scale: td.Array,
    x_zero_point: Raw,
    w: td.Array,
    w_scale: td.Array,
    w_zero_point: Raw,
    scale: td.Array,
    zero_point: td.Array,
    bias: td.Array | None = None,
    *,
    group: int = 1,
    **options: Any,
) -> td.Array:
    y = _conv_integer(x, w, x_zero_point, w_zero_point, group=group, **options)
    y = y if bias is None else y + along(bias, 1, y.ndim)
    return _requantized(y, *(_spread(z, y, 1) for z in (x_scale, w_scale, scale, zero_point)))


limit("ConvInteger QLinearConv", too_many_axes)
