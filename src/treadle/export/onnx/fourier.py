"""Fourier transforms, in terms of those that ONNX Runtime does well.

Its `DFT` is accurate for powers of two. At other lengths it loses three digits, and takes ten times as long. So a short
transform is a product with the DFT matrix, and any other is a convolution by transforms of a power of two.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.compiler.passes.chirps import (
    as_convolution,
    chirp_tables,
    real_at_ends,
    roots_of_unity,
    scaled,
    whole_spectrum,
)
from treadle.ir.dtypes import DType, complex_dtype, float64, is_complex
from treadle.ir.graph.graph import Graph, map_bodies, rewrite
from treadle.ir.graph.node import Node, Primitive, reapply_with
from treadle.ir.shapes.sizes import Shape, Size, product, simplest, smaller
from treadle.primitives.arithmetic import div, mul, remainder, sub
from treadle.primitives.complex import complex_, conjugate, imag, real
from treadle.primitives.elementwise import add, as_scalar, cast, select
from treadle.primitives.fourier import Transform, fft, is_own_mirror
from treadle.primitives.indexing import gather
from treadle.primitives.matmul import matmul
from treadle.primitives.transcendental import sqrt
from treadle.primitives.views import iota, move_axis, reshape, slice_

#: The longest transform that is a product with a matrix.
_MAX_MATRIX = 512


class Dft(Primitive):
    """ONNX's `DFT` along the last axis but one. The last holds the two parts. The inverse divides by the length."""

    name = "dft"
    attr_names = ("inverse",)
    is_internal = True

    def infer(self, inputs: Sequence[Node], inverse: bool) -> tuple[Shape, DType]:
        return inputs[0].type


dft = Dft()


def with_plain_transforms(graph: Graph) -> Graph:
    """The graph with no transforms but complex ones of a power of two, along the last axis, with the default norm."""

    def rule(node: Node, inputs: list[Node]) -> Any:
        if not isinstance(node.op, Transform):
            return reapply_with(node.op, inputs, map_bodies(node.attrs, with_plain_transforms))
        last = len(node.shape) - 1
        axis = last + 1 + node.attrs[0]
        return move_axis(_along_last(node.op, node, move_axis(inputs[0], axis, last)), last, axis)

    return rewrite(graph, rule) if any(isinstance(node.op, Transform) for node in graph.nodes()) else graph


def _along_last(op: Transform, node: Node, x: Node) -> Node:
    length, is_real, inverse = simplest(op.length(node)), op is not fft, op.is_inverse(node)
    divisor = as_scalar(op.divisor(node), float64)
    scale = div(1, sqrt(divisor) if node.attrs[1] == "ortho" else divisor)
    if isinstance(length, int) and length > 1 and length.bit_count() == 1:
        x = whole_spectrum(x, length) if is_real and inverse else cast.to(x, complex_dtype(x.dtype))
        y = fft(x, -1, "backward", inverse)
        y = y if node.attrs[1] == "backward" else scaled(y, mul(scale, length) if inverse else scale)
        if not is_real:
            return y
        return real(y) if inverse else real_at_ends(slice_.along(y, len(y.shape) - 1, 0, length // 2 + 1), length)
    if isinstance(length, int) and length <= _MAX_MATRIX:
        return _by_matrix(x, length, scale, is_real=is_real, inverse=inverse)
    tables = chirp_tables(length, _power_of_two(2 * length), complex_dtype(x.dtype), inverse)
    return as_convolution(x, length, tables, scale, is_real=is_real, inverse=inverse)


def _power_of_two(size: Size) -> Size:
    """The least that is no smaller than the size: one more than the sum of those that are."""
    return 1 + sum(smaller((size - 1) // 2**bit, 1) * 2**bit for bit in range(40))


def _by_matrix(x: Node, length: int, scale: Node, *, is_real: bool, inverse: bool) -> Node:
    """The file holds only the matrix's formula, which a runtime works out as it loads the model."""
    kept = length // 2 + 1 if is_real and not inverse else length
    roots = scaled(roots_of_unity(iota(length), length, complex_dtype(float64)), scale)
    roots = cast.to(conjugate(roots) if inverse else roots, complex_dtype(x.dtype))
    matrix = gather(roots, [remainder(mul(iota(x.shape[-1], 1), iota(kept)), length)])
    shape, (c, s) = (*x.shape[:-1], kept), (real(matrix), imag(matrix))

    def times(part: Node, factor: Node) -> Node:
        rows = reshape(part, (product(x.shape[:-1]), x.shape[-1]))
        return reshape(matmul(rows, factor), shape)

    if not is_complex(x.dtype):
        return complex_(times(x, c), times(x, s))
    if is_real:  # each frequency but those that are their own mirrors also stands for its negative
        x, is_single = real_at_ends(x, length), is_own_mirror(matrix, -2, length)
        c, s = (select(is_single, part, mul(part, 2)) for part in (c, s))
    first = sub(times(real(x), c), times(imag(x), s))
    return first if is_real else complex_(first, add(times(real(x), s), times(imag(x), c)))
