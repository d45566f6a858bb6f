"""The product of groups of rows with a matrix each, as in a mixture of experts."""

from __future__ import annotations

from treadle.core.array import Array, wrap
from treadle.ir.dtypes import accumulator
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size
from treadle.ops.arguments import ArrayLike
from treadle.ops.precision import factors
from treadle.ops.searching import as_integers
from treadle.primitives.checks import in_range
from treadle.primitives.cumulative import cumulative_sum
from treadle.primitives.elementwise import cast
from treadle.primitives.views import pad
from treadle.rewrites import ragged

__all__ = ["ragged_dot"]


def ragged_dot(x: ArrayLike, w: ArrayLike, /, group_sizes: ArrayLike) -> Array:
    """The first `group_sizes[0]` rows of `x` times `w[0]`, the next `group_sizes[1]` times `w[1]`, and so on.

    `(m, k)` and `(groups, k, n)` give `(m, n)`. The sizes may be computed, and rows past their sum give zeros.
    """
    (rows, weights), sizes = factors("ragged_dot", (x, w)), as_integers("ragged_dot", group_sizes)
    ranks = [len(node.shape) for node in (rows, weights, sizes)]
    if ranks != [2, 3, 1] or weights.shape[:2] != (sizes.shape[0], rows.shape[1]):
        raise ShapeError(
            "ragged_dot needs rows of (m, k), weights of (groups, k, n) and group sizes of (groups,), "
            f"but got {rows.shape}, {weights.shape} and {sizes.shape}.{here()}"
        )
    left, right = (cast.to(node, accumulator(rows.dtype)) for node in (rows, weights))
    return wrap(cast.to(ragged.ragged_dot(left, right, _bounds(sizes, rows.shape[0])), rows.dtype))


def _bounds(sizes: Node, rows: Size) -> Node:
    """Where each group starts, and then where the last ends. Checking each size first keeps the sums from wrapping."""
    sizes = in_range(sizes, 0, rows, "value", "ragged_dot needs group sizes from 0 to the number of rows, but got {}.")
    message = "ragged_dot needs group sizes that add up to no more than the number of rows, but their sum reaches {}."
    return pad(in_range(cumulative_sum(sizes, 0), 0, rows, "value", message), [1], (sizes.shape[0] + 1,))
