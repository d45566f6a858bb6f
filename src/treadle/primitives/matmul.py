"""Matrix multiplication."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, accumulator, bool_, float32, float64, int32, int64, is_complex, is_float, widest
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.shapes.sizes import Shape, Size, product
from treadle.primitives.arithmetic import mul, sub
from treadle.primitives.complex import complex_, imag, real
from treadle.primitives.elementwise import add, cast
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.views import broadcast, move_axis, reshape, with_batch

DTYPES = (float32, float64, int32, int64)


class Matmul(Primitive):
    """`(*batch, m, k) @ (*batch, k, n)`, in one of `DTYPES`. Integers wrap."""

    name = "matmul"

    def __call__(self, left: Node, right: Node) -> Node:
        return self.bind((left, right))

    def infer(self, inputs: Sequence[Node]) -> tuple[Shape, DType]:
        left, right = inputs
        a, b = left.shape, right.shape
        if len(a) < 2 or len(a) != len(b) or a[:-2] != b[:-2] or a[-1] != b[-2]:
            raise ShapeError(f"matmul needs (*batch, m, k) @ (*batch, k, n), but got {a} @ {b}.")
        if left.dtype is not right.dtype or left.dtype not in DTYPES:
            raise DTypeError(f"matmul cannot accumulate {left.dtype} @ {right.dtype}.")
        return (*a[:-1], b[-1]), left.dtype

    def reference(self, node: Node, left: NDArray, right: NDArray) -> Any:
        return np.matmul(left, right, dtype=widest(node.dtype)).astype(node.dtype)

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        (left, right), (d_left, d_right) = inputs, tangents
        terms = [d_left and self(d_left, right), d_right and self(left, d_right)]
        return reduce(add, [term for term in terms if term])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        left, right = inputs
        return self(transposed(left), cotangent) if position else self(cotangent, transposed(right))

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        left, right = inputs
        if len(right.shape) == 2:
            return times_matrix(left, right)
        if len(left.shape) == 2:
            return transposed(times_matrix(transposed(right), transposed(left)))
        return self(with_batch(left, mapped[0], size), with_batch(right, mapped[1], size))

    def simplify(self, inputs: Sequence[Node]) -> Node | None:
        # With a vector for an operand, no element is used twice, and tiles have nothing to offer.
        left, right = inputs
        sizes = (*left.shape[-2:], right.shape[-1])
        return by_summation(left, right) if 1 in sizes or 0 in sizes else None

    def needs_stored(self, node: Node, position: int) -> bool:
        return True


matmul = Matmul()


def transposed(x: Node) -> Node:
    """Swap the last two axes."""
    return move_axis(x, len(x.shape) - 1, len(x.shape) - 2)


def times_matrix(stack: Node, matrix: Node) -> Node:
    """`(*batch, m, k) @ (k, n)` as one tall product, so that the matrix's gradient is one product too."""
    rows = reshape(stack, (product(stack.shape[:-1]), stack.shape[-1]))
    return reshape(matmul(rows, matrix), (*stack.shape[:-1], matrix.shape[-1]))


def multiply_matrices(left: Node, right: Node) -> Node:
    """`(*batch, m, k)` times `(*batch, k, n)` or `(k, n)`, in any dtype."""
    dtype = left.dtype
    if is_complex(dtype):
        (a, b), (c, d) = ((real(z), imag(z)) for z in (left, right))
        times = multiply_matrices
        return complex_(sub(times(a, c), times(b, d)), add(times(a, d), times(b, c)))
    if dtype is bool_:
        return by_summation(left, broadcast(right, (*left.shape[:-2], *right.shape[-2:])))
    wide = accumulator(dtype) if is_float(dtype) else int64 if dtype.itemsize == 8 else int32
    left, right = (cast.to(x, wide) for x in (left, right))
    return cast.to(times_matrix(left, right) if len(right.shape) == 2 else matmul(left, right), dtype)


def by_summation(left: Node, right: Node) -> Node:
    """The product of operands of any dtype, as a sum of elementwise products."""
    *batch, rows, inner = left.shape
    columns = right.shape[-1]
    terms = mul(reshape(left, (*batch, rows, inner, 1)), reshape(right, (*batch, 1, inner, columns)))
    return reshape(reduce_sum(terms, [len(batch) + 1]), (*batch, rows, columns))
