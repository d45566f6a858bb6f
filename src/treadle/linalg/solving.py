"""Square linear systems."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Size
from treadle.linalg import lapack
from treadle.linalg.arguments import as_columns, as_matrices, identity_like, require_matrices, widened
from treadle.linalg.factors import Caller, Known, on_arrays, run
from treadle.ops.arguments import ArrayLike
from treadle.primitives.elementwise import add
from treadle.primitives.matmul import transposed
from treadle.primitives.reductions import sum_to
from treadle.primitives.views import align_batch, broadcast, with_batch

_TRANSPOSED = {"": "", "lower": "upper", "upper": "lower"}


class Solution(Known):
    """The `x` of `a @ x = b`. The rules solve again, so the reverse one cannot be derived from the forward."""

    name = "solution"
    attr_names = ("position", "triangle")
    operand_count = 2

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        da, db, _ = tangents
        terms = list(filter(None, [db, da and on_arrays(lambda da, x: -(da @ x), [da, out])]))
        return broadcast(self._again(inputs[0], reduce(add, terms), out.attrs[1]), out.shape) if terms else None

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        if position >= self.operand_count:
            return None
        y = self._again(transposed(inputs[0]), cotangent, _TRANSPOSED[out.attrs[1]])
        return sum_to(y if position else on_arrays(lambda y, x: -(y @ x.mT), [y, out]), inputs[position].shape)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        # A matrix that the lanes share stays one matrix, which the rules then factorise once.
        a, b = (align_batch(x, len(node.shape)) if is_mapped else x for x, is_mapped in zip(inputs[:2], mapped))
        return self.bind([a, b, with_batch(inputs[2], mapped[2], size)], *node.attrs)

    def _again(self, a: Node, b: Node, triangle: str) -> Node:
        return on_arrays(lambda a, b: solved(None, a, b, triangle), [a, b])


solution = Solution()


def solved(caller: Caller, a: Array, b: Array, triangle: str = "") -> Array:
    """`triangle` is "lower" or "upper" if `a` is known to be zero outside that."""
    a, x = run(caller, lapack.solve, [a, b], triangle)
    return wrap(solution.bind(list(map(as_node, (a, b, x))), 0, triangle))


def inverse(caller: Caller, a: Array) -> Array:
    return solved(caller, a, identity_like(a))


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The `x` for which `x1 @ x == x2`. `x2` is one vector, or matrices."""
    (a, b), dtype = widened("solve", x1, x2)
    require_matrices("solve", a, square=True)
    x = solved("solve", a, as_columns("solve", a, b))
    return (x[..., 0] if b.ndim == 1 else x).astype(dtype)


def solve_triangular(x1: ArrayLike, x2: ArrayLike, /, *, lower: bool = False, unit_diagonal: bool = False) -> Array:
    """As `solve`, reading only one triangle of `x1`. With `unit_diagonal`, the diagonal counts as ones."""
    (a, b), dtype = widened("solve_triangular", x1, x2)
    require_matrices("solve_triangular", a, square=True)
    a = ops.tril(a) if lower else ops.triu(a)
    if unit_diagonal:
        a = ops.where(identity_like(a), 1, a)
    x = solved("solve_triangular", a, as_columns("solve_triangular", a, b), "lower" if lower else "upper")
    return (x[..., 0] if b.ndim == 1 else x).astype(dtype)


def inv(x: ArrayLike, /) -> Array:
    """The inverse."""
    a, dtype = as_matrices("inv", x, square=True)
    return inverse("inv", a).astype(dtype)
