"""Normalisation. Narrow floats are computed in float32."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar

from treadle.core.array import Array, wrap
from treadle.core.ref import Ref
from treadle.ir import dtypes
from treadle.ir.dtypes import int64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.linalg.norms import factored_norm
from treadle.nn.arguments import widened_real
from treadle.nn.module import Module, Parameter
from treadle.ops import elementwise as ops
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, Axes, DTypeLike, ShapeLike, as_axes, as_axis, as_shape, as_size, sizes_of
from treadle.ops.centring import centred, mean_magnitude, safe_scale
from treadle.ops.conversion import asarray
from treadle.ops.creation import ones, zeros
from treadle.ops.datatypes import result_type
from treadle.ops.shapes import stop_gradient
from treadle.primitives.views import broadcast, broadcast_shapes, unmasked

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CosineSimilarity",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "batch_norm",
    "cosine_similarity",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
]


def _scale_beside(eps: float, size: Array) -> Array:
    """A scale for values whose squares are added to `eps`. Beside any usual one, what underflows is negligible."""
    if isinstance(eps, float) and eps > 2.0**-48:
        return safe_scale(size, grows=False)
    return safe_scale(ops.maximum(size, abs(eps) ** 0.5).astype(size.dtype))


def _inverse_deviation(variance: Array, scale: Array, eps: float) -> Array:
    """What to multiply scaled values by, given their variance."""
    # With no variance, `eps` is all there is. It is scaled after its root is taken, lest it underflow.
    is_constant = variance == 0
    inner, outer = ops.where(is_constant, 1, scale), ops.where(is_constant, scale, 1)
    return ops.rsqrt(variance + eps * inner * inner) / outer


def _normalized(name: str, x: ArrayLike, weight: ArrayLike, bias: ArrayLike, eps: float) -> Array:
    x, dtype = widened_real(name, x)
    if type(weight) is int or (isinstance(weight, tuple | list) and all(type(size) is int for size in weight)):
        raise TypeError(f"{name} takes no shape, but got {weight}. Write {name}(x, weight), with an array.{here()}")
    rank = None
    weight, bias = (None if term is None else asarray(term) for term in (weight, bias))
    for term in (term for term in (weight, bias) if term is not None):
        rank = term.ndim if rank is None else rank
        if sizes_of(term) != sizes_of(x)[x.ndim - rank :]:
            raise ShapeError(f"{name} needs weights like the last axes of {x.shape}, but got {term.shape}.{here()}")
    axes = as_axes(name, range(-(rank or 1), 0), x._node)
    if name == "layer_norm":
        _, x, variance, scale = centred(x, axes, partial(_scale_beside, eps))
    else:
        scale = _scale_beside(eps, mean_magnitude(x, axes))
        x = x * scale
        variance = (x * x).mean(axes, keepdims=True)
    x = x * _inverse_deviation(variance, scale, eps)
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).astype(dtype)


def layer_norm(x: ArrayLike, weight: ArrayLike = None, bias: ArrayLike = None, eps: float = 1e-5) -> Array:
    """Give the last axis, or as many as `weight` has, mean 0 and variance 1. Then scale and shift."""
    return _normalized("layer_norm", x, weight, bias, eps)


def rms_norm(x: ArrayLike, weight: ArrayLike = None, eps: float | None = None) -> Array:
    """Divide the last axis, or as many as `weight` has, by the root mean square. Then scale.

    By default `eps` is the machine epsilon of the dtype that is computed in.
    """
    default = 2.0**-52 if asarray(x).dtype is dtypes.float64 else 2.0**-23
    return _normalized("rms_norm", x, weight, None, default if eps is None else eps)


@explained
def normalize(x: ArrayLike, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Array:
    """Divide by the `p`-norm along an axis, or by `eps` if that is more."""
    if not p > 0:
        raise ValueError(f"normalize needs p above 0, but got {p}.{here()}")
    x, dtype = widened_real("normalize", x)
    norm, scale = factored_norm("normalize", x, as_axes("normalize", axis, x._node), p)
    return (x / scale / ops.maximum(norm, eps / scale)).astype(dtype)


@explained
def cosine_similarity(x1: ArrayLike, x2: ArrayLike, axis: int = 1, eps: float = 1e-8) -> Array:
    """The cosine of the angle between vectors along an axis. The arrays broadcast, and each norm is at least `eps`."""
    name = "cosine_similarity"
    (x1, first), (x2, second) = widened_real(name, x1), widened_real(name, x2)
    shape = broadcast_shapes(sizes_of(x1), sizes_of(x2))
    if shape is None:
        raise ShapeError(f"{name} needs shapes that broadcast together, but got {x1.shape} and {x2.shape}.{here()}")
    axis = as_axis(name, axis, (x1 if x1.ndim > x2.ndim else x2)._node)

    def directions(x: Array) -> Array:
        """Broadcast along `axis` alone, so that a vector which meets many others is normalised once."""
        sizes = (1,) * (len(shape) - x.ndim) + sizes_of(x)
        x = wrap(broadcast(x.astype(result_type(x1, x2))._node, (*sizes[:axis], shape[axis], *sizes[axis + 1 :])))
        return normalize(x, 2.0, axis, eps)

    return (directions(x1) * directions(x2)).sum(axis).astype(result_type(first, second))


def _per_channel(name: str, x: Array, **terms: ArrayLike) -> list[Any]:
    """Each term that is not None, in the dtype of `x` and shaped to broadcast along its axis 1."""
    if x.ndim < 2:
        raise ShapeError(f"{name} needs an input (batch, channels, ...), but got {x.shape}.{here()}")

    def shaped(role: str, term: Array) -> Array:
        if sizes_of(term) != sizes_of(x)[1:2]:
            raise ShapeError(f"{name} needs a {role} for each channel of {x.shape}, but got {term.shape}.{here()}")
        return term.reshape(term.shape + (1,) * (x.ndim - 2))

    return [None if term is None else shaped(role, asarray(term, x.dtype)) for role, term in terms.items()]


def _shifted(x: Array, bias: Array | None, dtype: DTypeLike) -> Array:
    """The end of a norm over channels."""
    return wrap(unmasked((x if bias is None else x + bias)._node)).astype(dtype)


def _require_refs(name: str, *statistics: ArrayLike) -> None:
    if not all(isinstance(running, Ref | None) for running in statistics):
        raise TypeError(f"In training, {name} writes its running statistics. Pass refs, or None.{here()}")


def _follow(running: Ref | None, seen: Array, momentum: ArrayLike) -> None:
    if running is not None:
        kept = (1 - momentum) * running.astype(seen.dtype)
        running[...] = kept + momentum * stop_gradient(seen).reshape(running.shape)


def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    training: bool = False,
    momentum: ArrayLike = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Give each channel, on axis 1, mean 0 and variance 1. Then scale and shift.

    In training the statistics are those of the batch, and the running ones, which are refs or None, move
    toward them by the share `momentum`. Otherwise the running ones are used.
    """
    x, dtype = widened_real("batch_norm", x)
    mean, variance, weight, bias = _per_channel(
        "batch_norm", x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    gain = 1 if weight is None else weight
    if not training:
        if mean is None or variance is None:
            raise ValueError(f"batch_norm needs running statistics, or else training=True.{here()}")
        scaled = (x - mean) * (gain * ops.rsqrt(variance + eps))
        return _shifted(scaled, bias, dtype)
    _require_refs("batch_norm", running_mean, running_var)
    axes, count = (0, *range(2, x.ndim)), sizes_of(x)[0] * math.prod(sizes_of(x)[2:])
    if count < 2:
        raise ShapeError(
            f"In training, batch_norm needs several values for each channel, but got the shape {x.shape}. "
            f"Use a larger batch, or call eval() first.{here()}"
        )
    mean, deviations, variance, scale = centred(x, axes, partial(_scale_beside, eps))
    _follow(running_mean, mean, momentum)
    _follow(running_var, variance * count / (count - 1) / scale / scale, momentum)
    scaled = deviations * (gain * _inverse_deviation(variance, scale, eps))
    return _shifted(scaled, bias, dtype)


def _require_groups(name: str, groups: int, channels: int) -> None:
    if as_size(name, groups) < 1 or channels % groups:
        raise ShapeError(f"{name} cannot cut {channels} channels into {groups} equal groups.{here()}")


def group_norm(
    x: ArrayLike, num_groups: int, weight: ArrayLike = None, bias: ArrayLike = None, eps: float = 1e-5
) -> Array:
    """Give each group of channels of each example mean 0 and variance 1. Then scale and shift each channel."""
    x, dtype = widened_real("group_norm", x)
    weight, bias = _per_channel("group_norm", x, weight=weight, bias=bias)
    batch, channels, *space = sizes_of(x)
    _require_groups("group_norm", num_groups, channels)
    grouped = x.reshape(batch, num_groups, channels // num_groups * math.prod(space))
    x = layer_norm(grouped, eps=eps).reshape(x.shape)
    return _shifted(x if weight is None else x * weight, bias, dtype)


def instance_norm(
    x: ArrayLike,
    running_mean: ArrayLike = None,
    running_var: ArrayLike = None,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    use_input_stats: bool = True,
    momentum: ArrayLike = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Give each channel of each example mean 0 and variance 1. Then scale and shift each channel.

    The running statistics are as in `batch_norm`, and move toward the averages over the examples.
    """
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    x, dtype = widened_real("instance_norm", x)
    _per_channel("instance_norm", x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if math.prod(sizes_of(x)[2:]) < 2:
        raise ShapeError(f"instance_norm needs several values in each channel, but got the shape {x.shape}.{here()}")
    _require_refs("instance_norm", running_mean, running_var)
    axes = range(2, x.ndim)
    if sizes_of(x)[0] != 0:
        _follow(running_mean, x.mean(axes).mean(0), momentum)
        _follow(running_var, x.var(axes, correction=1).mean(0), momentum)
    return group_norm(x, sizes_of(x)[1], weight, bias, eps).astype(dtype)


class _Norm(Module):
    def __init__(self, normalized_shape: ShapeLike, elementwise_affine: bool, dtype: DTypeLike) -> None:
        self.normalized_shape = as_shape(type(self).__name__, normalized_shape)
        self.weight = Parameter(ones(self.normalized_shape, dtype)) if elementwise_affine else None

    def _scale(self, x: Array) -> Any:
        if sizes_of(x)[x.ndim - len(self.normalized_shape) :] != self.normalized_shape:
            name = type(self).__name__
            raise ShapeError(f"{name} needs a shape that ends in {self.normalized_shape}, but got {x.shape}.{here()}")
        return ones(self.normalized_shape, x.dtype) if self.weight is None else self.weight


class LayerNorm(_Norm):
    """`layer_norm` over the trailing axes of this shape."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype)
        self.eps = eps
        self.bias = Parameter(zeros(self.normalized_shape, dtype)) if elementwise_affine and bias else None

    def forward(self, x: ArrayLike) -> Array:
        x = asarray(x)
        return layer_norm(x, self._scale(x), self.bias, self.eps)


class RMSNorm(_Norm):
    """`rms_norm` over the trailing axes of this shape."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype)
        self.eps = eps

    def forward(self, x: ArrayLike) -> Array:
        x = asarray(x)
        return rms_norm(x, self._scale(x), self.eps)


class GroupNorm(Module):
    """`group_norm`."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, dtype: DTypeLike = None
    ) -> None:
        _require_groups("GroupNorm", num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight = Parameter(ones(num_channels, dtype)) if affine else None
        self.bias = Parameter(zeros(num_channels, dtype)) if affine else None

    def forward(self, x: ArrayLike) -> Array:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _ChannelNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]
    _optional = ("num_batches_tracked",)  # PyTorch's older checkpoints lack it

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        """With `momentum=None`, the running statistics are the plain averages over all batches."""
        (self.num_features,) = shape = as_shape(type(self).__name__, (num_features,))
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.weight = Parameter(ones(shape, dtype)) if affine else None
        self.bias = Parameter(zeros(shape, dtype)) if affine else None
        self.running_mean = Ref(zeros(shape, dtype)) if track_running_stats else None
        self.running_var = Ref(ones(shape, dtype)) if track_running_stats else None
        self.num_batches_tracked = Ref(zeros((), int64)) if track_running_stats else None
        self.track_running_stats = track_running_stats

    def reset_running_stats(self) -> None:
        """Forget the batches that have been seen."""
        for ref, start in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if ref is not None:
                ref[...] = start


class _BatchNorm(_ChannelNorm):
    def forward(self, x: ArrayLike) -> Array:
        x, count = asarray(x), self.num_batches_tracked
        if x.ndim not in self._ranks or sizes_of(x)[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__} needs {' or '.join(map(str, self._ranks))} axes, with {self.num_features} "
                f"channels on axis 1, but got the shape {x.shape}. If they are last, use td.moveaxis(x, -1, 1).{here()}"
            )
        if not self.training and self.running_mean is not None:
            return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if count is None or not (self.training and self.track_running_stats):
            return batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        momentum = (
            1 / (count + 1).astype(widened_real("batch_norm", x)[0].dtype) if self.momentum is None else self.momentum
        )
        result = batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, momentum, self.eps)
        count += 1
        return result


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of `(batch, channels)` or `(batch, channels, length)`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of `(batch, channels, height, width)`."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`batch_norm` of `(batch, channels, depth, height, width)`."""

    _ranks = (5,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        """With `momentum=None`, the running statistics stay as they are."""
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype=dtype)

    def forward(self, x: ArrayLike) -> Array:
        x = asarray(x)
        batch = x[None] if x.ndim == self._ranks[0] else x
        if x.ndim not in self._ranks or sizes_of(batch)[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__} needs {self._ranks[1]} axes, with {self.num_features} channels on axis 1, "
                f"or one such example, but got the shape {x.shape}.{here()}"
            )
        running = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        use_input_stats = self.training or running[0] is None
        result = instance_norm(batch, *running, self.weight, self.bias, use_input_stats, self.momentum or 0, self.eps)
        return result.reshape(x.shape)


class InstanceNorm1d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, length)`, or of one example."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, height, width)`, or of one example."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, depth, height, width)`, or of one example."""

    _ranks = (4, 5)


class CosineSimilarity(Module):
    """`cosine_similarity`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: ArrayLike, x2: ArrayLike) -> Array:
        return cosine_similarity(x1, x2, self.dim, self.eps)
