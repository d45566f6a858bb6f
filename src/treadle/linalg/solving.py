"""Square linear systems."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Size
from treadle.linalg.arguments import adjoint, as_columns, as_matrices, identity_like, require_matrices, widened
from treadle.linalg.factors import Caller, Known, blamed, on_arrays, run
from treadle.ops.arguments import ArrayLike
from treadle.primitives import lapack
from treadle.primitives.elementwise import add
from treadle.primitives.lapack import Triangle
from treadle.primitives.matmul import transposed
from treadle.primitives.reductions import sum_to
from treadle.primitives.views import align_batch, broadcast, with_batch

_TRANSPOSED: dict[Triangle, Triangle] = {
    "": "",
    "lower": "upper",
    "upper": "lower",
    "unit lower": "unit upper",
    "unit upper": "unit lower",
}


def _read_part(a: Array, triangle: Triangle) -> Array:
    """The matrix, with zeros where a solver does not read it."""
    skipped = int("unit" in triangle)
    return ops.tril(a, -skipped) if "lower" in triangle else ops.triu(a, skipped) if triangle else a


class Solution(Known):
    """The `x` of `a @ x = b`. The rules solve again, so the reverse one cannot be derived from the forward."""

    name = "solution"
    attr_names = ("position", "triangle")
    operand_count = 2

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        (da, db, _), triangle = tangents, out.attrs[1]
        terms = list(filter(None, [db, da and on_arrays(lambda da, x: -(_read_part(da, triangle) @ x), [da, out])]))
        return broadcast(self._again(inputs[0], reduce(add, terms), triangle), out.shape) if terms else None

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        if position >= self.operand_count:
            return None
        triangle = out.attrs[1]
        y = self._again(transposed(inputs[0]), cotangent, _TRANSPOSED[triangle])
        y = y if position else on_arrays(lambda y, x: _read_part(-(y @ x.mT), triangle), [y, out])
        return sum_to(y, inputs[position].shape)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        # A matrix that the lanes share stays one matrix, which the rules then factorise once.
        a, b = (align_batch(x, len(node.shape)) if is_mapped else x for x, is_mapped in zip(inputs[:2], mapped))
        return self.bind([a, b, with_batch(inputs[2], mapped[2], size)], *node.attrs)

    def _again(self, a: Node, b: Node, triangle: Triangle) -> Node:
        return on_arrays(lambda a, b: solved(None, a, b, triangle), [a, b])


solution = Solution()


def solved(caller: Caller, a: Array, b: Array, triangle: Triangle = "") -> Array:
    a, x = run(caller, lapack.solve, [a, b], triangle)
    return wrap(solution.bind(list(map(as_node, (a, b, x))), 0, triangle))


def inverse(caller: Caller, a: Array) -> Array:
    return solved(caller, a, identity_like(a))


def solve_by(name: str, x1: ArrayLike, x2: ArrayLike, method: Callable[[Array, Array], Array]) -> Array:
    """Check and widen a square matrix and its right-hand side, which `method` is given as columns."""
    (a, b), dtype = widened(name, x1, x2)
    require_matrices(name, a, square=True)
    x = method(a, as_columns(name, a, b))
    return (x[..., 0] if b.ndim == 1 else x).astype(dtype)


def solve(x1: ArrayLike, x2: ArrayLike, /, *, check: bool = True) -> Array:
    """The `x` for which `x1 @ x == x2`. `x2` is one vector, or matrices."""
    return solve_by("solve", x1, x2, partial(solved, blamed("solve", check)))


def solve_triangular(
    x1: ArrayLike, x2: ArrayLike, /, *, lower: bool = False, unit_diagonal: bool = False, check: bool = True
) -> Array:
    """As `solve`, reading only one triangle of `x1`. With `unit_diagonal`, the diagonal counts as ones."""
    triangle: Triangle = "unit lower" if unit_diagonal else "lower"
    method = partial(solved, blamed("solve_triangular", check), triangle=triangle if lower else _TRANSPOSED[triangle])
    return solve_by("solve_triangular", x1, x2, method)


def cho_solve(c_and_lower: tuple[ArrayLike, bool] | ArrayLike, b: ArrayLike, /, *, check: bool = True) -> Array:
    """As `solve`, from a Cholesky factor and whether it is the lower one. A factor alone is the lower one."""
    is_pair = (
        isinstance(c_and_lower, tuple | list) and len(c_and_lower) == 2 and isinstance(c_and_lower[1], int | np.bool_)
    )
    factor, is_lower = c_and_lower if is_pair else (c_and_lower, True)

    def substitute(c: Array, b: Array) -> Array:
        lower, upper = (c, adjoint(c)) if is_lower else (adjoint(c), c)
        return solved(None, upper, solved(blamed("cho_solve", check), lower, b, "lower"), "upper")

    return solve_by("cho_solve", factor, b, substitute)


def inv(x: ArrayLike, /, *, check: bool = True) -> Array:
    """The inverse."""
    a, dtype = as_matrices("inv", x, square=True)
    return inverse(blamed("inv", check), a).astype(dtype)
