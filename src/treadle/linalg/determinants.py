"""Determinants, whose derivatives of every order exist at singular matrices too."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir import dtypes
from treadle.linalg.arguments import as_matrices
from treadle.linalg.factors import Factors, run
from treadle.linalg.solving import inverse
from treadle.ops.arguments import ArrayLike
from treadle.primitives import lapack
from treadle.primitives.cofactors import cofactors


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _det_tangent(da: Array, a: Array, *_: Array) -> Array:
    return (wrap(cofactors.bind([as_node(a)])) * da).sum((-2, -1))


def _relative_change(da: Array, a: Array) -> Array:
    return (inverse(None, a).mT * da).sum((-2, -1))


def _sign_tangent(da: Array, a: Array, det: Array, sign: Array, logarithm: Array) -> Array:
    if not dtypes.is_complex(a.dtype):
        return ops.zeros_like(sign)
    change = _relative_change(da, a)
    return sign * (change - ops.real(change))


def _logarithm_tangent(da: Array, a: Array, *_: Array) -> Array:
    return ops.real(_relative_change(da, a))


det_result = Factors("det_result", _det_tangent, _sign_tangent, _logarithm_tangent)


def _determinant(a: Array) -> list[Array]:
    a, value, sign, logarithm = run(None, lapack.det, [a])
    return det_result(a, value, sign, ops.real(logarithm))


def det(x: ArrayLike, /) -> Array:
    """The determinant."""
    a, dtype = as_matrices("det", x, square=True)
    return _determinant(a)[0].astype(dtype)


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude. For a singular matrix, 0 and `-inf`."""
    a, dtype = as_matrices("slogdet", x, square=True)
    _, sign, logarithm = _determinant(a)
    return SlogdetResult(sign.astype(dtype), logarithm.astype(dtypes.real_dtype(dtype)))
