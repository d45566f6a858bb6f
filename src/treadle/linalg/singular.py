"""The singular value decomposition."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ops
from treadle.core.array import Array
from treadle.ir import dtypes
from treadle.linalg.arguments import adjoint, as_matrices
from treadle.linalg.bases import completed, off_diagonal_quotient, outside, over_gaps, with_fixed_phase
from treadle.linalg.factors import Caller, Factors, blamed, run
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.primitives import lapack


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _values_tangent(da: Array, a: Array, u: Array, s: Array, v: Array) -> Array:
    return ops.real(ops.conj(u) * (da @ v)).sum(-2)


def _left_tangent(da: Array, a: Array, u: Array, s: Array, v: Array) -> Array:
    image = da @ v
    core, sums = adjoint(u) @ image, s[..., None, :] + s[..., None]
    skew = core - adjoint(core)  # if it is real, its diagonal is zero even where a singular value is
    spin = skew / sums if dtypes.is_complex(u.dtype) else off_diagonal_quotient(skew, sums)
    change = u @ ((over_gaps(core + adjoint(core), s) + spin) / 2)
    return change if sizes_of(u)[-2] == sizes_of(u)[-1] else change + outside(u, image) / s[..., None, :]


def _right_tangent(da: Array, a: Array, u: Array, s: Array, v: Array) -> Array:
    return _left_tangent(adjoint(da), adjoint(a), v, s, u)


svd_result = Factors("svd_result", _left_tangent, _values_tangent, _right_tangent)
svdvals_result = Factors("svdvals_result", lambda da, a, s: _values_tangent(da, a, *thin_svd(None, a)))


def thin_svd(caller: Caller, a: Array) -> list[Array]:
    """`U`, `S` and `V`, not its adjoint. Only what is indifferent to their phases may be differentiated."""
    a, u, s, vh = run(caller, lapack.svd, [a], False)
    return svd_result(a, u, ops.real(s), adjoint(vh))


def singular_values(caller: Caller, a: Array) -> Array:
    a, s = run(caller, lapack.svdvals, [a])
    return svdvals_result(a, ops.real(s))[0]


def svd(x: ArrayLike, /, *, full_matrices: bool = True, check: bool = True) -> SVDResult:
    """`U`, `S` in descending order and `Vh`. Without `full_matrices`, `(U * S[..., None, :]) @ Vh` is `x`."""
    a, dtype = as_matrices("svd", x)
    a, all_u, s, all_vh = run(blamed("svd", check), lapack.svd, [a], bool(full_matrices))
    all_v, count = adjoint(all_vh), s.shape[-1]
    u, s, v = svd_result(a, all_u[..., :count], ops.real(s), all_v[..., :count])
    v, u = with_fixed_phase(v, u)
    u, v = completed(a, u, all_u), completed(a, v, all_v)
    return SVDResult(u.astype(dtype), s.astype(dtypes.real_dtype(dtype)), adjoint(v).astype(dtype))


def svdvals(x: ArrayLike, /, *, check: bool = True) -> Array:
    """The singular values, in descending order."""
    a, dtype = as_matrices("svdvals", x)
    return singular_values(blamed("svdvals", check), a).astype(dtypes.real_dtype(dtype))
