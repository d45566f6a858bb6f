"""Tridiagonal systems, by elimination with partial pivoting. The systems of a stack go side by side."""

from __future__ import annotations

import math

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.linalg.arguments import as_columns, widened
from treadle.linalg.failures import matrix_check
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.primitives import lapack
from treadle.primitives.effects import checked
from treadle.transforms.control_flow import scan

#: Three neighbouring coefficients of an equation, and then its right-hand sides.
Row = tuple[Array, ...]


def _eliminate(held: Row, below: Row) -> tuple[Row, Row]:
    """Of the row in hand and the next, the one that starts larger is final, and clears the start of the other."""
    is_swapped = abs(below[0]) > abs(held[0])
    final, other = ([ops.where(is_swapped, *pair) for pair in zip(*rows)] for rows in ((below, held), (held, below)))
    multiplier = other[0] / ops.where(final[0] == 0, 1, final[0])
    middle, last, b = (x - multiplier * y for x, y in zip(other[1:], final[1:]))
    return (middle, last, ops.zeros_like(last), b), tuple(final)


def _substitute(known: Row, row: Row) -> tuple[Row, Array]:
    x = (row[3] - row[2] * known[1] - row[1] * known[0]) / row[0]
    return (x, known[0]), x


def tridiagonal_solve(dl: ArrayLike, d: ArrayLike, du: ArrayLike, b: ArrayLike, /, *, check: bool = True) -> Array:
    """As `solve`, where row `i` of the matrix has `dl[i]`, `d[i]` and `du[i]`. `dl[0]` and `du[-1]` are not read."""
    (*bands, right), dtype = widened("tridiagonal_solve", dl, d, du, b)
    shape = sizes_of(bands[1])
    if not shape or any(sizes_of(band) != shape for band in bands):
        found = ", ".join(str(band.shape) for band in bands)
        raise ShapeError(f"tridiagonal_solve needs three diagonals of one shape, (..., n), but got {found}.{here()}")
    columns = as_columns("tridiagonal_solve", ops.broadcast_to(bands[1][..., None], (*shape, shape[-1])), right)
    stack, n = ops.broadcast_shapes(shape[:-1], sizes_of(columns)[:-2]), shape[-1]
    x = ops.broadcast_to(columns, (*stack, *sizes_of(columns)[-2:]))
    if n != 0:
        bands[2] = ops.where(ops.arange(n) < n - 1, bands[2], 0)
        rows = [ops.moveaxis(y, -2, 0) for y in (*(band[..., None] for band in bands), x)]
        first = rows[1][0], rows[2][0], ops.zeros_like(rows[2][0]), rows[3][0]
        # A last row of zeros makes the one before it final.
        _, upper = scan(_eliminate, first, tuple(ops.concat([y[1:], ops.zeros_like(y[:1])]) for y in rows))
        failed = (upper[0] == 0).any((0, -1))
        pivots = ops.where(failed[..., None], math.nan, upper[0])
        if check:  # every derivative divides by the pivots too
            token = matrix_check(
                as_node(ops.broadcast_to(failed, stack)), f"tridiagonal_solve {lapack.solve.complaint}"
            )
            pivots = wrap(checked(as_node(pivots), token))
        _, x = scan(_substitute, (ops.zeros_like(first[3]),) * 2, (pivots, *upper[1:]), reverse=True)
        x = ops.moveaxis(x, 0, -2)
    return (x[..., 0] if right.ndim == 1 else x).astype(dtype)
