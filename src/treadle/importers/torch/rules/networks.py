"""Products, convolutions, norms, pooling and attention. Each stays whole, and so does its backward op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import treadle as td
from treadle import nn
from treadle.core.array import wrap
from treadle.importers.common import Rounding
from treadle.importers.torch.rules.registry import rule, rules
from treadle.ir.dtypes import accumulator
from treadle.nn.dot_product_attention import attention_operands
from treadle.rewrites.attention import attention, attention_backward

Sizes = Sequence[int]
Optional = td.Array | None


def pulled_back(
    function: Callable[..., td.Array], grad: td.Array, operands: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """A backward op, as Treadle's derivative of the forward one. The compiler drops what it does not need of that."""

    def of_wanted(*given: td.Array) -> td.Array:
        remaining = iter(given)
        return function(*(next(remaining) if is_wanted else x for x, is_wanted in zip(operands, wanted)))

    result, pull = td.vjp(of_wanted, *(x for x, is_wanted in zip(operands, wanted) if is_wanted))
    found = iter(pull(grad.astype(result.dtype)))
    return [next(found) if is_wanted else None for is_wanted in wanted]


rules({"mm bmm": lambda x, y: x @ y})


@rule("addmm")
def _addmm(bias: td.Array, x: td.Array, y: td.Array, beta: float = 1, alpha: float = 1) -> td.Array:
    product = td.matmul(x, y, dtype=accumulator(x.dtype))
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@rule("linear")
def _linear(x: td.Array, weight: td.Array | Rounding, bias: Optional = None) -> td.Array:
    if isinstance(weight, Rounding):
        return weight.times(x, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@rule("embedding")
def _embedding(
    weight: td.Array | Rounding,
    ids: td.Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> td.Array:
    return nn.embedding(
        ids, weight.weight if isinstance(weight, Rounding) else weight, None if padding_idx < 0 else padding_idx
    )


@rule("convolution")
def _convolution(
    x: td.Array,
    w: td.Array,
    bias: Optional,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> td.Array:
    rank = w.ndim - 2
    if transposed:
        return getattr(nn, f"conv_transpose{rank}d")(x, w, bias, stride, padding, output_padding, groups, dilation)
    return getattr(nn, f"conv{rank}d")(x, w, bias, stride, [(n, n) for n in padding], dilation, groups)


@rule("convolution_backward")
def _convolution_backward(grad: td.Array, x: td.Array, w: td.Array, bias_sizes: Any, *rest: Any) -> list[Any]:
    *geometry, wanted = rest
    bias = td.zeros(grad.shape[1], grad.dtype)
    return pulled_back(lambda *operands: _convolution(*operands, *geometry), grad, (x, w, bias), wanted)


@rule("max_pool2d_with_indices")
def _max_pool(
    x: td.Array, kernel: Sizes, stride: Sizes = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    options = kernel, stride or None, padding, dilation, ceil_mode
    return nn.max_pool2d(x, *options), nn.max_pool2d(x, *options, return_indices=True)[1]


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(grad: td.Array, x: td.Array, *rest: Any) -> td.Array:
    planes, positions = math.prod(x.shape[:-2]), rest[-1]
    rows = td.zeros((planes, math.prod(x.shape[-2:])), grad.dtype)
    return (
        rows.at[td.arange(planes)[:, None], positions.reshape(planes, -1)]
        .add(grad.reshape(planes, -1))
        .reshape(x.shape)
    )


def _wide(x: td.Array) -> td.Array:
    return x.astype(accumulator(x.dtype))


def _affine(x: td.Array, weight: Optional, bias: Optional) -> td.Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalized_backward(
    grad: td.Array, unit: td.Array, scale: td.Array, weight: Optional, reduced: Sizes, shared: Sizes
) -> list[td.Array]:
    """The cotangents of a norm's input, weight and bias, from the normalised input and the reciprocal deviation."""
    grad = _wide(grad)
    inner = _affine(grad, weight, None)
    centred = inner - inner.mean(reduced, keepdims=True) - unit * (inner * unit).mean(reduced, keepdims=True)
    return [centred * scale, (grad * unit).sum(shared), grad.sum(shared)]


def _where_wanted(cotangents: Sequence[td.Array], wanted: Sequence[bool]) -> list[Optional]:
    return [x if is_wanted else None for x, is_wanted in zip(cotangents, wanted)]


@rule("native_layer_norm")
def _layer_norm(x: td.Array, shape: Sizes, weight: Optional, bias: Optional, eps: float) -> tuple[td.Array, ...]:
    x, reduced = _wide(x), range(-len(shape), 0)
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
    return _where_wanted(_normalized_backward(grad, (_wide(x) - mean) * scale, scale, weight, reduced, shared), wanted)


def _by_channel(x: td.Array, *vectors: Optional) -> list[Any]:
    return [None if vector is None else _wide(vector).reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


@rule("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    x: td.Array, weight: Optional, bias: Optional, mean: td.Array, variance: td.Array, momentum: float, eps: float
) -> tuple[td.Array, ...]:
    return nn.batch_norm(x, mean, variance, weight, bias, False, momentum, eps), td.zeros(0), td.zeros(0)


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm(
    x: td.Array, weight: Optional, bias: Optional, training: bool, momentum: float, eps: float
) -> tuple[td.Array, ...]:
    return _batch_statistics(x, weight, bias, eps)[:3]


def _batch_statistics(x: td.Array, weight: Optional, bias: Optional, eps: float) -> tuple[td.Array, ...]:
    """The result, the mean, the reciprocal deviation and the variance."""
    x, reduced = _wide(x), (0, *range(2, x.ndim))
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
    statistics = (mean, scale) if training else (running_mean, td.rsqrt(_wide(running_variance) + eps))
    (shift, factor, gain), reduced = _by_channel(x, *statistics, weight), (0, *range(2, x.ndim))
    grad, unit = _wide(grad), (_wide(x) - shift) * factor
    of_weight, of_bias = (grad * unit).sum(reduced), grad.sum(reduced)
    if training:
        slope, level = (total / (x.size // x.shape[1]) for total in _by_channel(x, of_weight, of_bias))
        grad = grad - level - unit * slope
    return _where_wanted([grad * _affine(factor, gain, None), of_weight, of_bias], wanted)


def _attention_options(q: td.Array, k: td.Array, mask: Optional, is_causal: bool) -> tuple[Optional, bool]:
    """The mask, and whether to be causal. PyTorch aligns the first query with the first key, and Treadle the last."""
    if not is_causal or q.shape[-2] == k.shape[-2]:
        return mask, is_causal
    seen = td.arange(k.shape[-2]) <= td.arange(q.shape[-2])[:, None]
    return seen if mask is None else mask & seen if mask.dtype == td.bool else td.where(seen, mask, -math.inf), False


@rule("scaled_dot_product_attention")
def _attention(
    q: td.Array,
    k: td.Array,
    v: td.Array,
    attn_mask: Optional = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> td.Array:
    mask, causal = _attention_options(q, k, attn_mask, is_causal)
    batch = td.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))

    def as_heads(x: td.Array) -> td.Array:
        x = x[(None,) * (3 - x.ndim)]
        return (
            x[None]
            if x.ndim == 3
            else x
            if len(batch) == 1
            else td.broadcast_to(x, batch + x.shape[-3:]).reshape(-1, *x.shape[-3:])
        )

    rank = min(max(q.ndim, k.ndim), 3)
    q, k, v = (as_heads(td.broadcast_to(x, batch + x.shape[-3:])) for x in (q, k, v))
    result = nn.attention(q, k, v, None if mask is None else as_heads(mask), causal, scale, dropout_p=dropout_p)
    return result.reshape(*batch, *result.shape[-rank:])


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    q: td.Array,
    k: td.Array,
    v: td.Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Optional = None,
    scale: float | None = None,
) -> tuple[td.Array, td.Array]:
    """Also gives each query's logsumexp, or 0 if it sees no key."""
    operands, form, _ = attention_operands(q, k, v, *_attention_options(q, k, attn_mask, is_causal), scale, dropout_p)
    output, statistics = map(wrap, attention.apply(operands, *form))
    return output, statistics[..., 0] + td.log(td.where(statistics[..., 1] == 0, 1, statistics[..., 1]))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_attention_backward(
    grad: td.Array,
    q: td.Array,
    k: td.Array,
    v: td.Array,
    output: td.Array,
    logsumexp: td.Array,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Optional = None,
    scale: float | None = None,
) -> list[td.Array]:
    operands, form, _ = attention_operands(q, k, v, *_attention_options(q, k, attn_mask, is_causal), scale, dropout_p)
    results = _wide(grad), _wide(output), td.stack([logsumexp, td.ones_like(logsumexp)], -1)
    active = (True,) * 3 + (False,) * (len(operands) - 3)
    return list(map(wrap, attention_backward.apply([*operands, *(x._node for x in results)], *form, active)))
