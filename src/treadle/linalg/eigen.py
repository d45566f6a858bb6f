"""Eigenvalues and eigenvectors."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ops
from treadle.core.array import Array
from treadle.ir import dtypes
from treadle.linalg.arguments import adjoint, as_matrices
from treadle.linalg.bases import hermitian_part, over_gaps, with_fixed_phase
from treadle.linalg.factors import Caller, Factors, blamed, run
from treadle.linalg.solving import solved
from treadle.ops.arguments import ArrayLike
from treadle.primitives import lapack


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def _hermitian_values_tangent(da: Array, a: Array, w: Array, v: Array) -> Array:
    return ops.real(ops.conj(v) * (da @ v)).sum(-2)


def _hermitian_vectors_tangent(da: Array, a: Array, w: Array, v: Array) -> Array:
    return v @ over_gaps(adjoint(v) @ da @ v, w)


eigh_result = Factors("eigh_result", _hermitian_values_tangent, _hermitian_vectors_tangent)
eigvalsh_result = Factors("eigvalsh_result", lambda da, a, w: _hermitian_values_tangent(da, a, *_eigh(None, a)))


def _eigh(caller: Caller, a: Array) -> list[Array]:
    a, w, v = run(caller, lapack.eigh, [a])
    return eigh_result(a, ops.real(w), v)


def eigh(x: ArrayLike, /, *, check: bool = True) -> EighResult:
    """The eigenvalues of a Hermitian matrix in ascending order, and its eigenvectors as columns."""
    a, dtype = as_matrices("eigh", x, square=True)
    w, v = _eigh(blamed("eigh", check), hermitian_part(a))
    return EighResult(w.astype(dtypes.real_dtype(dtype)), with_fixed_phase(v)[0].astype(dtype))


def eigvalsh(x: ArrayLike, /, *, check: bool = True) -> Array:
    """The eigenvalues of a Hermitian matrix, in ascending order."""
    a, dtype = as_matrices("eigvalsh", x, square=True)
    a, w = run(blamed("eigvalsh", check), lapack.eigvalsh, [hermitian_part(a)])
    return eigvalsh_result(a, ops.real(w))[0].astype(dtypes.real_dtype(dtype))


def _values_tangent(da: Array, a: Array, w: Array, v: Array) -> Array:
    return ops.diagonal(solved(None, v, da @ v), axis1=-2, axis2=-1)


def _vectors_tangent(da: Array, a: Array, w: Array, v: Array) -> Array:
    change = v @ over_gaps(solved(None, v, da @ v), w)
    return change - v * ops.real(ops.conj(v) * change).sum(-2, keepdims=True)  # each keeps its length


eig_result = Factors("eig_result", _values_tangent, _vectors_tangent)


def _eig(name: str, x: ArrayLike, check: bool) -> list[Array]:
    return eig_result(*run(blamed(name, check), lapack.eig, [as_matrices(name, x, square=True)[0]]))


def eig(x: ArrayLike, /, *, check: bool = True) -> EigResult:
    """The eigenvalues of any square matrix, and its right eigenvectors as unit columns. Both are always complex."""
    w, v = _eig("eig", x, check)
    return EigResult(w, *with_fixed_phase(v))


def eigvals(x: ArrayLike, /, *, check: bool = True) -> Array:
    """The eigenvalues of any square matrix. They are always complex."""
    return _eig("eigvals", x, check)[0]
