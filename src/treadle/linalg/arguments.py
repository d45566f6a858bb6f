"""Checking and widening the matrices that users pass."""

from __future__ import annotations

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.core.convert import promote
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.primitives.views import broadcast_shapes


def widened(name: str, *values: ArrayLike, least_kind: str = "f") -> tuple[list[Array], DType]:
    """The values in the dtype to compute in, and the dtype to give the result."""
    nodes = promote(name, values, least_kind)
    return [wrap(node).astype(dtypes.accumulator(node.dtype)) for node in nodes], nodes[0].dtype


def require_matrices(name: str, x: Array, *, square: bool = False) -> None:
    if x.ndim < 2 or (square and sizes_of(x)[-2] != sizes_of(x)[-1]):
        kind, shape = ("square matrix", "(..., n, n)") if square else ("matrix", "(..., m, n)")
        raise ShapeError(f"{name} needs a {kind} or a stack of them, {shape}, but got the shape {x.shape}.{here()}")


def as_matrices(name: str, x: ArrayLike, *, square: bool = False) -> tuple[Array, DType]:
    """As `widened`, for one stack of matrices."""
    (a,), dtype = widened(name, x)
    require_matrices(name, a, square=square)
    return a, dtype


def as_columns(name: str, a: Array, b: Array) -> Array:
    """The right-hand side of `a @ x = b` as matrices. Only an array of one axis is a vector."""
    columns = b[:, None] if b.ndim == 1 else b
    rows = sizes_of(a)[-2]
    if b.ndim == 0 or sizes_of(columns)[-2] != rows or broadcast_shapes(sizes_of(a)[:-2], sizes_of(b)[:-2]) is None:
        advice = " For a stack of vectors, pass b[..., None]." if b.shape[-1:] == (rows,) else ""
        raise ShapeError(
            f"{name} needs a right-hand side of shape ({rows},) or (..., {rows}, k) whose stack broadcasts with "
            f"that of {a.shape}, but got {b.shape}.{advice}{here()}"
        )
    return columns


def adjoint(x: Array) -> Array:
    """The conjugate transpose."""
    return ops.conj(x).mT


def identity_like(a: Array) -> Array:
    """One identity matrix, with as many rows as `a` has columns."""
    return ops.eye(a.shape[-1], dtype=a.dtype)
