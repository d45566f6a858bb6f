"""What the rules share: PyTorch's conventions for dims, scalars and indices, and backward ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import treadle as td
from treadle.core.array import wrap
from treadle.importers.common import Unsupported
from treadle.ir.dtypes import KIND, DType, accumulator
from treadle.ir.shapes.sizes import plain
from treadle.primitives.checks import in_range
from treadle.primitives.surrogate import surrogate

Sizes = Sequence[int]
Optional = td.Array | None


@dataclass(frozen=True)
class Ratio:
    """A float that is a quotient with a dynamic size in it. `float` pins them, and `scalar` does not."""

    numerator: Any
    denominator: Any

    def __float__(self) -> float:
        return int(self.numerator) / int(self.denominator)


def wide(x: td.Array) -> td.Array:
    return x.astype(accumulator(x.dtype))


def is_integral(dtype: DType) -> bool:
    return KIND[dtype] in "biu"


def real_only(x: td.Array) -> td.Array:
    if KIND[x.dtype] == "c":
        raise Unsupported("complex operands")
    return x


def is_zero(size: int) -> bool:
    """Whether a size is fixed at 0. Asking leaves no guard."""
    return type(size) is int and size == 0


def converted(x: td.Array, dtype: DType) -> td.Array:
    """A cast. A complex number loses its imaginary part, and a negative float wraps around in uint8."""
    if KIND[x.dtype] == "c" and KIND[dtype] != "c":
        x = x != 0 if dtype == td.bool else x.real
    return (x.astype(td.int64) if dtype == td.uint8 and KIND[x.dtype] == "f" else x).astype(dtype)


def scalar(value: Any, dtype: DType) -> td.Array:
    """A number, a size or an array in a dtype. An integer that is out of range wraps around."""
    if isinstance(value, Ratio):
        value = td.asarray(value.numerator, td.float64) / td.asarray(value.denominator, td.float64)
    if isinstance(value, td.Array):
        return converted(value, dtype)
    if type(value) is complex and KIND[dtype] != "c":
        value = value.real
    if type(value) in (int, float) and is_integral(dtype):
        return td.asarray(bool(value)) if dtype == td.bool else td.asarray(int(value), td.int64).astype(dtype)
    return td.asarray(value, dtype)


def axes(x: td.Array, dims: int | Sizes | None) -> Sizes | None:
    """No dims at all stand for every axis, and a scalar takes the dim 0."""
    return None if dims is None or x.ndim == 0 else [dims] if isinstance(dims, int) else dims or None


def along(x: td.Array, dim: int, index: object) -> tuple[object, ...]:
    """An index that leaves the axes before `dim` alone."""
    return (*[slice(None)] * (dim % x.ndim), index)


def on_an_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a rule that works along a dim take a scalar, as a vector of one element."""

    @wraps(function)
    def extended(x: td.Array, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        return td.tree.map(lambda y: y.reshape(()) if y.size else y, function(x[None], *args, **kwargs))

    return extended


def per_axis(sizes: int | Sizes, rank: int) -> list[int]:
    """One size stands for the same on every axis."""
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * rank if len(listed) == 1 else listed


def checked(index: td.Array, size: int) -> td.Array:
    """Indices for an op that does not count negative ones from the end."""
    if is_zero(index.size) or is_zero(size):
        return index
    message = "The index {} is out of range."
    return wrap(in_range(index.astype(td.int64)._node, 0, plain(size) - 1, "index", message))


def with_derivative_of(value: td.Array, other: td.Array) -> td.Array:
    if KIND[value.dtype] == "c":
        return with_derivative_of(value.real, other.real) + 1j * with_derivative_of(value.imag, other.imag)
    return wrap(surrogate(td.stop_gradient(value)._node, other.astype(value.dtype)._node))


def where_wanted(cotangents: Sequence[td.Array], wanted: Sequence[bool]) -> list[Optional]:
    return [x if is_wanted else None for x, is_wanted in zip(cotangents, wanted)]


def pulled_back(
    function: Callable[..., td.Array], grad: td.Array, operands: Sequence[Any], wanted: Sequence[bool] = (True,)
) -> list[Any]:
    """A backward op, as Treadle's derivative of the forward one. The compiler drops what it does not need of that."""

    def of_wanted(*given: td.Array) -> td.Array:
        remaining = iter(given)
        return function(*(next(remaining) if is_wanted else x for x, is_wanted in zip(operands, wanted)))

    result, pull = td.vjp(of_wanted, *(x for x, is_wanted in zip(operands, wanted) if is_wanted))
    found = iter(pull(grad.astype(result.dtype)))
    return [next(found) if is_wanted else None for is_wanted in wanted]
