"""Normalisation. Statistics are taken in float32 at least, and `stash_type` may ask for float64."""

from __future__ import annotations

import functools
from typing import Literal

import treadle as td
from treadle import nn
from treadle.importers.onnx.rules.axes import along, padded
from treadle.importers.onnx.rules.registry import Form, limit, rule
from treadle.importers.onnx.values import dtype_for
from treadle.ir.dtypes import accumulator


def _stashed(x: td.Array, stash_type: int) -> td.Array:
    return x.astype(td.float64) if dtype_for(stash_type) == td.float64 else x


def _fits(x: td.Array, axis: int, *weights: td.Array | None) -> bool:
    """Whether the weights have the shape that is normalised, as `nn` needs, and do not just broadcast to it."""
    return all(y is None or (y.shape == x.shape[axis:] and y.dtype == x.dtype) for y in weights)


@rule("LayerNormalization")
def layer_norm(
    x: td.Array,
    scale: td.Array,
    bias: td.Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[td.Array, ...]:
    wide = _stashed(x, stash_type)
    if _fits(wide, axis, scale, bias):
        y = nn.layer_norm(wide, scale, bias, epsilon).astype(x.dtype)
    else:
        y = nn.layer_norm(wide.flatten(axis), eps=epsilon).reshape(x.shape).astype(x.dtype) * scale
        y = y if bias is None else y + bias
    if outputs == 1:
        return (y,)
    wide, axes = wide.astype(accumulator(wide.dtype)), tuple(range(x.ndim)[axis:])
    statistics = wide.mean(axes, keepdims=True), td.rsqrt(wide.var(axes, keepdims=True) + epsilon)
    return y, *(z.astype(dtype_for(stash_type)) for z in statistics)


@rule("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(x: td.Array, scale: td.Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> td.Array:
    wide = _stashed(x, stash_type)
    if _fits(wide, axis, scale):
        return nn.rms_norm(wide, scale, epsilon)
    return nn.rms_norm(wide.flatten(axis), eps=epsilon).reshape(x.shape).astype(scale.dtype) * scale


@rule("GroupNormalization")
def _group_norm(
    x: td.Array,
    scale: td.Array,
    bias: td.Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> td.Array:
    if opset < 21:  # a scale and a bias for each group
        scale, bias = (td.repeat(y, x.shape[1] // num_groups) for y in (scale, bias))
    return nn.group_norm(_stashed(x, stash_type), num_groups, scale, bias, epsilon).astype(x.dtype)


@rule("InstanceNormalization")
def _instance_norm(x: td.Array, scale: td.Array, bias: td.Array, *, epsilon: float = 1e-5) -> td.Array:
    return nn.group_norm(x, x.shape[1], scale, bias, epsilon)


@rule("BatchNormalization")
def _batch_norm(
    x: td.Array,
    scale: td.Array,
    bias: td.Array,
    mean: td.Array,
    variance: td.Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[td.Array, ...]:
    columns = x if x.ndim > 1 else x[:, None]
    if not training_mode:
        return (nn.batch_norm(columns, mean, variance, scale, bias, eps=epsilon).astype(x.dtype).reshape(x.shape),)
    wide, axes = columns.astype(accumulator(x.dtype)), (0, *range(2, x.ndim))
    new = wide.mean(axes), wide.var(axes)
    y = (wide - along(new[0], 1, wide.ndim)) * along(scale * td.rsqrt(new[1] + epsilon), 1, wide.ndim)
    running = ((old * momentum + z * (1 - momentum)).astype(old.dtype) for old, z in zip((mean, variance), new))
    return (y + along(bias, 1, wide.ndim)).astype(x.dtype).reshape(x.shape), *running


def _old_statistics(form: Form) -> str | None:
    return "statistics but no training_mode" if form.outputs > 1 and not form.attributes.get("training_mode") else None


limit("BatchNormalization", _old_statistics)


@rule("LpNormalization")
def _lp_norm(x: td.Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> td.Array:
    wide = x.astype(accumulator(x.dtype))
    total = (abs(wide) if p == 1 else wide * wide).sum(axis, keepdims=True)
    total = td.where(total == 0, 1, total)
    return (wide / (total if p == 1 else td.sqrt(total))).astype(x.dtype)


@rule("LRN")
def _local_response(x: td.Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> td.Array:
    squares = padded(
        td.square(x.astype(accumulator(x.dtype))), [((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2)
    )
    total = functools.reduce(td.add, (squares[:, start : start + x.shape[1]] for start in range(size)))
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)
