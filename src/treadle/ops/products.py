"""Products of vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.core.array import Array, wrap
from treadle.core.convert import promote
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, Axes, DTypeLike, as_axes, as_axis, as_int, sizes_of
from treadle.ops.precision import factors
from treadle.ops.recipes import by_recipe
from treadle.primitives.arithmetic import mul
from treadle.primitives.complex import conjugate
from treadle.primitives.matmul import multiply_matrices
from treadle.primitives.views import broadcast, broadcast_shapes, move_axis, reshape, transpose
from treadle.rewrites.attention_matching import as_attention

__all__ = ["dot", "inner", "kron", "matmul", "outer", "tensordot", "vdot", "vecdot"]


@by_recipe
def matmul(x: ArrayLike, y: ArrayLike, /, *, dtype: DTypeLike = None) -> Array:
    """`x @ y`: a product of the last two axes, with the others broadcast. A vector is a row or a column.

    `dtype` is a wider one to accumulate in and return, such as int32 for int8 operands, or float32 for bfloat16.
    """
    return wrap(matrix_product(*factors("matmul", (x, y), dtype)))


def matrix_product(left: Node, right: Node) -> Node:
    """`matmul` of operands whose dtype has been chosen, and which `autocast` therefore leaves alone."""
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
    return reshape(as_attention(multiply_matrices(left, right)), shape)


def _contracted(name: str, left: Node, right: Node, left_axes: Sequence[int], right_axes: Sequence[int]) -> Array:
    """A sum of products over pairs of axes. The result has the other axes of `left`, then those of `right`."""
    inner = [sizes_of(left)[axis] for axis in left_axes]
    if inner != [right.shape[axis] for axis in right_axes]:
        raise ShapeError(
            f"{name} needs the inner sizes to match, but got {left.shape} and {right.shape}, "
            f"summed over the axes {list(left_axes)} and {list(right_axes)}.{here()}"
        )
    row_axes = [axis for axis in range(len(left.shape)) if axis not in left_axes]
    column_axes = [axis for axis in range(len(right.shape)) if axis not in right_axes]
    rows, columns = [sizes_of(left)[axis] for axis in row_axes], [sizes_of(right)[axis] for axis in column_axes]
    left = reshape(transpose(left, [*row_axes, *left_axes]), (math.prod(rows), math.prod(inner)))
    right = reshape(transpose(right, [*right_axes, *column_axes]), (math.prod(inner), math.prod(columns)))
    return wrap(reshape(matrix_product(left, right), (*rows, *columns)))


def tensordot(x: ArrayLike, y: ArrayLike, /, axes: int | Sequence[Axes] = 2) -> Array:
    """A sum of products over the last `axes` axes of `x` and the first of `y`, or over two lists of axes."""
    left, right = factors("tensordot", (x, y))
    if not isinstance(axes, Sequence):
        count = as_int("tensordot", axes)
        if not 0 <= count <= min(len(left.shape), len(right.shape)):
            raise ShapeError(f"tensordot cannot sum over {count} axes of {left.shape} and {right.shape}.{here()}")
        axes = (range(-count, 0), range(count))
    if len(axes) != 2:
        raise ShapeError(f"tensordot needs a count of axes, or those of each operand, but got {axes}.{here()}")
    return _contracted(
        "tensordot", left, right, as_axes("tensordot", axes[0], left), as_axes("tensordot", axes[1], right)
    )


@by_recipe
def dot(x: ArrayLike, y: ArrayLike, /, *, dtype: DTypeLike = None) -> Array:
    """NumPy's `dot`: a sum over the last axis of `x` and the second last, or only, axis of `y`.

    `dtype` is a wider one to accumulate in and return, as in `matmul`.
    """
    left, right = factors("dot", (x, y), dtype)
    if not left.shape or not right.shape:
        return wrap(mul(left, right))
    return _contracted("dot", left, right, [len(left.shape) - 1], [max(len(right.shape) - 2, 0)])


@by_recipe
def inner(x: ArrayLike, y: ArrayLike, /) -> Array:
    """A sum of products over the last axis of each."""
    left, right = factors("inner", (x, y))
    if not left.shape or not right.shape:
        return wrap(mul(left, right))
    return _contracted("inner", left, right, [len(left.shape) - 1], [len(right.shape) - 1])


@by_recipe
def vecdot(x: ArrayLike, y: ArrayLike, /, *, axis: int = -1) -> Array:
    """The sum of `conj(x) * y` along an axis of each. The other axes broadcast."""
    nodes = factors("vecdot", (x, y))
    left, right = (move_axis(node, as_axis("vecdot", axis, node), len(node.shape) - 1) for node in nodes)
    batch = broadcast_shapes(left.shape[:-1], right.shape[:-1])
    if left.shape[-1] != right.shape[-1] or batch is None:
        raise ShapeError(
            f"vecdot needs equal sizes on axis {axis}, and other axes that broadcast together, "
            f"but got {nodes[0].shape} and {nodes[1].shape}.{here()}"
        )
    rows, columns = wrap(conjugate(left))[..., None, :], wrap(right)[..., None]
    return wrap(reshape(matrix_product(rows._node, columns._node), batch))


@by_recipe
def vdot(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`vecdot` of the flattened arrays."""
    left, right = factors("vdot", (x, y))
    return vecdot(wrap(left).ravel(), wrap(right).ravel())


def kron(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The Kronecker product: a block `y` for each element of `x`, scaled by it."""
    left, right = promote("kron", (x, y))
    rank = max(len(left.shape), len(right.shape))
    blocks, block = ((1,) * (rank - len(node.shape)) + node.shape for node in (left, right))
    left = reshape(left, tuple([n for size in blocks for n in (size, 1)]))
    right = reshape(right, tuple([n for size in block for n in (1, size)]))
    return wrap(reshape(mul(left, right), tuple([count * size for count, size in zip(blocks, block)])))


@by_recipe
def outer(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The product of each element of `x` with each of `y`."""
    left, right = promote("outer", (x, y))
    return wrap(mul(reshape(left, (math.prod(sizes_of(left)), 1)), reshape(right, (math.prod(sizes_of(right)),))))
