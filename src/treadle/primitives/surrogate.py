"""A value that is computed in one way, and differentiated in another."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.graph.node import Node
from treadle.primitives.elementwise import Elementwise
from treadle.primitives.views import broadcast, common_shape


class Surrogate(Elementwise):
    """The first operand, with the derivatives of the second. The compiler drops the second, so it costs nothing."""

    def simplify(self, inputs: Sequence[Node]) -> Node:
        return broadcast(inputs[0], common_shape(self.name, inputs))


surrogate = Surrogate("surrogate", lambda x, y: x, lambda x, y: x, None, lambda t, out, x, y: t)
