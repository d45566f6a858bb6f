"""Rank, the pseudo-inverse and least squares, which all treat small singular values as zero."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from treadle import ops
from treadle.core.array import Array
from treadle.ir import dtypes
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import larger
from treadle.linalg.arguments import adjoint, as_columns, as_matrices, require_matrices, widened
from treadle.linalg.bases import outside
from treadle.linalg.factors import Factors, blamed
from treadle.linalg.singular import singular_values, thin_svd
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.ops.centring import squared_magnitude
from treadle.ops.precision import full_precision
from treadle.primitives.views import broadcast_shapes


class LstsqResult(NamedTuple):
    solution: Array
    residuals: Array
    rank: Array
    singular_values: Array


def _kept(name: str, a: Array, s: Array, rtol: ArrayLike) -> Array:
    """Which singular values count."""
    ratio = ops.asarray(larger(*sizes_of(a)[-2:]) * float(np.finfo(s.dtype).eps) if rtol is None else rtol, s.dtype)
    if broadcast_shapes(sizes_of(ratio), sizes_of(a)[:-2]) != sizes_of(a)[:-2]:
        raise ShapeError(
            f"{name} needs one tolerance, or one for each matrix of {a.shape}, but got the shape {ratio.shape}.{here()}"
        )
    return (s > ratio[..., None] * s[..., :1]) & (s > 0)


def _reciprocal(x: Array, wanted: Array) -> Array:
    return ops.where(wanted, 1 / ops.where(wanted, x, 1), 0)


def _constant_rank_tangent(da: Array, a: Array, x: Array) -> Array:
    """Golub and Pereyra's formula. It has no singular vectors in it, so repeated values do no harm at any order."""
    rows, columns = sizes_of(a)[-2:]
    if rows < columns:  # keeps every square product small
        return adjoint(_constant_rank_tangent(adjoint(da), adjoint(a), adjoint(x)))
    dah = adjoint(da)
    from_range = (x @ adjoint(x)) @ (dah - (dah @ a) @ x)
    from_kernel = (dah @ adjoint(x)) @ x
    return from_range + from_kernel - (x @ a) @ from_kernel - (x @ da) @ x


def _truncated_tangent(da: Array, a: Array, x: Array, kept: Array) -> Array:
    """The tangent of a truncated pseudo-inverse, by divided differences, exact whatever was dropped."""
    u, s, v = thin_svd(None, a)
    g = _reciprocal(s, kept)
    (s_row, g_row, kept_row), (s_column, g_column, kept_column) = (
        [y[index] for y in (s, g, kept)] for index in (np.s_[..., None], np.s_[..., None, :])
    )
    straddles, both = kept_row != kept_column, g_row * g_column
    even = (g_row - g_column) * _reciprocal(s_row - s_column, straddles) - both
    odd = (g_row + g_column) * _reciprocal(s_row + s_column, straddles) + both
    core = adjoint(u) @ da @ v
    within = u @ ((even * (core + adjoint(core)) + odd * (core - adjoint(core))) / 2)
    left, right = outside(u, da @ v) * g_column**2, outside(v, adjoint(da) @ u) * g_column**2
    return v @ adjoint(within + left) + right @ adjoint(u)


pinv_result = Factors("pinv_result", _constant_rank_tangent)
truncated_pinv_result = Factors("truncated_pinv_result", _truncated_tangent, None)


class _PseudoInverse:
    def __init__(self, name: str, a: Array, rtol: ArrayLike, check: bool) -> None:
        u, self.s, v = thin_svd(blamed(name, check), a)
        self.kept = _kept(name, a, self.s, rtol)
        #: Constants, whose product is the pseudo-inverse.
        self.left, self.right = ops.stop_gradient((v * _reciprocal(self.s, self.kept)[..., None, :], adjoint(u)))
        with full_precision():
            x = self.left @ self.right
        self.matrix = (pinv_result(a, x) if rtol is None else truncated_pinv_result(a, x, self.kept))[0]


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike = None, check: bool = True) -> Array:
    """How many singular values exceed `rtol` times the largest. By default that is `max(m, n) * eps`."""
    a, _ = as_matrices("matrix_rank", x)
    return _kept("matrix_rank", a, singular_values(blamed("matrix_rank", check), a), rtol).sum(-1)


def pinv(x: ArrayLike, /, *, rtol: ArrayLike = None, check: bool = True) -> Array:
    """The Moore-Penrose pseudo-inverse, with `rtol` as in `matrix_rank`."""
    a, dtype = as_matrices("pinv", x)
    return _PseudoInverse("pinv", a, rtol, check).matrix.astype(dtype)


def lstsq(x1: ArrayLike, x2: ArrayLike, /, rcond: ArrayLike = None, *, check: bool = True) -> LstsqResult:
    """The least `x` among those that bring `x1 @ x` closest to `x2`. `rcond` is the `rtol` of `matrix_rank`.

    The residuals are the squared distances, one for each column of `x2`, whatever the rank.
    """
    (a, b), dtype = widened("lstsq", x1, x2)
    require_matrices("lstsq", a)
    columns, inverse = as_columns("lstsq", a, b), _PseudoInverse("lstsq", a, rcond, check)
    # The factors, applied in turn, give the more accurate value. Their product has the derivative.
    with full_precision():
        x = inverse.matrix @ columns
        x = x + ops.stop_gradient(inverse.left @ (inverse.right @ columns) - x)
        residuals, real = squared_magnitude(columns - a @ x).sum(-2), dtypes.real_dtype(dtype)
    solution = (x[..., 0] if b.ndim == 1 else x).astype(dtype)
    return LstsqResult(solution, residuals.astype(real), inverse.kept.sum(-1), inverse.s.astype(real))
