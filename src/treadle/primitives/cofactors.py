"""The derivatives of the determinant, which exist at singular matrices too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import combinations, permutations
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.shapes.sizes import Shape, Size
from treadle.primitives import lapack
from treadle.primitives.elementwise import add
from treadle.primitives.host import OnHost
from treadle.primitives.reductions import sum_to


class Cofactors(OnHost):
    """The gradient of `det` at the first operand, differentiated once along each of the others.

    It is linear in those, and a derivative is symmetric in its directions. So a tangent and a cotangent
    are each just one more direction, or take the place of one.
    """

    name = "cofactors"

    def infer(self, inputs: Sequence[Node]) -> tuple[Shape, DType]:
        stack, size = lapack.stack_shape(self.name, inputs), inputs[0].shape[-1]
        if any(x.shape[-2:] != (size, size) for x in inputs):
            raise ShapeError(f"cofactors needs square matrices of one size, but got {[x.shape for x in inputs]}.")
        return (*stack, size, size), inputs[0].dtype

    def _along(self, inputs: Sequence[Node], direction: Node, position: int) -> Node:
        return self.bind([*(x for n, x in enumerate(inputs) if n == 0 or n != position), direction])

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        return reduce(add, [self._along(inputs, tangent, n) for n, tangent in enumerate(tangents) if tangent])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return sum_to(self._along(inputs, cotangent, position), inputs[position].shape)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(lapack.aligned(inputs, mapped))

    def compute(self, /, *arrays: NDArray, **_: Any) -> NDArray:
        a, *directions = map(lapack.in_double, arrays)
        if directions:
            return _by_singular_values(a, directions)
        # Where it is defined, the short formula is accurate however ill-conditioned the matrix is.
        determinant = np.linalg.det(a)[..., None, None]
        is_usable = np.isfinite(determinant) & (abs(determinant) >= np.finfo(a.dtype).tiny)
        result = determinant * np.linalg.inv(np.where(is_usable, a, np.eye(a.shape[-1]))).mT
        others = ~(is_usable & np.isfinite(result)).all((-2, -1))
        result[others] = _by_singular_values(a[others], [])
        return result


cofactors = Cofactors()


def _by_singular_values(a: NDArray, directions: list[NDArray]) -> NDArray:
    """What `cofactors` gives, without dividing.

    In the bases of the SVD the matrix is diagonal. There, each of the directions and the gradient claims
    a row, their columns are a permutation of those rows, and every other row gives its singular value.
    """
    size, order = a.shape[-1], len(directions) + 1
    packed = lapack.svd.compute(a, False)  # NaN where it fails
    u, s, vh, _ = np.split(packed, np.cumsum([size * size, size, size * size]), -1)
    u, vh = u.reshape(a.shape), vh.reshape(a.shape)
    turned = [u.conj().mT @ direction @ vh.conj().mT for direction in directions]
    weights = _products_of_others(s.real, order)
    every: Any = [..., *range(order)]
    total: Any = 0
    for columns in permutations(range(order)):
        factors: list[Any] = [item for row, x in enumerate(turned, 1) for item in (x, [..., row, columns[row]])]
        kept: Any = [..., 0, columns[0]] if columns[0] else [..., 0]
        term = np.einsum(*factors, weights, every, kept)
        sign = (-1) ** sum(left > right for left, right in combinations(columns, 2))
        total = total + sign * (term if columns[0] else term[..., None] * np.eye(size))
    return (np.linalg.det(u) * np.linalg.det(vh))[..., None, None] * (u.conj() @ total @ vh.conj())


def _products_of_others(s: NDArray, order: int) -> NDArray:
    """For each `order` positions along the last axis, the product of the other values, or 0 if a position repeats."""
    positions = np.ix_(*[np.arange(s.shape[-1])] * order)

    def sum_of_others(x: NDArray) -> NDArray:
        return x.sum(-1)[(..., *[None] * order)] - sum(x[..., position] for position in positions)

    is_zero = sum_of_others(s == 0) > 0
    for first, second in combinations(positions, 2):
        is_zero |= first == second
    return np.where(is_zero, 0, np.exp(sum_of_others(np.log(np.where(s == 0, 1, s)))))
