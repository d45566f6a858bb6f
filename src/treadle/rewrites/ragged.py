"""Ragged products, in which consecutive groups of rows each have a matrix of their own.

Group `g` has the rows from `bounds[g]` up to `bounds[g + 1]`. The bounds are int64, and never decrease from 0 to at
most the number of rows. Whoever records a product checks that. The rows from the last bound on are in no group.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import compress

from treadle.ir.dtypes import int64, is_narrow
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape, Size, hint, same
from treadle.primitives.arithmetic import minimum
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import gather, scatter, scatter_add
from treadle.primitives.logic import le, lt
from treadle.primitives.matmul import multiply_matrices, transposed
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.views import full, iota, reshape, size_value, slice_
from treadle.rewrites.batching import Lanes
from treadle.rewrites.composite import Composite
from treadle.rewrites.derived import types_of
from treadle.rewrites.scan import scan
from treadle.rewrites.while_loop import Mask, while_

#: The tiles in a group of average size. More waste less work on padding, but read the group's matrix more often.
_TILES_PER_GROUP = 2


class Ragged(Composite):
    """A product of `x`, whose rows are grouped, and a second operand. The third operand is the bounds."""

    def __call__(self, x: Node, other: Node, bounds: Node) -> Node:
        return self.apply([x, other, bounds])[0]

    def result_shape(self, x: Shape, other: Shape, groups: Size) -> Shape | None:
        """The shape of the result, or None if the second operand does not fit."""
        raise NotImplementedError(self.name)

    def with_tile(self, total: Node, x: Node, other: Node, group: Node, rows: Node) -> Node:
        """The result so far, with the product of some rows of one group. The `rows` past the end of `x` are padding."""
        raise NotImplementedError(self.name)

    def pullback(self, x: Node, other: Node, bounds: Node, cotangent: Node, position: int) -> Node:
        """The cotangent of the operand at `position`."""
        raise NotImplementedError(self.name)

    def infer_results(self, inputs: Sequence[Node]) -> list[Type]:
        x, other, bounds = inputs
        if x.dtype is not other.dtype or is_narrow(x.dtype) or bounds.dtype is not int64:
            raise DTypeError(f"{self.name} cannot multiply {x.dtype} and {other.dtype} with bounds of {bounds.dtype}.")
        has_ranks = len(x.shape) == 2 and len(bounds.shape) == 1 and bounds.shape[0] != 0
        shape = self.result_shape(x.shape, other.shape, bounds.shape[0] - 1) if has_ranks else None
        if shape is None:
            raise ShapeError(f"{self.name} cannot combine {x.shape} and {other.shape} with bounds of {bounds.shape}.")
        return [Type(shape, x.dtype)]

    def decompose(self, inputs: Sequence[Node]) -> list[Node]:
        """A loop over tiles of rows. A tile ends where its group does, so no group ever meets another's values."""
        ((shape, dtype),), zero = self.infer_results(inputs), size_value(0)
        count, groups = inputs[0].shape[0], inputs[2].shape[0] - 1
        if any(same(size, 0) for size in (groups, *inputs[0].shape, *shape)):
            return [full(shape, 0, dtype)]
        height = count // (_TILES_PER_GROUP * hint(groups)) + 1

        def has_rows_from(start: Node, bounds: Node) -> Node:
            return lt(start, gather(bounds, [size_value(groups)]))

        def step(operands: list[Node]) -> list[Node]:
            x, other, bounds, _, start, total = operands
            ends = slice_.along(bounds, 0, 1, groups)
            group = reshape(reduce_sum(cast.to(le(ends, start), int64), [0]), ())
            stop, rows = minimum(add(start, height), gather(ends, [group])), add(start, iota(height))
            rows = select(lt(rows, stop), rows, add(rows, count))
            return [has_rows_from(stop, bounds), stop, self.with_tile(total, x, other, group, rows)]

        operands = [*inputs, has_rows_from(zero, inputs[2]), zero, full(shape, 0, dtype)]
        return while_.apply(operands, build_graph(types_of(operands), step), len(inputs), (), None)[2:]

    def tangents(self, inputs: Sequence[Node], results: Sequence[Node], tangents: Sequence[Node | None]) -> list[Node]:
        (x, other, bounds), (d_x, d_other, _) = inputs, tangents
        terms = [d_x and self(d_x, other, bounds), d_other and self(x, d_other, bounds)]
        return [reduce(add, filter(None, terms))]

    def cotangents(
        self, inputs: Sequence[Node], results: Sequence[Node], cotangents: Sequence[Node | None], active: Mask
    ) -> list[Node | None]:
        (x, other, bounds), (cotangent,) = inputs, cotangents
        return [self.pullback(x, other, bounds, cotangent, n) if cotangent and active[n] else None for n in range(3)]

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        """A loop over the lanes, which may each have their own groups. What they share is not copied."""
        shared, stacks = [x for x, is_mapped in zip(inputs, mapped) if not is_mapped], list(compress(inputs, mapped))

        def one_lane(operands: list[Node]) -> list[Node]:
            sources = iter(operands), iter(operands[len(shared) :])
            return self.apply([next(sources[is_mapped]) for is_mapped in mapped])

        body = build_graph([*types_of(shared), *(Type(x.shape[1:], x.dtype) for x in stacks)], one_lane)
        return [(x, True) for x in scan.apply([*shared, *stacks], body, len(shared), 0, size, False)]


class RaggedDot(Ragged):
    """`x[rows] @ w[group]` for each group: `(m, k)` and `(groups, k, n)` give `(m, n)`. Rows in no group give zeros."""

    name = "ragged_dot"

    def result_shape(self, x: Shape, w: Shape, groups: Size) -> Shape | None:
        return (x[0], w[2]) if len(w) == 3 and w[:2] == (groups, x[1]) else None

    def with_tile(self, total: Node, x: Node, w: Node, group: Node, rows: Node) -> Node:
        tile = multiply_matrices(gather(x, [rows], padded=True), gather(w, [group]))
        return scatter(total, tile, [rows], unique=True, padded=True)

    def pullback(self, x: Node, w: Node, bounds: Node, cotangent: Node, position: int) -> Node:
        return ragged_outer(x, cotangent, bounds) if position else ragged_dot(cotangent, transposed(w), bounds)


class RaggedOuter(Ragged):
    """`x[rows].T @ y[rows]` for each group: `(m, k)` and `(m, n)` give `(groups, k, n)`. An empty group gives zeros."""

    name = "ragged_outer"

    def result_shape(self, x: Shape, y: Shape, groups: Size) -> Shape | None:
        return (groups, x[1], y[1]) if len(y) == 2 and y[0] == x[0] else None

    def with_tile(self, total: Node, x: Node, y: Node, group: Node, rows: Node) -> Node:
        left, right = (gather(operand, [rows], padded=True) for operand in (x, y))
        return scatter_add(total, multiply_matrices(transposed(left), right), [group], unique=True)

    def pullback(self, x: Node, y: Node, bounds: Node, cotangent: Node, position: int) -> Node:
        return ragged_dot(x, cotangent, bounds) if position else ragged_dot(y, transposed(cotangent), bounds)


ragged_dot = RaggedDot()
ragged_outer = RaggedOuter()
