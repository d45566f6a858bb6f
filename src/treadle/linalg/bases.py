"""What the decompositions share in handling their vectors, which are the columns of a matrix."""

from __future__ import annotations

from treadle import ops
from treadle.core.array import Array
from treadle.ir import dtypes
from treadle.ir.scope import here
from treadle.linalg.arguments import adjoint, identity_like
from treadle.linalg.factors import Factors
from treadle.ops.arguments import sizes_of


def hermitian_part(a: Array) -> Array:
    """The mean of a matrix and its adjoint, written so that a Hermitian one keeps every bit."""
    return a + (adjoint(a) - a) / 2


def off_diagonal_quotient(x: Array, divisor: Array) -> Array:
    """`x / divisor`, with zeros on the diagonal."""
    on_diagonal = identity_like(x)
    return ops.where(on_diagonal, 0, x / ops.where(on_diagonal, 1, divisor))


def over_gaps(x: Array, values: Array) -> Array:
    """`x[i, j] / (values[j] - values[i])`: how far vector `j` turns toward vector `i`."""
    return off_diagonal_quotient(x, values[..., None, :] - values[..., None])


def outside(basis: Array, x: Array) -> Array:
    """The part of the columns of `x` that the orthonormal `basis` does not span."""
    return x - basis @ (adjoint(basis) @ x)


def with_fixed_phase(leader: Array, *followers: Array) -> list[Array]:
    """Rotate complex vectors so that each one's largest element is positive, and the followers by the same phases.

    The derivative rules are free to choose a phase, and so is LAPACK. After this, the choices agree.
    """
    if not dtypes.is_complex(leader.dtype) or sizes_of(leader)[-2] == 0:
        return [leader, *followers]
    is_largest = ops.arange(leader.shape[-2])[:, None] == ops.argmax(abs(leader), -2, keepdims=True)
    largest = ops.where(is_largest, leader, 0).sum(-2, keepdims=True)
    turn = ops.conj(largest) / abs(largest)
    return [x * turn for x in (leader, *followers)]


def _refuse(da: Array, a: Array, vectors: Array) -> Array:
    raise NotImplementedError(
        f"The vectors that complete a basis for a matrix of shape {a.shape[-2:]} are arbitrary, and have no "
        f'derivative. Pass full_matrices=False to svd, or mode="reduced" to qr.{here()}'
    )


complement = Factors("complement", _refuse)


def completed(a: Array, vectors: Array, every: Array) -> Array:
    """The vectors, followed by any further columns of `every`."""
    count = sizes_of(vectors)[-1]
    return vectors if sizes_of(every)[-1] == count else ops.concat([vectors, *complement(a, every[..., count:])], -1)
