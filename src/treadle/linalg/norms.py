"""Norms of vectors and matrices, and condition numbers."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from treadle import ops
from treadle.core.array import Array
from treadle.core.convert import as_node
from treadle.ir import dtypes
from treadle.ir.errors import AxisError, ShapeError
from treadle.ir.scope import here
from treadle.linalg.arguments import as_matrices, widened
from treadle.linalg.factors import blamed
from treadle.linalg.singular import singular_values
from treadle.linalg.solving import inverse
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, Axes, as_axes, count_of, sizes_of
from treadle.ops.centring import root, squared_magnitude
from treadle.ops.recipes import by_recipe

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _extreme(name: str, x: Array, axes: tuple[int, ...], sign: float) -> Array:
    """The greatest of some magnitudes, or with a negative `sign` the least. The axes stay."""
    if all(sizes_of(x)[axis] != 0 for axis in axes):
        return (ops.max if sign > 0 else ops.min)(x, axes, keepdims=True)
    if sign < 0:
        raise ShapeError(f"{name} of a negative order needs at least one element, but got none.{here()}")
    return x.sum(axes, keepdims=True)


def factored_norm(name: str, x: Array, axes: tuple[int, ...], power: float) -> tuple[Array, Array | int]:
    """The norm of `x / scale`, and a scale that keeps its powers within the dtype's range. The axes stay."""
    magnitude = abs(x)
    if math.isinf(power):
        return _extreme(name, magnitude, axes, power), 1
    if power == 0:
        return (x != 0).astype(magnitude.dtype).sum(axes, keepdims=True), 1
    scale: Array | int = 1
    if count_of(x) != 0:
        # Only where the powers could leave the dtype's range, so that everywhere else no rounding is added.
        peak = ops.stop_gradient(_extreme(name, magnitude, axes, power))
        limit = float(np.finfo(peak.dtype).max) ** (0.5 / max(abs(power), 1))
        is_extreme = ((peak > limit) & (peak < math.inf)) | ((peak < 1 / limit) & (peak > 0))
        scale = ops.where(is_extreme, peak, 1)
    if power == 2:
        return root(squared_magnitude(x / scale).sum(axes, keepdims=True)), scale
    total = ((magnitude / scale) ** power).sum(axes, keepdims=True)
    if power < 0:
        return total ** (1 / power), scale
    # As with `abs`, the derivative at zero is zero.
    return ops.where(total == 0, 0, ops.where(total == 0, 1, total) ** (1 / power)), scale


def _vector_norm(name: str, x: Array, axes: tuple[int, ...], order: Any) -> Array:
    """The vector norm along these axes, which are kept."""
    order = 2 if order is None else order
    if not isinstance(order, Real) or math.isnan(order):
        raise ValueError(f"{name} needs a number for the order of a vector norm, but got {order!r}.{here()}")
    if order == 1:  # which overflows only if the result does
        return abs(x).sum(axes, keepdims=True)
    scaled, scale = factored_norm(name, x, axes, float(order))
    return scaled * scale


def _matrix_norm(name: str, a: Array, order: Any, check: bool) -> Array:
    """The matrix norm over the last two axes, which are kept."""
    if not isinstance(order, str | Real) or order not in _MATRIX_ORDERS:
        raise ValueError(f"{name} needs one of {_MATRIX_ORDERS} for a matrix norm, but got {order!r}.{here()}")
    if order == "fro":
        return _vector_norm(name, a, (-2, -1), 2)
    if order == "nuc":
        return singular_values(blamed(name, check), a).sum(-1)[..., None, None]
    sign = float(order)
    if abs(sign) == 2:
        return _extreme(name, singular_values(blamed(name, check), a)[..., None], (-2, -1), sign)
    return _extreme(name, abs(a).sum(-2 if abs(sign) == 1 else -1, keepdims=True), (-2, -1), sign)


def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float | None = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)`, or its limit at either infinity. Order 0 counts what is not zero."""
    (wide,), dtype = widened("vector_norm", x)
    axes = as_axes("vector_norm", axis, as_node(wide))
    result = _vector_norm("vector_norm", wide, axes, ord).astype(dtypes.real_dtype(dtype))
    return result if keepdims else result.squeeze(axes)


def matrix_norm(
    x: ArrayLike, /, *, keepdims: bool = False, ord: float | str | None = "fro", check: bool = True
) -> Array:
    """The norm of each matrix. `ord` is "fro", "nuc", or 1, 2 or infinity with either sign."""
    a, dtype = as_matrices("matrix_norm", x)
    result = _matrix_norm("matrix_norm", a, "fro" if ord is None else ord, check).astype(dtypes.real_dtype(dtype))
    return result if keepdims else result[..., 0, 0]


@by_recipe
@explained
def norm(
    x: ArrayLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False, *, check: bool = True
) -> Array:
    """NumPy's `norm`: of vectors along one axis, or of matrices along two. By default, the root of all squares."""
    (wide,), dtype = widened("norm", x)
    axes = as_axes("norm", axis, as_node(wide))
    if ord is None or len(axes) == 1:
        result = _vector_norm("norm", wide, axes, ord)
    elif len(axes) == 2:
        result = ops.moveaxis(_matrix_norm("norm", ops.moveaxis(wide, axes, (-2, -1)), ord, check), (-2, -1), axes)
    else:
        raise AxisError(
            f"norm of order {ord!r} needs one axis or two, but got {len(axes)} of {wide.shape}. Pass axis=, or use "
            f"vector_norm.{here()}"
        )
    return (result if keepdims else result.squeeze(axes)).astype(dtypes.real_dtype(dtype))


def cond(x: ArrayLike, /, p: float | str | None = None, *, check: bool = True) -> Array:
    """The condition number in the matrix norm of order `p`, by default 2. It is infinite for a singular matrix."""
    is_spectral = p is None or p in (2, -2)
    a, dtype = as_matrices("cond", x, square=not is_spectral)
    if 0 in sizes_of(a)[-2:]:
        raise ShapeError(f"cond needs a matrix with at least one element, but got the shape {a.shape}.{here()}")
    if is_spectral:
        s = singular_values(blamed("cond", check), a)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        inverted = inverse(None, a)
        is_singular = ~ops.isfinite(inverted).all((-2, -1), keepdims=True)
        ratio = _matrix_norm("cond", a, p, check) * _matrix_norm("cond", ops.where(is_singular, 0, inverted), p, check)
        ratio = ops.where(is_singular, math.nan, ratio)[..., 0, 0]
    is_infinite = ops.isnan(ratio) & ~ops.isnan(a).any((-2, -1))
    return ops.where(is_infinite, math.inf, ratio).astype(dtypes.real_dtype(dtype))
