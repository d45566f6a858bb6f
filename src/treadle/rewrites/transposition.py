"""Reverse mode for a primitive that declares only its forward rule."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.node import Node, Primitive, next_serial
from treadle.primitives.views import identity, zeros_like
from treadle.rewrites.differentiation import Tape, linearize


class TransposesJvp(Primitive):
    """`jvp` is linear in the tangents, so its pullback, taken anywhere, is the `vjp`."""

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        zero = zeros_like(inputs[position])
        start = next_serial()
        tangent = identity(zero)
        pushed = self.jvp(out, inputs, [tangent if n == position else None for n in range(len(inputs))])
        return pushed and linearize(Tape([tangent], [pushed], start), 1)[1]([cotangent])[0]
