"""Weight initialisers. Each writes a ref in place, and gives it back."""

from __future__ import annotations

import math

from treadle import random
from treadle.core.ref import Ref
from treadle.ir.dtypes import DType, accumulator
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", "sigmoid", *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)))
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what an activation takes from the variance. `param` is a leaky slope."""
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))}
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain needs one of {list(gains)}, but got {nonlinearity!r}.{here()}")
    return gains[nonlinearity]


def _dtype(ref: Ref) -> DType:
    if not isinstance(ref, Ref):
        raise TypeError(
            f"nn.init needs a Parameter or a Ref to write, but got {type(ref).__name__}. "
            f"To write a part of one, use `ref[index] = value`.{here()}"
        )
    return ref.dtype


def constant_(ref: Ref, val: float) -> Ref:
    """Fill the ref with one value."""
    _dtype(ref)
    ref[...] = val
    return ref


def zeros_(ref: Ref) -> Ref:
    """Fill the ref with zeros."""
    return constant_(ref, 0)


def ones_(ref: Ref) -> Ref:
    """Fill the ref with ones."""
    return constant_(ref, 1)


def uniform_(ref: Ref, a: float = 0.0, b: float = 1.0) -> Ref:
    """Fill the ref with draws that are uniform in `[a, b)`."""
    dtype = _dtype(ref)
    ref[...] = random.uniform(ref.shape, a, b, dtype=dtype)
    return ref


def normal_(ref: Ref, mean: float = 0.0, std: float = 1.0) -> Ref:
    """Fill the ref with normal draws."""
    dtype = accumulator(_dtype(ref))
    ref[...] = mean + std * random.normal(ref.shape, dtype=dtype)
    return ref


def trunc_normal_(ref: Ref, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Ref:
    """Normal, but within `[a, b]`. Those bounds are values, and not counts of deviations."""
    dtype = accumulator(_dtype(ref))
    standard = random.truncated_normal(ref.shape, (a - mean) / std, (b - mean) / std, dtype=dtype)
    ref[...] = (mean + std * standard).clip(a, b)
    return ref


def _fans(ref: Ref) -> dict[str, int]:
    """How many inputs feed an output of the weight `(out, in, ...)`, and how many outputs an input feeds."""
    if ref.ndim < 2:
        raise ShapeError(f"A weight needs two axes to have a fan in and a fan out, but got {ref.shape}.{here()}")
    outputs, inputs, *kernel = ref.shape
    return {"fan_in": max(inputs * math.prod(kernel), 1), "fan_out": max(outputs * math.prod(kernel), 1)}


def _xavier(ref: Ref, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(ref).values()))


def _kaiming(ref: Ref, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(ref)):
        raise ValueError(f'The mode must be "fan_in" or "fan_out", but got {mode!r}.{here()}')
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def _uniform_with(ref: Ref, std: float) -> Ref:
    return uniform_(ref, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_normal_(ref: Ref, gain: float = 1.0) -> Ref:
    """Normal, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(ref, std=_xavier(ref, gain))


def xavier_uniform_(ref: Ref, gain: float = 1.0) -> Ref:
    """Uniform, with the deviation of `xavier_normal_`."""
    return _uniform_with(ref, _xavier(ref, gain))


def kaiming_normal_(ref: Ref, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Ref:
    """Normal, with the deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return normal_(ref, std=_kaiming(ref, a, mode, nonlinearity))


def kaiming_uniform_(ref: Ref, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Ref:
    """Uniform, with the deviation of `kaiming_normal_`."""
    return _uniform_with(ref, _kaiming(ref, a, mode, nonlinearity))
