"""The LU factorisation with partial pivoting, in SciPy's form."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ops
from treadle.core.array import Array
from treadle.ir import dtypes
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.linalg.arguments import as_matrices, identity_like
from treadle.linalg.factors import Factors, blamed, run
from treadle.linalg.solving import solve_by, solved
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.primitives import lapack
from treadle.transforms.control_flow import scan


class LUResult(NamedTuple):
    lu: Array
    pivots: Array


def _order(pivots: Array, *, inverse: bool = False) -> Array:
    """Where each row came from, after row `i` was swapped with row `pivots[i]` in turn. Or else where it went."""
    *stack, n = sizes_of(pivots)
    if 0 in sizes_of(pivots):
        return pivots
    swaps = pivots.reshape(-1, n).T
    each = ops.arange(swaps.shape[1])

    def swap(order: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        row, others = step
        return order.at[others, each].set(order[row]).at[row].set(order[others, each]), None

    rows = ops.arange(n, dtype=pivots.dtype)
    order, _ = scan(swap, ops.broadcast_to(rows[:, None], swaps.shape), (rows, swaps), reverse=inverse)
    return order.T.reshape(*stack, n)


def _rows(x: Array, order: Array) -> Array:
    x, order = ops.broadcast_arrays(x, order[..., None])
    return ops.take_along_axis(x, order, -2)


def _tangent(da: Array, a: Array, lu: Array, pivots: Array) -> Array:
    """`inverse(l) @ da @ inverse(u)` has the change of `l` below its diagonal, and that of `u` elsewhere."""
    both = solved(None, lu.mT, solved(None, lu, _rows(da, _order(pivots)), "unit lower").mT, "lower").mT
    return ops.where(identity_like(lu), 1, ops.tril(lu)) @ ops.tril(both, -1) + ops.triu(both) @ ops.triu(lu)


lu_result = Factors("lu_result", _tangent, None)


def lu_factor(x: ArrayLike, /) -> LUResult:
    """`L` below the diagonal and `U` from it on, and the row that each was swapped with. `L` has a diagonal of ones."""
    a, dtype = as_matrices("lu_factor", x, square=True)
    a, lu, pivots = run(None, lapack.lu, [a])
    pivots = ops.real(pivots).astype(dtypes.int32)
    return LUResult(lu_result(a, lu, pivots)[0].astype(dtype), pivots)


def lu_solve(
    lu_and_pivots: tuple[ArrayLike, ArrayLike], b: ArrayLike, /, trans: int = 0, *, check: bool = True
) -> Array:
    """As `solve`, from what `lu_factor` gave. With `trans=1` the matrix is transposed, and with 2 conjugated too."""
    if not isinstance(lu_and_pivots, tuple | list) or len(lu_and_pivots) != 2:
        raise TypeError(f"lu_solve needs the pair that lu_factor gives, and then the right-hand side.{here()}")
    if trans not in (0, 1, 2):
        raise ValueError(f"lu_solve needs 0, 1 or 2 for trans, but got {trans!r}.{here()}")
    pivots, caller = ops.asarray(lu_and_pivots[1]), blamed("lu_solve", check)
    if not dtypes.is_integer(pivots.dtype):
        raise DTypeError(f"lu_solve needs integer pivots, but got {pivots.dtype}.{here()}")

    def substitute(lu: Array, b: Array) -> Array:
        if sizes_of(pivots) != sizes_of(lu)[:-1]:
            raise ShapeError(f"lu_solve needs a pivot for each row of {lu.shape}, but got {pivots.shape}.{here()}")
        if not trans:
            return solved(caller, lu, solved(None, lu, _rows(b, _order(pivots)), "unit lower"), "upper")
        lu = (ops.conj(lu) if trans == 2 else lu).mT
        return _rows(solved(None, lu, solved(caller, lu, b, "lower"), "unit upper"), _order(pivots, inverse=True))

    return solve_by("lu_solve", lu_and_pivots[0], b, substitute)
