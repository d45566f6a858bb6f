"""The diagonals of matrices. Number 0 is the main one, and those above it are positive."""

from __future__ import annotations

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import smaller
from treadle.ops import reductions
from treadle.ops.arguments import ArrayLike, DTypeLike, as_axes, as_int, sizes_of
from treadle.ops.creation import against_diagonal
from treadle.primitives import views
from treadle.primitives.elementwise import select
from treadle.primitives.indexing import gather
from treadle.primitives.logic import eq

__all__ = ["diag", "diagonal", "trace"]


def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A diagonal of two axes, which becomes the last axis."""
    node, offset = as_node(x), as_int("diagonal", offset)
    axes = as_axes("diagonal", (axis1, axis2), node)
    node = views.transpose(node, [*axes, *(axis for axis in range(len(node.shape)) if axis not in axes)])
    starts = max(-offset, 0), max(offset, 0)
    count = max(smaller(*(size - start for size, start in zip(sizes_of(node), starts))), 0)
    positions = [views.slice_.along(views.iota(size), 0, count and s, count) for size, s in zip(node.shape, starts)]
    return wrap(views.move_axis(gather(node, positions), 0, len(node.shape) - 2))


def diag(x: ArrayLike, /, k: int = 0) -> Array:
    """The `k`th diagonal of a matrix, or a square matrix with a vector on that diagonal."""
    node, k = as_node(x), as_int("diag", k)
    if len(node.shape) == 2:
        return diagonal(wrap(node), k)
    if len(node.shape) != 1:
        raise ShapeError(f"diag needs a vector or a matrix, but got {node.shape}. For a stack, use diagonal.{here()}")
    size = sizes_of(node)[0] + abs(k)
    return wrap(select(against_diagonal("diag", eq, size, size, k), views.pad(node, [max(k, 0)], (size,)), 0))


def trace(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None) -> Array:
    """The sum of a diagonal."""
    return reductions.sum(diagonal(wrap(reductions.as_terms(x, dtype)), offset, axis1, axis2), -1, dtype=dtype)
