"""Activations, normalisation, attention and losses. Narrow floats are computed in float32."""

from __future__ import annotations

import math

from treadle import random
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir import dtypes
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, Axes, as_axes
from treadle.ops.creation import asarray, diagonal_numbers
from treadle.ops.index_parser import as_int64
from treadle.ops.reductions import finite_peak, widened
from treadle.ops.shapes import broadcast_to, expand_dims, moveaxis
from treadle.primitives.checks import in_range
from treadle.primitives.views import broadcast_shapes, iota


def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`, with a derivative of 0 at 0."""
    x = asarray(x)
    return ops.where(x <= 0, 0, x)


def gelu(x: ArrayLike, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, exactly or by the "tanh" approximation."""
    x, dtype = widened("gelu", x)
    if approximate == "none":
        squashed = ops.erf(x * math.sqrt(0.5))
    elif approximate == "tanh":
        squashed = ops.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    else:
        raise ValueError(f'gelu needs approximate="none" or "tanh", but got {approximate!r}.{here()}')
    return (x * (0.5 + 0.5 * squashed)).astype(dtype)


def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`."""
    x, dtype = widened("silu", x)
    return (x * ops.sigmoid(x)).astype(dtype)


def _shifted(name: str, x: ArrayLike, axis: Axes) -> tuple[Array, tuple[int, ...], dtypes.DType]:
    x, dtype = widened(name, x)
    axes = as_axes(name, axis, x._node)
    return x - finite_peak(x, axes), axes, dtype


def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 along an axis."""
    shifted, axes, dtype = _shifted("softmax", x, axis)
    weights = ops.exp(shifted)
    return (weights * (1 / weights.sum(axes, keepdims=True))).astype(dtype)


def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """The logarithm of `softmax`, without underflow."""
    shifted, axes, dtype = _shifted("log_softmax", x, axis)
    return (shifted - ops.log(ops.exp(shifted).sum(axes, keepdims=True))).astype(dtype)


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike = None) -> Array:
    """`x @ weight.T + bias`."""
    x, weight = asarray(x), asarray(weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear needs an input (..., in) and a weight (out, in), but got {x.shape} and {weight.shape}.{here()}"
        )
    return x @ weight.T if bias is None else x @ weight.T + bias


def dropout(x: ArrayLike, p: float = 0.5, training: bool = True, *, key: ArrayLike | None = None) -> Array:
    """Zero each element with probability `p`, and scale the rest so that the mean is kept."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout needs a probability between 0 and 1, but got {p}.{here()}")
    x = asarray(x)
    if not training or p == 0:
        return x
    return ops.where(random.bernoulli(x.shape, p, key=key), 0, x * (1 / (1 - p) if p < 1 else 0.0))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, on arrays of shape `(batch, heads, seq, dim)`.

    `k` and `v` may have fewer heads, each serving a group of query heads. A boolean mask keeps what is
    True, and a float mask is added. `causal` aligns the last query with the last key. A query that may
    see no key gives zeros.
    """
    (q, dtype), (k, _), (v, _) = (widened("attention", x) for x in (q, k, v))
    ranks_fit = q.ndim == k.ndim == v.ndim == 4
    if not ranks_fit or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3] or q.shape[1] % max(k.shape[1], 1):
        raise ShapeError(
            "attention needs (batch, heads, seq, dim) arrays, where k matches q in dim and v in heads and seq, "
            f"and its heads divide those of q, but got {q.shape}, {k.shape} and {v.shape}.{here()}"
        )
    batch, heads, queries, dim = q.shape
    groups, keys = k.shape[1:3]
    stacked = (batch, groups, heads // max(groups, 1) * queries)  # a group's queries share their keys
    scores = (q.reshape(*stacked, dim) @ k.mT).reshape(batch, heads, queries, keys)
    scores = scores * (max(dim, 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = _masked(scores, asarray(mask))
    if causal:
        scores = ops.where(wrap(diagonal_numbers(queries, keys)) <= keys - queries, scores, -math.inf)
    weights = ops.exp(scores - finite_peak(scores, (3,)))
    total = weights.sum(-1, keepdims=True)
    mixed = (weights.reshape(*stacked, keys) @ v).reshape(batch, heads, queries, v.shape[3])
    return (mixed * (1 / ops.where(total == 0, 1, total))).astype(dtype)


def _masked(scores: Array, mask: Array) -> Array:
    if broadcast_shapes(mask.shape, scores.shape) != scores.shape:
        raise ShapeError(f"attention needs a mask that broadcasts to {scores.shape}, but got {mask.shape}.{here()}")
    if dtypes.is_integer(mask.dtype):
        raise DTypeError(f"attention needs a boolean or a float mask, but got {mask.dtype}.{here()}")
    return ops.where(mask, scores, -math.inf) if mask.dtype is dtypes.bool_ else scores + mask.astype(scores.dtype)


def _reduced(name: str, losses: Array, reduction: str, count: ArrayLike) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{name} needs reduction="mean", "sum" or "none", but got {reduction!r}.{here()}')
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Array:
    """The negative log-likelihood of class numbers, or of probabilities shaped like the logits.

    As in PyTorch, the classes are along axis 1 unless `axis` says otherwise: for logits of shape
    `(batch, seq, classes)`, pass `axis=-1`. A class number out of range raises IndexError.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, but it is {label_smoothing}.{here()}")
    logits, dtype = widened("cross_entropy", logits)
    target, given = asarray(target), logits.shape
    axis = min(1, logits.ndim - 1) if axis is None else axis
    scores = log_softmax(moveaxis(logits, axis, -1))
    classes = scores.shape[-1]
    is_soft = dtypes.is_float(target.dtype)
    if target.shape != (given if is_soft else scores.shape[:-1]):
        raise ShapeError(
            f"cross_entropy needs integer labels of shape {scores.shape[:-1]}, or probabilities, for logits {given} "
            f"with the classes on axis {axis}, but got {target.dtype} of shape {target.shape}. "
            f"If the classes are last, pass axis=-1.{here()}"
        )
    counted = broadcast_to(True, scores.shape[:-1])
    if is_soft:
        losses = -(moveaxis(target, axis, -1) * scores).sum(-1)
    else:
        labels = wrap(as_int64(as_node(target)))
        counted = labels != ignore_index
        message = f"cross_entropy got the label {{}}, but there are {classes} classes."
        labels = wrap(in_range(ops.where(counted, labels, 0)._node, 0, classes - 1, "index", message))
        losses = -ops.where(wrap(iota(classes)) == expand_dims(labels, -1), scores, 0).sum(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * scores.mean(-1)
    return _reduced("cross_entropy", ops.where(counted, losses, 0), reduction, counted.sum()).astype(dtype)


def mse_loss(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """The squared error. The shapes must be equal, since broadcasting here is nearly always a mistake."""
    (prediction, dtype), target = widened("mse_loss", prediction), asarray(target)
    if prediction.shape != target.shape:
        raise ShapeError(f"mse_loss needs equal shapes, but got {prediction.shape} and {target.shape}.{here()}")
    return _reduced("mse_loss", ops.square(prediction - target), reduction, prediction.size).astype(dtype)
