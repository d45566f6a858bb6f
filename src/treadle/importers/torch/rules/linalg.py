"""Factors, solvers, distances and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import is_zero, pulled_back, wide, with_derivative_of
from treadle.importers.torch.rules.reductions import norm
from treadle.importers.torch.rules.registry import rule, rules
from treadle.ir.dtypes import KIND


def _adjoint(x: td.Array) -> td.Array:
    return td.conj(x.mT) if KIND[x.dtype] == "c" else x.mT


def _hermitian(x: td.Array, upper: bool) -> td.Array:
    """The matrix that one triangle stands for. Both triangles share the derivative."""
    lower = _adjoint(x) if upper else x
    return with_derivative_of(td.tril(lower) + _adjoint(td.tril(lower, -1)), x)


def _info(is_faulty: td.Array, check_errors: bool) -> td.Array:
    """LAPACK's status: the place of the first faulty pivot counted from 1, or 0."""
    if check_errors:
        td.check(~is_faulty, "A matrix could not be factored.")
    count = is_faulty.shape[-1]
    return td.where(is_faulty, td.arange(1, count + 1), count + 1).min(-1, initial=count + 1) % (count + 1)


@rule("linalg_lu_factor_ex")
def _lu(x: td.Array, *, pivot: bool = True, check_errors: bool = False) -> list[td.Array]:
    """The factors, the pivots counted from 1, and the status."""
    if not pivot or x.shape[-2] != x.shape[-1]:
        raise Unsupported("a matrix that is not square" if pivot else "pivot=False")
    factors, pivots = td.linalg.lu_factor(x)
    return [factors, pivots + 1, _info(td.linalg.diagonal(factors) == 0, check_errors)]


@rule("linalg_cholesky_ex")
def _cholesky(x: td.Array, *, upper: bool = False, check_errors: bool = False) -> list[td.Array]:
    """A matrix that is not positive definite gives NaN, and a positive status that need not be LAPACK's."""
    factor = td.linalg.cholesky(_hermitian(x, upper), upper=upper, check=False)
    return [factor, _info(td.isnan(td.linalg.diagonal(factor)), check_errors)]


def _from_side(solve: Callable[..., td.Array], a: td.Array, b: td.Array, left: bool) -> td.Array:
    return solve(a, b) if left else solve(a.mT, b.mT).mT


@rule("_linalg_solve_ex")
def _solve(a: td.Array, b: td.Array, *, left: bool = True, check_errors: bool = False) -> list[td.Array]:
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    x = _from_side(partial(td.linalg.solve, check=False), a, b[..., None] if is_vector else b, left)
    return [x[..., 0] if is_vector else x, *_lu(a, check_errors=check_errors)]


@rule("linalg_solve_triangular")
def _solve_triangular(a: td.Array, b: td.Array, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    solve = partial(td.linalg.solve_triangular, lower=upper != left, unit_diagonal=unitriangular, check=False)
    return _from_side(solve, a, b, left)


@rule("linalg_lu_solve")
def _lu_solve(factors: td.Array, pivots: td.Array, b: td.Array, *, left: bool = True, adjoint: bool = False) -> Any:
    x = td.linalg.lu_solve((factors, pivots - 1), b if left else _adjoint(b), 2 * (adjoint == left), check=False)
    return x if left else _adjoint(x)


@rule("_linalg_eigh")
def _eigh(x: td.Array, triangle: str = "L", compute_v: bool = True) -> Sequence[td.Array]:
    x = _hermitian(x, triangle.upper() == "U")
    return td.linalg.eigh(x) if compute_v else (td.linalg.eigvalsh(x), td.zeros(0))


@rule("_linalg_svd")
def _svd(x: td.Array, full_matrices: bool = False, compute_uv: bool = True) -> Sequence[td.Array]:
    if compute_uv:
        return td.linalg.svd(x, full_matrices=full_matrices)
    return td.zeros(0), td.linalg.svdvals(x), td.zeros(0)


rules(
    {
        "linalg_inv_ex": lambda x, *, check_errors=False: (
            td.linalg.inv(x, check=False),
            _lu(x, check_errors=check_errors)[2],
        ),
        "_linalg_det": lambda x: (td.linalg.det(x), *_lu(x)[:2]),
        "_linalg_slogdet": lambda x: (*td.linalg.slogdet(x), *_lu(x)[:2]),
        "_linalg_check_errors": lambda info, name, *, is_matrix: td.check(
            info == 0, f"{name} could not factor a matrix."
        ),
        "linalg_qr": lambda x, mode="reduced": (
            (td.zeros(0), td.linalg.qr(x)[1]) if mode == "r" else td.linalg.qr(x, mode=mode)
        ),
        "linalg_matrix_exp": td.linalg.expm,
        "cholesky_solve": lambda b, factor, upper=False: td.linalg.cho_solve((factor, not upper), b, check=False),
    }
)


def _distances(x: td.Array, y: td.Array, p: float, compute_mode: int | None = None) -> td.Array:
    return norm(wide(x)[..., :, None, :] - wide(y)[..., None, :, :], p, [-1])


def _pair_distances(x: td.Array, p: float = 2.0) -> td.Array:
    first, second = td.triu_indices(x.shape[0], 1)
    return norm(wide(x)[first] - wide(x)[second], p, [-1])


@rule("_cdist_backward")
def _distances_backward(grad: td.Array, x: td.Array, y: td.Array, p: float, result: td.Array) -> td.Array:
    if is_zero(grad.size) or is_zero(x.size):
        return td.zeros_like(x)
    rows = td.broadcast_to(x, (*grad.shape[:-2], *x.shape[-2:]))
    return pulled_back(lambda x: _distances(x, y, p), grad, [rows])[0]


#: The `norm` of a forward and of an inverse transform that divides by 1, by the root of the length, or by the length.
_FORWARD, _INVERSE = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")
rules(
    {
        "_cdist_forward": _distances,
        "_pdist_forward": _pair_distances,
        "_pdist_backward": lambda grad, x, p, result: pulled_back(lambda x: _pair_distances(x, p), grad, [x])[0],
        "_fft_r2c": lambda x, dims, scaling, onesided: (td.fft.rfftn if onesided else td.fft.fftn)(
            x, None, dims, _FORWARD[scaling]
        ),
        "_fft_c2c": lambda x, dims, scaling, forward: (
            td.fft.fftn(x, None, dims, _FORWARD[scaling]) if forward else td.fft.ifftn(x, None, dims, _INVERSE[scaling])
        ),
        "_fft_c2r": lambda x, dims, scaling, last: td.fft.irfftn(
            x, [*(x.shape[dim] for dim in dims[:-1]), last], dims, _INVERSE[scaling]
        ),
    }
)
