"""Looking up rows in such a way that the gradient shows which, even where it is zero.

A row of zeros is *marked* by making its first element -0.0. The mark is part of the value, so it outlasts evaluation,
calls and files, and it changes no comparison.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.ir.graph.node import NDArray, Node
from treadle.primitives.elementwise import Elementwise, cast
from treadle.primitives.indexing import Gather, ScatterAdd, gather, scatter_add
from treadle.primitives.logic import eq
from treadle.primitives.views import broadcast, iota

mark = Elementwise(
    "mark",
    lambda x, flag: np.where((x == 0) & (flag != 0), -0.0, x),
    lambda x, flag: (x.eq(0) & flag.ne(0)).select(-0.0, x),
    lambda t, out, x, flag: t,
    None,
    kinds="f",
    cost=3,
)


class ScatterMark(ScatterAdd):
    """An array whose zeros become -0.0 wherever a true flag lands. The flags are constant ones and zeros."""

    def reference(self, node: Node, x: NDArray, flags: NDArray, *indices: NDArray) -> NDArray:
        hits = scatter_add.reference(node, np.zeros(x.shape, bool), flags != 0, *indices)
        return np.where(hits & (x == 0), x.dtype.type(-0.0), x)


class Lookup(Gather):
    """A gather of rows, whose pullback marks them."""

    name = "lookup"

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        total = super().vjp(out, inputs, cotangent, position)
        flags = broadcast(cast.to(eq(iota(out.shape[-1]), 0), out.dtype), out.shape)
        return scatter_mark(total, flags, inputs[1:], False, *out.attrs)

    def simplify(self, inputs: Sequence[Node], padded: bool) -> Node:
        return gather.bind(inputs, padded)


scatter_mark = ScatterMark(mark)
lookup = Lookup()
