"""Reverse mode for a primitive that declares only its forward rule."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.graph.graph import Graph, replay
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Primitive, next_serial
from treadle.ir.scope import closed_scope, entered
from treadle.primitives.views import identity, zeros_like
from treadle.rewrites.differentiation import Tape, linearize


class TransposesJvp(Primitive):
    """`jvp` is linear in the tangents, so its pullback, taken anywhere, is the `vjp`.

    A rule that applies its own primitive to a tangent cannot be transposed this way: it would never end.
    """

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        # The rule runs on placeholders. On real values, an evaluation could cut the edges that the tape follows.
        with entered(closed_scope()):
            *operands, incoming = (placeholder(*x.type) for x in (*inputs, cotangent))
            result, tangent = self.bind(operands, *out.attrs), identity(zeros_like(operands[position]))
            start = next_serial()
            pushed = self.jvp(result, operands, [tangent if n == position else None for n in range(len(inputs))])
            pulled = pushed and linearize(Tape([tangent], [pushed], start), 1)[1]([incoming])[0]
        return pulled and replay(Graph([*operands, result, incoming], [pulled]), [*inputs, out, cotangent])[0]
