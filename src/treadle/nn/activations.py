"""Activations. Narrow floats are computed in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir import dtypes
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.nn.arguments import as_real, widened_real
from treadle.nn.module import Module, Parameter
from treadle.ops import elementwise as ops
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, Axes, DTypeLike, as_axes, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import full
from treadle.ops.elementwise import sigmoid, tanh
from treadle.ops.reductions import finite_peak, widened
from treadle.ops.shapes import split
from treadle.primitives.softmax import softmax as real_softmax

__all__ = [
    "ELU",
    "GELU",
    "Hardsigmoid",
    "Hardswish",
    "LeakyReLU",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "elu",
    "gelu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "mish",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`, with a derivative of 0 at 0."""
    x = as_real("relu", x)
    return ops.where(x <= 0, 0, x)


def relu6(x: ArrayLike) -> Array:
    """`x` limited to `[0, 6]`, with a derivative of 0 at both ends."""
    x = relu(as_real("relu6", x))
    return ops.where(x >= 6, 6, x)


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x, dtype = widened_real("leaky_relu", x)
    return ops.where(x > 0, x, x * negative_slope).astype(dtype)


def elu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x, dtype = widened_real("elu", x)
    return ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x))).astype(dtype)


def softplus(x: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above the threshold.

    At 20 the two agree to float32's precision. In float64 that threshold stands for 40, where they agree to its.
    """
    x, dtype = widened_real("softplus", x)
    if x.dtype is dtypes.float64 and isinstance(threshold, int | float) and threshold == 20:
        threshold = 40
    # `x` itself is one term, so that rounding in `beta * x / beta` leaves no step at the threshold.
    scaled = beta * x
    excess = ops.log1p(ops.exp(ops.where(scaled > 0, -scaled, scaled))) / beta
    return ops.where(scaled > threshold, x, ops.where(scaled > 0, x, 0) + excess).astype(dtype)


def logsigmoid(x: ArrayLike) -> Array:
    """The logarithm of `sigmoid`, without underflow."""
    x, dtype = widened_real("logsigmoid", x)
    return (-ops.logaddexp(-x, 0)).astype(dtype)


def gelu(x: ArrayLike, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, exactly or by the "tanh" approximation."""
    x, dtype = widened_real("gelu", x)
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


def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`."""
    x, dtype = widened_real("mish", x)
    return (x * tanh(softplus(x))).astype(dtype)


def hardsigmoid(x: ArrayLike) -> Array:
    """`relu6(x + 3) / 6`."""
    x, dtype = widened_real("hardsigmoid", x)
    return (relu6(x + 3) / 6).astype(dtype)


def hardswish(x: ArrayLike) -> Array:
    """`x * hardsigmoid(x)`."""
    x, dtype = widened_real("hardswish", x)
    return (x * hardsigmoid(x)).astype(dtype)


def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half along an axis, times the `sigmoid` of the second."""
    x, dtype = widened("glu", x)
    value, gate = split(x, 2, axis)
    return (value * sigmoid(gate)).astype(dtype)


@explained
def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 along an axis."""
    x, dtype = widened("softmax", x)
    axes = as_axes("softmax", axis, x._node)
    if dtypes.is_float(dtype):
        return wrap(real_softmax(as_node(x), axes)).astype(dtype)
    weights = ops.exp(x - finite_peak(x, axes))
    return (weights * (1 / weights.sum(axes, keepdims=True))).astype(dtype)


@explained
def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """The logarithm of `softmax`, without underflow."""
    x, dtype = widened("log_softmax", x)
    axes = as_axes("log_softmax", axis, x._node)
    shifted = x - finite_peak(x, axes)
    return (shifted - ops.log(ops.exp(shifted).sum(axes, keepdims=True))).astype(dtype)


class _Activation(Module):
    _function: ClassVar[Callable[..., Array]]

    def __init__(self) -> None:
        pass

    def forward(self, x: ArrayLike) -> Array:
        return type(self)._function(x)


class _InPlace(_Activation):
    def __init__(self, inplace: bool = False) -> None:
        """`inplace` changes nothing: the input keeps its value, and the compiler reuses memory where it can."""


class ReLU(_InPlace):
    """`relu`."""

    _function = relu


class ReLU6(_InPlace):
    """`relu6`."""

    _function = relu6


class SiLU(_InPlace):
    """`silu`."""

    _function = silu


class Mish(_InPlace):
    """`mish`."""

    _function = mish


class Sigmoid(_Activation):
    """`sigmoid`."""

    _function = sigmoid


class Tanh(_Activation):
    """`tanh`."""

    _function = tanh


class Hardsigmoid(_InPlace):
    """`hardsigmoid`."""

    _function = hardsigmoid


class Hardswish(_InPlace):
    """`hardswish`."""

    _function = hardswish


class GELU(Module):
    """`gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: ArrayLike) -> Array:
        return gelu(x, self.approximate)


class LeakyReLU(Module):
    """`leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: ArrayLike) -> Array:
        return leaky_relu(x, self.negative_slope)


class PReLU(Module):
    """`leaky_relu` with a learned slope, or with one for each channel on axis 1."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = None) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(full((num_parameters,), init, float if dtype is None else dtype))

    def forward(self, x: ArrayLike) -> Array:
        x, count = asarray(x), self.num_parameters
        if count != 1 and sizes_of(x)[1:2] != (count,):
            raise ShapeError(f"PReLU needs {count} channels on axis 1, but got the shape {x.shape}.{here()}")
        return leaky_relu(x, self.weight.reshape(() if count == 1 else (count,) + (1,) * (x.ndim - 2)))


class ELU(Module):
    """`elu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: ArrayLike) -> Array:
        return elu(x, self.alpha)


class Softplus(Module):
    """`softplus`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: ArrayLike) -> Array:
        return softplus(x, self.beta, self.threshold)


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def _axis(self, x: Array) -> int:
        if self.dim is None and x.ndim > 2:  # where PyTorch would guess an axis other than the last
            raise ValueError(f"{type(self).__name__} needs dim to be given for the shape {x.shape}.{here()}")
        return -1 if self.dim is None else self.dim


class Softmax(_AlongAxis):
    """`softmax` along the axis `dim`."""

    def forward(self, x: ArrayLike) -> Array:
        x = asarray(x)
        return softmax(x, self._axis(x))


class LogSoftmax(_AlongAxis):
    """`log_softmax` along the axis `dim`."""

    def forward(self, x: ArrayLike) -> Array:
        x = asarray(x)
        return log_softmax(x, self._axis(x))
