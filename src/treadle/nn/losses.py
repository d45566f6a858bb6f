"""Losses. `reduction` is "mean", "sum" or "none". Narrow floats are computed in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

from treadle.core.array import Array, wrap
from treadle.ir import dtypes
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.nn.activations import log_softmax, logsigmoid
from treadle.nn.arguments import as_real, widened_prediction
from treadle.nn.layers import checked_indices
from treadle.nn.module import Module
from treadle.ops import elementwise as ops
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, as_choice, count_of, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.datatypes import finfo, result_type
from treadle.ops.index_parser import as_int64
from treadle.ops.shapes import expand_dims, moveaxis, stop_gradient
from treadle.primitives.views import iota

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "NLLLoss",
    "SmoothL1Loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
]


def _reduced(name: str, losses: Array, reduction: str, count: ArrayLike) -> Array:
    as_choice(name, "reduction", reduction, ("mean", "sum", "none"))
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def _classes_last(
    name: str, scores: Array, target: Array, weight: ArrayLike, axis: int | None, is_soft: bool
) -> tuple[Array, Array, Array | None]:
    """The scores and any probabilities with their classes on the last axis, and the weight of each class."""
    given, axis = sizes_of(scores), min(1, scores.ndim - 1) if axis is None else axis
    scores = moveaxis(scores, axis, -1)
    if sizes_of(target) != (given if is_soft else sizes_of(scores)[:-1]):
        choice = ", or probabilities," if name == "cross_entropy" else ""
        if sizes_of(target) == sizes_of(scores)[:-1]:
            advice = "Convert class numbers with astype(td.int32)."
        elif sizes_of(target) == given:
            advice = f"For one-hot labels, pass labels.argmax({axis})."
        elif sizes_of(target) == (*sizes_of(scores)[:-1], 1):
            advice = "Remove their last axis, with squeeze(-1)."
        else:
            advice = "If the classes are last, pass axis=-1." if len(given) > 2 else "The scores come first."
        raise ShapeError(
            f"{name} needs integer labels of shape {scores.shape[:-1]}{choice} for scores {given} with the classes "
            f"on axis {axis}, but got {target.dtype} of shape {target.shape}. {advice}{here()}"
        )
    weight = None if weight is None else asarray(weight, scores.dtype)
    if weight is not None and sizes_of(weight) != sizes_of(scores)[-1:]:
        raise ShapeError(
            f"{name} needs a weight for each of {scores.shape[-1]} classes, but got {weight.shape}.{here()}"
        )
    return scores, moveaxis(target, axis, -1) if is_soft else target, weight


def _labelled_loss(
    name: str, scores: Array, labels: Array, weight: Array | None, ignore_index: int, reduction: str, smoothing: float
) -> Array:
    if not dtypes.is_integer(labels.dtype):
        raise DTypeError(f"{name} needs integer labels, but got {labels.dtype}. Convert with astype.{here()}")
    labels, classes = wrap(as_int64(labels._node)), sizes_of(scores)[-1]
    counted = labels != ignore_index
    message = f"{name} got the label {{}}, but there are {classes} classes, which count from 0."
    chosen = wrap(iota(classes)) == expand_dims(
        checked_indices(name, ops.where(counted, labels, 0), classes, message), -1
    )
    shares = counted
    if weight is not None:
        scores, shares = scores * weight, ops.where(counted, ops.where(chosen, weight, 0).sum(-1), 0)
    losses = -ops.where(chosen, scores, 0).sum(-1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * scores.mean(-1)
    return _reduced(name, ops.where(counted, losses, 0), reduction, shares.sum())


def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Array:
    """The negative log-likelihood of class numbers, or of probabilities shaped like the logits.

    As in PyTorch, the classes are along axis 1 unless `axis` says otherwise: for logits of shape
    `(batch, seq, classes)`, pass `axis=-1`. A class number out of range raises IndexError. `weight` has a
    number for each class, and the mean over class numbers divides by the sum of theirs.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, but it is {label_smoothing}.{here()}")
    name = "cross_entropy"
    (logits, dtype), target = widened_prediction(name, logits), asarray(target)
    is_soft = dtypes.is_float(target.dtype)
    logits, target, weight = _classes_last(name, logits, target, weight, axis, is_soft)
    scores = log_softmax(logits)
    if not is_soft:
        return _labelled_loss(name, scores, target, weight, ignore_index, reduction, label_smoothing).astype(dtype)
    if label_smoothing:
        target = (1 - label_smoothing) * target.astype(scores.dtype) + label_smoothing / scores.shape[-1]
    losses = -(target * (scores if weight is None else scores * weight)).sum(-1)
    return _reduced(name, losses, reduction, count_of(losses)).astype(dtype)


def nll_loss(
    log_probabilities: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> Array:
    """`cross_entropy` of class numbers, for scores that have been through `log_softmax` already."""
    scores, dtype = widened_prediction("nll_loss", log_probabilities)
    scores, target, weight = _classes_last("nll_loss", scores, asarray(target), weight, axis, False)
    return _labelled_loss("nll_loss", scores, target, weight, ignore_index, reduction, 0.0).astype(dtype)


def _pointwise(
    name: str, loss: Callable[[Array, Array], Array], prediction: ArrayLike, target: ArrayLike, reduction: str
) -> Array:
    """Apply and reduce an elementwise loss. The shapes must be equal: broadcasting here is nearly always a mistake."""
    (prediction, dtype), target = widened_prediction(name, prediction), as_real(name, target)
    if sizes_of(prediction) != sizes_of(target):
        raise ShapeError(
            f"{name} needs equal shapes, but got {prediction.shape} and {target.shape}. "
            f"Reshape one, since broadcasting would compare other pairs.{here()}"
        )
    losses = loss(prediction, target.astype(result_type(prediction, target)))
    if sizes_of(losses) != sizes_of(prediction):
        raise ShapeError(f"{name} needs weights that broadcast to {prediction.shape}, not to {losses.shape}.{here()}")
    return _reduced(name, losses, reduction, count_of(losses)).astype(dtype)


def mse_loss(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """The squared error, of arrays with equal shapes."""
    return _pointwise("mse_loss", lambda x, y: ops.square(x - y), prediction, target, reduction)


def l1_loss(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """The absolute error, of arrays with equal shapes."""
    return _pointwise("l1_loss", lambda x, y: abs(x - y), prediction, target, reduction)


def _huber(error: Array, delta: float) -> Array:
    is_small = abs(error) < delta
    return ops.where(is_small, 0.5 * ops.square(ops.where(is_small, error, 0)), delta * (abs(error) - 0.5 * delta))


def huber_loss(prediction: ArrayLike, target: ArrayLike, reduction: str = "mean", delta: float = 1.0) -> Array:
    """Half the squared error up to an error of `delta`, and from there a straight line of slope `delta`."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs delta above 0, but got {delta}.{here()}")
    return _pointwise("huber_loss", lambda x, y: _huber(x - y, delta), prediction, target, reduction)


def smooth_l1_loss(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0) -> Array:
    """The absolute error, rounded off within `beta` of 0."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss needs beta of at least 0, but got {beta}.{here()}")

    def loss(x: Array, y: Array) -> Array:
        return _huber(x - y, beta) / beta if beta else abs(x - y)

    return _pointwise("smooth_l1_loss", loss, prediction, target, reduction)


def binary_cross_entropy(
    probabilities: ArrayLike, target: ArrayLike, weight: ArrayLike = None, *, reduction: str = "mean"
) -> Array:
    """The negative log-likelihood of targets between 0 and 1. Each logarithm is at least -100.

    A probability outside `[0, 1]` gives NaN. Below the least normal number of its dtype, the slope is that at this
    number, since the true one would overflow.
    """
    given = asarray(probabilities).dtype
    least = float(finfo(given).smallest_normal) if dtypes.is_float(given) else 1.0

    def loss(x: Array, y: Array) -> Array:
        fixed = stop_gradient(x)
        of_yes = ops.where(x < least, ops.log(fixed) + (x - fixed) / least, ops.log(x))
        of_no = ops.where(x == 1, -100, ops.log1p(-x))
        losses = -y * ops.maximum(of_yes, -100) - (1 - y) * of_no
        return losses if weight is None else losses * weight

    return _pointwise("binary_cross_entropy", loss, probabilities, target, reduction)


def binary_cross_entropy_with_logits(
    logits: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike = None,
) -> Array:
    """`binary_cross_entropy` of `sigmoid(logits)`, without underflow. `pos_weight` scales the positive term."""

    def loss(x: Array, y: Array) -> Array:
        losses = -(y if pos_weight is None else y * pos_weight) * logsigmoid(x) - (1 - y) * logsigmoid(-x)
        return losses if weight is None else losses * weight

    return _pointwise("binary_cross_entropy_with_logits", loss, logits, target, reduction)


def kl_div(
    log_probabilities: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Array:
    """`target * (log(target) - log_probabilities)`, which is 0 where the target is.

    "mean" averages over the elements. For the divergence itself, averaged over a batch, use "batchmean".
    """
    if reduction == "batchmean":
        scores, dtype = widened_prediction("kl_div", log_probabilities)
        total = kl_div(scores, target, reduction="sum", log_target=log_target)
        return (total / math.prod(scores.shape[:1])).astype(dtype)

    def loss(x: Array, y: Array) -> Array:
        if log_target:
            return ops.exp(y) * ops.where(y == -math.inf, 0, y - x)
        return y * ops.where(y == 0, 0, ops.log(ops.where(y == 0, 1, y)) - x)

    return _pointwise("kl_div", loss, log_probabilities, target, reduction)


class _Loss(Module):
    """Holds the options of a loss, under their own names. Weights among them are buffers."""

    _function: ClassVar[Callable[..., Array]]

    def __init__(self, **options: Any) -> None:
        self._options = tuple(options)
        for name, value in options.items():
            (self.register_buffer if name.endswith("weight") else self.__setattr__)(name, value)

    def forward(self, prediction: ArrayLike, target: ArrayLike) -> Array:
        return type(self)._function(prediction, target, **{name: getattr(self, name) for name in self._options})


class CrossEntropyLoss(_Loss):
    """`cross_entropy`."""

    _function = cross_entropy

    @explained
    def __init__(
        self,
        weight: ArrayLike = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        axis: int | None = None,
    ) -> None:
        super().__init__(
            weight=weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing, axis=axis
        )


class NLLLoss(_Loss):
    """`nll_loss`."""

    _function = nll_loss

    @explained
    def __init__(
        self, weight: ArrayLike = None, *, ignore_index: int = -100, reduction: str = "mean", axis: int | None = None
    ) -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction, axis=axis)


class MSELoss(_Loss):
    """`mse_loss`."""

    _function = mse_loss

    @explained
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class L1Loss(_Loss):
    """`l1_loss`."""

    _function = l1_loss

    @explained
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class HuberLoss(_Loss):
    """`huber_loss`."""

    _function = huber_loss

    @explained
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


class SmoothL1Loss(_Loss):
    """`smooth_l1_loss`."""

    _function = smooth_l1_loss

    @explained
    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)


class BCELoss(_Loss):
    """`binary_cross_entropy`."""

    _function = binary_cross_entropy

    @explained
    def __init__(self, weight: ArrayLike = None, *, reduction: str = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)


class BCEWithLogitsLoss(_Loss):
    """`binary_cross_entropy_with_logits`."""

    _function = binary_cross_entropy_with_logits

    @explained
    def __init__(self, weight: ArrayLike = None, *, reduction: str = "mean", pos_weight: ArrayLike = None) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight)


class KLDivLoss(_Loss):
    """`kl_div`."""

    _function = kl_div

    @explained
    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)
