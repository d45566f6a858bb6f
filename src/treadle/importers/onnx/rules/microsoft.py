"""The `com.microsoft` ops that ONNX Runtime's optimiser and quantiser leave in a transformer."""

from __future__ import annotations

from typing import Any, Literal

import treadle as td
from treadle import nn
from treadle.importers.onnx.rules.norms import layer_norm, rms_norm
from treadle.importers.onnx.rules.registry import limit, rule, rules


def _biased(x: td.Array, bias: td.Array | None) -> td.Array:
    return x if bias is None else x + bias


rules(
    {
        "com.microsoft.Gelu": lambda x: nn.gelu(x),
        "com.microsoft.BiasGelu": lambda x, bias: nn.gelu(x + bias),
        "com.microsoft.FastGelu": lambda x, bias=None: nn.gelu(_biased(x, bias), "tanh"),
        "com.microsoft.QuickGelu": lambda x, *, alpha=1.702: x * td.sigmoid(alpha * x),
    }
)


@rule("com.microsoft.FusedMatMul")
def _fused_matmul(
    x: td.Array,
    y: td.Array,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> td.Array:
    x, y = td.moveaxis(x, 0, -2) if transBatchA else x, td.moveaxis(y, 0, -2) if transBatchB else y
    product = (x.mT if transA and x.ndim > 1 else x) @ (y.mT if transB and y.ndim > 1 else y)
    return product if alpha == 1 else product * alpha


@rule("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    x: td.Array, skip: td.Array, scale: td.Array, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[td.Array, ...]:
    total = _biased(x, bias) + skip
    return *layer_norm(total, scale, shift, epsilon=epsilon, outputs=3), total


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: td.Array, skip: td.Array, scale: td.Array, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[td.Array, ...]:
    total = _biased(x, bias) + skip
    factor = td.rsqrt(td.square(total.astype(td.float32)).mean(-1, keepdims=True) + epsilon)
    return rms_norm(total, scale, epsilon=epsilon), td.zeros_like(factor), factor, total


def _unpacked(x: td.Array, bits: int) -> td.Array:
    """The fields of each byte along the last axis, the lowest first."""
    return ((x[..., None] >> td.arange(0, 8, bits, dtype=td.uint8)) & (2**bits - 1)).flatten(-2)


@rule("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    x: td.Array,
    packed: td.Array,
    scales: td.Array,
    zero_points: td.Array | None = None,
    groups: td.Array | None = None,
    bias: td.Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,  # the least precision that will do
) -> td.Array:
    codes = _unpacked(packed.reshape(N, -1), bits).reshape(N, -1, block_size).astype(x.dtype)
    middle: Any = 2 ** (bits - 1)
    if zero_points is not None:
        rows = zero_points.reshape(N, -1)
        middle = (_unpacked(rows, bits) if rows.dtype == td.uint8 else rows)[:, : codes.shape[1], None].astype(x.dtype)
    return nn.linear(x, ((codes - middle) * scales.reshape(N, -1, 1)).flatten(1)[:, :K], bias)


limit("com.microsoft.MatMulNBits", lambda form: "g_idx" if any(form.inputs[4:5]) else None)
