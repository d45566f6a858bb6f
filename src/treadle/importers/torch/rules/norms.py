"""Layer, batch, group and RMS norms. Each stays whole, and so does its backward op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.torch.rules.operands import Optional, Sizes, real_only, where_wanted, wide
from treadle.importers.torch.rules.registry import rule


def _affine(x: td.Array, weight: Optional, bias: Optional) -> td.Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalized_backward(
    grad: td.Array, unit: td.Array, scale: td.Array, weight: Optional, reduced: Sizes, shared: Sizes
) -> list[td.Array]:
    """The cotangents of a norm's input, weight and bias, from the normalised input and the reciprocal deviation."""
    grad = wide(grad)
    inner = _affine(grad, weight, None)
    centred = inner - inner.mean(reduced, keepdims=True) - unit * (inner * unit).mean(reduced, keepdims=True)
    return [centred * scale, (grad * unit).sum(shared), grad.sum(shared)]


@rule("native_layer_norm")
def _layer_norm(x: td.Array, shape: Sizes, weight: Optional, bias: Optional, eps: float) -> tuple[td.Array, ...]:
    x, reduced = wide(x), range(-len(shape), 0)
    mean = x.mean(reduced, keepdims=True)
    scale = td.rsqrt(td.square(x - mean).mean(reduced, keepdims=True) + eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    grad: td.Array,
    x: td.Array,
    shape: Sizes,
    mean: td.Array,
    scale: td.Array,
    weight: Optional,
    bias: Optional,
    wanted: Sequence[bool],
) -> list[Optional]:
    reduced, shared = range(-len(shape), 0), range(x.ndim - len(shape))
    return where_wanted(_normalized_backward(grad, (wide(x) - mean) * scale, scale, weight, reduced, shared), wanted)


def _by_channel(x: td.Array, *vectors: Optional) -> list[Any]:
    return [None if vector is None else wide(vector).reshape(vector.size, *[1] * (x.ndim - 2)) for vector in vectors]


@rule("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    x: td.Array, weight: Optional, bias: Optional, mean: td.Array, variance: td.Array, momentum: float, eps: float
) -> tuple[td.Array, ...]:
    return nn.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps), td.zeros(0), td.zeros(0)


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm(
    x: td.Array, weight: Optional, bias: Optional, training: bool, momentum: float, eps: float
) -> tuple[td.Array, ...]:
    return _batch_statistics(x, weight, bias, eps)[:3]


def _batch_statistics(x: td.Array, weight: Optional, bias: Optional, eps: float) -> tuple[td.Array, ...]:
    """The result, the mean, the reciprocal deviation and the variance."""
    x, reduced = wide(x), (0, *range(2, x.ndim))
    mean = x.mean(reduced, keepdims=True)
    variance = td.square(x - mean).mean(reduced, keepdims=True)
    scale = td.rsqrt(variance + eps)
    return _affine((x - mean) * scale, *_by_channel(x, weight, bias)), mean.ravel(), scale.ravel(), variance.ravel()


@rule("_native_batch_norm_legit_functional")
def _running_batch_norm(
    x: td.Array,
    weight: Optional,
    bias: Optional,
    mean: td.Array,
    variance: td.Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[td.Array, ...]:
    if not training:
        return *_frozen_batch_norm(x, weight, bias, mean, variance, momentum, eps), mean, variance
    *results, own_variance = _batch_statistics(x, weight, bias, eps)
    count = x.size // x.shape[1]
    pairs = (mean, results[1]), (variance, own_variance * count / (count - 1))
    return *results, *((1 - momentum) * old + momentum * new for old, new in pairs)


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    grad: td.Array,
    x: td.Array,
    weight: Optional,
    running_mean: Optional,
    running_variance: Any,
    mean: Optional,
    scale: Optional,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Optional]:
    statistics = (mean, scale) if training else (running_mean, td.rsqrt(wide(running_variance) + eps))
    (shift, factor, gain), reduced = _by_channel(x, *statistics, weight), (0, *range(2, x.ndim))
    grad, unit = wide(grad), (wide(x) - shift) * factor
    of_weight, of_bias = (grad * unit).sum(reduced), grad.sum(reduced)
    if training:
        slope, level = (total / (x.size // x.shape[1]) for total in _by_channel(x, of_weight, of_bias))
        grad = grad - level - unit * slope
    return where_wanted([grad * _affine(factor, gain, None), of_weight, of_bias], wanted)


def _grouped(x: td.Array, groups: int) -> td.Array:
    """With the channels as two axes, the first of which is the group."""
    return wide(x).reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def _by_group(x: td.Array, *vectors: Optional) -> list[Any]:
    return [None if y is None else y.reshape(*x.shape[1:3], *[1] * (x.ndim - 3)) for y in vectors]


@rule("native_group_norm")
def _group_norm(
    x: td.Array, weight: Optional, bias: Optional, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[td.Array, ...]:
    parts = _grouped(x, groups)
    weight, bias = _by_group(parts, weight, bias)
    y, mean, scale = _layer_norm(parts, parts.shape[2:], weight, bias, eps)
    return y.reshape(x.shape), mean.reshape(parts.shape[:2]), scale.reshape(parts.shape[:2])


@rule("native_group_norm_backward")
def _group_norm_backward(
    grad: td.Array, x: td.Array, mean: td.Array, scale: td.Array, weight: Optional, *rest: Any
) -> list[Optional]:
    *_, groups, wanted = rest
    parts = _grouped(x, groups)
    mean, scale = (y.reshape(*parts.shape[:2], *[1] * (x.ndim - 1)) for y in (mean, scale))
    (gain,), reduced, shared = _by_group(parts, weight), range(2, parts.ndim), (0, *range(3, parts.ndim))
    of_x, *others = _normalized_backward(_grouped(grad, groups), (parts - mean) * scale, scale, gain, reduced, shared)
    return where_wanted([of_x.reshape(x.shape), *(y.ravel() for y in others)], wanted)


@rule("_fused_rms_norm")
def _rms_norm(x: td.Array, shape: Sizes, weight: Optional = None, eps: float | None = None) -> tuple[td.Array, ...]:
    x = wide(real_only(x))
    power = td.square(x).mean(range(-len(shape), 0), keepdims=True)
    scale = td.rsqrt(power + (td.finfo(x.dtype).eps if eps is None else eps))
    return _affine(x * scale, weight, None), scale


@rule("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad: td.Array, x: td.Array, shape: Sizes, scale: td.Array, weight: Optional, wanted: Sequence[bool]
) -> list[Optional]:
    unit, inner = wide(x) * scale, _affine(wide(grad), weight, None)
    of_x = (inner - unit * (inner * unit).mean(range(-len(shape), 0), keepdims=True)) * scale
    return where_wanted([of_x, (grad * unit).sum(range(x.ndim - len(shape)))], wanted)


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(grad: td.Array, v: td.Array, gain: td.Array, norms: td.Array, dim: int) -> list[td.Array]:
    unit = wide(v) / norms
    of_gain = (grad * unit).sum([axis for axis in range(v.ndim) if axis != dim % v.ndim], keepdims=True)
    return [(grad - unit * of_gain) * (gain / norms), of_gain]


rule("rms_norm")(lambda x, shape, weight=None, eps=None: _rms_norm(x, shape, weight, eps)[0])
