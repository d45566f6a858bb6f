"""Products of vectors and matrices."""

from __future__ import annotations

import math

from treadle.core.array import Array, wrap
from treadle.core.convert import promote
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.primitives.arithmetic import mul
from treadle.primitives.matmul import multiply_matrices
from treadle.primitives.views import broadcast, broadcast_shapes, move_axis, reshape

__all__ = ["dot", "matmul", "outer"]


def matmul(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x @ y`: a product of the last two axes, with the others broadcast. A vector is a row or a column."""
    left, right = promote("matmul", (x, y))
    a, b = left.shape, right.shape
    if not a or not b:
        raise ShapeError(f"matmul needs at least one axis each, but got {a} @ {b}. To scale, use *.{here()}")
    if a[-1] != b[-min(len(b), 2)]:
        advice = " Did you mean to transpose the second operand?" if a[-1] == b[-1] else ""
        raise ShapeError(f"matmul needs the inner sizes to match, but got {a} @ {b}.{advice}{here()}")
    batch = broadcast_shapes(a[:-2], b[:-2])
    if batch is None:
        raise ShapeError(f"matmul needs leading axes that broadcast together, but got {a} @ {b}.{here()}")
    shape = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    left, right = reshape(left, a if len(a) > 1 else (1, *a)), reshape(right, b if len(b) > 1 else (*b, 1))
    left = broadcast(left, batch + left.shape[-2:])
    right = right if len(right.shape) == 2 else broadcast(right, batch + right.shape[-2:])
    return wrap(reshape(multiply_matrices(left, right), shape))


def dot(x: ArrayLike, y: ArrayLike, /) -> Array:
    """NumPy's `dot`: a sum over the last axis of `x` and the second last, or only, axis of `y`."""
    left, right = promote("dot", (x, y))
    if not left.shape or not right.shape:
        return wrap(mul(left, right))
    right_axis = max(len(right.shape) - 2, 0)
    if left.shape[-1] != right.shape[right_axis]:
        raise ShapeError(f"dot needs the inner sizes to match, but got {left.shape} and {right.shape}.{here()}")
    right = move_axis(right, right_axis, 0)
    inner, *others = sizes_of(right)
    product = matmul(wrap(left), wrap(reshape(right, (inner, math.prod(others)))))
    return wrap(reshape(product._node, (*left.shape[:-1], *others)))


def outer(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The product of each element of `x` with each of `y`."""
    left, right = promote("outer", (x, y))
    return wrap(mul(reshape(left, (math.prod(sizes_of(left)), 1)), reshape(right, (math.prod(sizes_of(right)),))))
