"""The scatters that are not linear: multiplying into an array, and keeping its largest or smallest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import product, strides_of
from treadle.primitives.arithmetic import div, maximum, minimum, mul
from treadle.primitives.cumulative import delayed, recurrence
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import ScatterCombine, gather, scatter, scatter_add
from treadle.primitives.logic import eq
from treadle.primitives.sorting import sorting_order
from treadle.primitives.views import common_shape, flipped, full, reshape, zeros_like


class Nonlinear(ScatterCombine):
    """A scatter that is not linear in its operands. It is never `padded`."""

    def slope(self, out: Node, inputs: Sequence[Node], position: int) -> Node:
        """For each element of the array or of the updates, the derivative of the result where it lands."""
        raise NotImplementedError(self.name)

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        of_array, of_updates = (t and self.scaled(t, out, inputs, n) for n, t in enumerate(tangents[:2]))
        total = of_array or zeros_like(out)
        return scatter_add(total, of_updates, inputs[2:], *out.attrs) if of_updates else total

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return self.scaled(gather(cotangent, inputs[2:]) if position else cotangent, out, inputs, position)

    def scaled(self, derivative: Node, out: Node, inputs: Sequence[Node], position: int) -> Node:
        return mul(derivative, self.slope(out, inputs, position))


class ScatterProduct(Nonlinear):
    def inert(self, x: Node, indices: Sequence[Node], padded: bool) -> Node:
        return constant(1, x.dtype)

    def slope(self, out: Node, inputs: Sequence[Node], position: int) -> Node:
        x, updates, *indices = inputs
        if position == 0:
            return self(full(x.shape, 1, x.dtype), updates, indices, *out.attrs)
        return gather(x, indices) if out.attrs[0] else mul(gather(x, indices), _other_factors(x, updates, indices))


def _other_factors(x: Node, updates: Node, indices: Sequence[Node]) -> Node:
    """For each update, the product of the others that land in its place. Dividing by it would fail at zero."""
    count, rest = product(common_shape("scatter", indices)), x.shape[len(indices) :]
    sizes = x.shape[: len(indices)]
    places = reshape(reduce(add, map(mul, indices, strides_of(sizes))), (count,))
    order = sorting_order(places)

    def earlier(keys: Node, factors: Node) -> Node:
        continues = reshape(eq(delayed(add(keys, 1), 0), add(keys, 1)), (count, *(1 for _ in rest)))
        return recurrence(select(continues, delayed(factors, 0), 0), select(continues, zeros_like(factors), 1), 0)

    keys, factors = gather(places, [order]), gather(reshape(updates, (count, *rest)), [order])
    others = mul(earlier(keys, factors), flipped(earlier(flipped(keys, 0), flipped(factors, 0)), 0))
    return reshape(scatter(zeros_like(others), others, [order], unique=True), updates.shape)


class ScatterExtreme(Nonlinear):
    """A scatter of maxima or minima. The values that tie for a place share its derivative equally."""

    def slope(self, out: Node, inputs: Sequence[Node], position: int) -> Node:
        x, updates, *indices = inputs
        stays, wins = (cast.to(eq(*pair), x.dtype) for pair in ((x, out), (updates, gather(out, indices))))
        ties = scatter_add(stays, wins, indices, *out.attrs)
        return div(wins, gather(ties, indices)) if position else div(stays, ties)

    def scaled(self, derivative: Node, out: Node, inputs: Sequence[Node], position: int) -> Node:
        slope = self.slope(out, inputs, position)
        return select(eq(slope, 0), 0, mul(derivative, slope))


scatter_mul = ScatterProduct(mul)
scatter_max = ScatterExtreme(maximum)
scatter_min = ScatterExtreme(minimum)
