"""Connectionist temporal classification: the likelihood of a sequence of labels, summed over its alignments."""

from __future__ import annotations

import math

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.dtypes import int64, is_integer
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import require, smaller
from treadle.nn.arguments import widened_prediction
from treadle.nn.layers import checked_indices
from treadle.nn.module import Module
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, as_choice, as_int, refusal, sizes_of
from treadle.ops.creation import arange, full
from treadle.ops.index_parser import as_int64
from treadle.ops.indexing import take_along_axis
from treadle.ops.repetition import pad
from treadle.primitives.checks import in_range
from treadle.primitives.indexing import gather
from treadle.transforms.control_flow import scan

__all__ = ["CTCLoss", "ctc_loss"]


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """The negative log-likelihood of `targets`, given `log_probs` of shape `(time, batch, classes)`, or with no batch.

    `targets` is padded, as `(batch, labels)`, or else the batch's labels in one vector. What lies past a length is
    ignored. "mean" divides each loss by its target's length first. A target that no alignment gives has an infinite
    loss, or with `zero_infinity` 0, and either way a gradient of zeros.
    """
    as_choice("ctc_loss", "reduction", reduction, ("mean", "sum", "none"))
    (scores, dtype), targets = widened_prediction("ctc_loss", log_probs), _integers("targets", targets)
    if scores.ndim not in (2, 3):
        raise ShapeError(f"ctc_loss needs log_probs (time, batch, classes), but got {scores.shape}.{here()}")
    is_batched = scores.ndim == 3
    if not is_batched:
        scores, targets = scores[:, None], targets[None] if targets.ndim == 1 else targets
    steps, batch, classes = sizes_of(scores)
    if (blank := as_int("ctc_loss", blank)) < 0 or not require(blank + 1, classes):
        raise ValueError(f"ctc_loss got blank={blank}, but there are {classes} classes, which count from 0.{here()}")
    if targets.ndim != 1 and sizes_of(targets)[:-1] != (batch,):
        raise ShapeError(f"ctc_loss needs targets ({batch}, labels), or one vector, but got {targets.shape}.{here()}")
    input_lengths = _lengths("input_lengths", input_lengths, batch, steps)
    target_lengths = _lengths("target_lengths", target_lengths, batch, sizes_of(targets)[-1])
    if targets.ndim == 1:
        targets, target_lengths = _padded(targets, target_lengths, steps)
    labels = _labels(targets, target_lengths, blank, classes)
    losses = -_log_likelihoods(scores, labels, input_lengths, target_lengths, blank)
    losses = ops.where(losses == math.inf, 0 if zero_infinity else math.inf, losses)  # which cuts off its gradient
    if reduction == "mean":
        return (losses / ops.maximum(target_lengths, 1)).mean().astype(dtype)
    return (losses if is_batched and reduction == "none" else losses.sum()).astype(dtype)


def _integers(role: str, values: ArrayLike) -> Array:
    node = as_node(values)
    if not is_integer(node.dtype) and 0 not in node.shape:  # an empty list is of floats
        raise DTypeError(f"ctc_loss needs integer {role}, but got {node.dtype}. Convert with astype.{here()}")
    return wrap(as_int64(node))


def _lengths(role: str, values: ArrayLike, batch: int, limit: int) -> Array:
    lengths = _integers(role, values)
    if (sizes_of(lengths) or (1,)) != (batch,):
        raise ShapeError(f"ctc_loss needs {role} of shape ({batch},), but got {lengths.shape}.{here()}")
    message = f"ctc_loss needs {role} from 0 to {limit}, but got {{}}."
    return wrap(in_range(lengths.reshape(batch)._node, 0, limit, "value", message))


def _padded(targets: Array, lengths: Array, steps: int) -> tuple[Array, Array]:
    """Concatenated targets as rows, and their checked lengths. A row holds no more labels than `steps` can give."""
    (total,) = sizes_of(targets)
    message = "ctc_loss needs target_lengths that add up to the length of the concatenated targets."
    lengths = lengths + refusal(lengths.sum() != total, message)
    places = (lengths.cumsum() - lengths)[:, None] + arange(smaller(total, steps), dtype=int64)
    return wrap(gather(targets._node, [places._node], padded=True)), lengths


def _labels(targets: Array, lengths: Array, blank: int, classes: int) -> Array:
    """The checked targets, with blanks for their padding."""
    is_label = arange(sizes_of(targets)[1], dtype=int64) < lengths[:, None]
    labels = ops.where(is_label, targets, blank)
    labels = labels + refusal(is_label & (targets == blank), f"ctc_loss got the blank, {blank}, as a label.")
    message = f"ctc_loss got the label {{}}, but there are {classes} classes, which count from 0."
    return checked_indices("ctc_loss", labels, classes, message)


def _log_likelihoods(scores: Array, labels: Array, input_lengths: Array, target_lengths: Array, blank: int) -> Array:
    """The forward algorithm. Its state is the log-probability of the alignments so far, by where they end.

    `on_label[:, s]` is for those that end on label `s`, and `on_blank[:, s]` for those on the blank before it.
    """
    steps, (batch, width) = sizes_of(scores)[0], sizes_of(labels)
    counts = arange(width + 1, dtype=int64)
    is_repeat = labels == _shifted(labels, blank)[:, :width]  # and so must follow a blank

    def emitted(on_blank: Array, on_label: Array) -> Array:
        """For each count of labels, the alignments that have given just so many."""
        return ops.logaddexp(on_blank, _shifted(on_label, -math.inf))

    def step(state: tuple[Array, Array], frame: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        (on_blank, on_label), (is_inside, of_blank, of_labels) = state, frame
        before = emitted(on_blank, on_label)
        entering = ops.where(is_repeat, on_blank[:, :width], before[:, :width])
        return (
            ops.where(is_inside, before + of_blank, on_blank),
            ops.where(is_inside, ops.logaddexp(on_label, entering) + of_labels, on_label),
        ), None

    never = full((batch, width + 1), -math.inf, scores.dtype)
    is_inside = arange(steps, dtype=int64)[:, None, None] < input_lengths[:, None]
    frames = is_inside, scores[..., blank : blank + 1], take_along_axis(scores, labels[None], -1)
    final, _ = scan(step, (ops.where(counts == 0, 0, never), never[:, :width]), frames)
    return ops.where(counts == target_lengths[:, None], emitted(*final), never).max(1)


def _shifted(rows: Array, first: float) -> Array:
    return pad(rows, ((0, 0), (1, 0)), constant_values=first)


class CTCLoss(Module):
    """`ctc_loss`."""

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(
        self, log_probs: ArrayLike, targets: ArrayLike, input_lengths: ArrayLike, target_lengths: ArrayLike
    ) -> Array:
        return ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity
        )
