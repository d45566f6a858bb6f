"""The decompositions with a triangular factor: Cholesky's and QR."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ops
from treadle.core.array import Array
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import smaller
from treadle.linalg.arguments import adjoint, as_matrices, identity_like
from treadle.linalg.bases import completed, hermitian_part
from treadle.linalg.factors import Factors, blamed, run
from treadle.linalg.solving import solved
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.primitives import lapack


class QRResult(NamedTuple):
    Q: Array
    R: Array


def _lower_half(x: Array) -> Array:
    """The lower triangle, with half of the diagonal."""
    return ops.where(identity_like(x), x / 2, ops.tril(x))


def _cholesky_tangent(da: Array, a: Array, lower: Array) -> Array:
    whitened = solved(None, lower, adjoint(solved(None, lower, da, "lower")), "lower")
    return lower @ _lower_half(whitened)


cholesky_result = Factors("cholesky_result", _cholesky_tangent)


def cholesky(x: ArrayLike, /, *, upper: bool = False, check: bool = True) -> Array:
    """The lower triangular `L` for which `L @ conj(L).mT` is `x`, or with `upper`, `conj(L).mT`."""
    a, dtype = as_matrices("cholesky", x, square=True)
    (lower,) = cholesky_result(*run(blamed("cholesky", check), lapack.cholesky, [hermitian_part(a)]))
    return (adjoint(lower) if upper else lower).astype(dtype)


def _qr_changes(da: Array, q: Array, r: Array) -> tuple[Array, Array, Array]:
    """`da / r`, its coordinates in `q`, and the rotation of `q`. Of a wide matrix, only the leading square counts."""
    size = q.shape[-1]
    scaled = solved(None, r[..., :size].mT, da[..., :size].mT, "lower").mT
    coordinates = adjoint(q) @ scaled
    half = _lower_half(coordinates)
    return scaled, coordinates, half - adjoint(half)


def _q_tangent(da: Array, a: Array, q: Array, r: Array) -> Array:
    scaled, coordinates, rotation = _qr_changes(da, q, r)
    return q @ rotation if sizes_of(q)[-2] == sizes_of(q)[-1] else scaled + q @ (rotation - coordinates)


def _r_tangent(da: Array, a: Array, q: Array, r: Array) -> Array:
    return ops.triu(adjoint(q) @ da - _qr_changes(da, q, r)[2] @ r)


qr_result = Factors("qr_result", _q_tangent, _r_tangent)


def qr(x: ArrayLike, /, *, mode: str = "reduced") -> QRResult:
    """`Q` with orthonormal columns and an upper triangular `R`, whose product is `x`. "complete" makes `Q` square."""
    a, dtype = as_matrices("qr", x)
    if mode not in ("reduced", "complete"):
        raise ValueError(f'qr needs the mode "reduced" or "complete", but got {mode!r}.{here()}')
    a, all_q, all_r = run(None, lapack.qr, [a], mode == "complete")
    size = smaller(*sizes_of(a)[-2:])
    q, r = qr_result(a, all_q[..., :size], all_r[..., :size, :])
    r = ops.concat([r, all_r[..., size:, :]], -2)
    return QRResult(completed(a, q, all_q).astype(dtype), r.astype(dtype))
