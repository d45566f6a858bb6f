"""The int8 ops."""

from __future__ import annotations

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.registry import rule
from treadle.importers.onnx.values import Raw, as_array, is_known


def _along(vector: td.Array, x: td.Array, axis: int) -> td.Array:
    return (
        vector.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
        if vector.ndim == 1 and vector.size > 1
        else vector.reshape(())
    )


def _centred(x: td.Array, zero_point: Raw, by_rows: bool = False) -> td.Array:
    """Integers less their zero point, in as few bits as that takes."""
    if zero_point is None or (is_known(zero_point) and not np.any(zero_point)):
        return x
    point = as_array(zero_point).astype(td.int16)
    return x.astype(td.int16) - (point[:, None] if by_rows and point.ndim == 1 else point)


@rule("MatMulInteger")
def _matmul_integer(x: td.Array, y: td.Array, x_zero_point: Raw = None, y_zero_point: Raw = None) -> td.Array:
    return td.matmul(_centred(x, x_zero_point, by_rows=True), _centred(y, y_zero_point), dtype=td.int32)


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(x: td.Array) -> tuple[td.Array, td.Array, td.Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = td.where(high == low, 1, (high - low) / 255)
    zero_point = td.round(td.clip(-low / scale, 0, 255))
    return td.clip(td.round(x / scale) + zero_point, 0, 255).astype(td.uint8), scale, zero_point.astype(td.uint8)


@rule("DequantizeLinear")
def _dequantize(x: td.Array, scale: td.Array, zero_point: td.Array | None = None, *, axis: int = 1) -> td.Array:
    centred = x.astype(td.int32) - (0 if zero_point is None else _along(zero_point, x, axis).astype(td.int32))
    return centred.astype(scale.dtype) * _along(scale, x, axis)
