"""Reverse mode through a loop of unknown length, in memory that does not depend on that length.

The forward pass only counts its steps. The backward pass keeps a stack of a few of the loop's states, and
reaches each step again from the latest state before it. It spaces them by the binomial rule of Griewank,
"Achieving logarithmic growth of temporal and spatial complexity in reverse automatic differentiation" (1992):
`free` states and `r` repetitions of each step suffice for C(free + r, r) steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

from treadle.ir.dtypes import float64, int64
from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.scope import RECOMPUTED, current, entered
from treadle.ir.shapes.sizes import hint, product
from treadle.primitives.arithmetic import div, maximum, minimum, mul, sub
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import gather, scatter
from treadle.primitives.logic import eq, ge, gt, lt
from treadle.primitives.views import empty, full
from treadle.rewrites.cotangents import add_cotangents, empty_sum, widened
from treadle.rewrites.derived import Linearized, dependents, or_zeros, scatter_by, types_of
from treadle.rewrites.guarding import muted
from treadle.rewrites.while_loop import Mask, spread_over_carries, while_

#: The stack has about this many bytes, within these limits on its states.
_STACK_BYTES = 16 << 20
_MIN_STATES, _MAX_STATES = 8, 64

_Step = Callable[[list[Node], list[Node]], Sequence[Node]]


def _while(constants: Sequence[Node], carries: Sequence[Node], step: _Step) -> list[Node]:
    """Record a `while` of `step`. Returns the final carries, except the first, which is the condition."""
    count = len(constants)
    body = build_graph(types_of([*constants, *carries]), lambda xs: step(xs[:count], xs[count:]))
    return while_.apply([*constants, *carries], body, count, (), None)[1:]


class Revolve:
    def __init__(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> None:
        body, constants, shared, trips = node.attrs
        self.body: Graph = body
        self.constants, self.start = inputs[:constants], inputs[constants:]
        active = spread_over_carries(active, constants, len(wanted), lambda mask: dependents(body, mask))

        def feeding(mask: Mask) -> Sequence[bool]:
            return Linearized.of(body, active, mask).backward(mask).nonzero[constants:]

        wanted = tuple([w and a for w, a in zip(wanted, active[constants:])])
        self.wanted = spread_over_carries(wanted, 0, len(wanted), feeding)
        self.linearized = Linearized.of(body, active, self.wanted)
        self.summed = self.linearized.backward(self.wanted).nonzero[:constants]

        def counting() -> Graph:
            return build_graph(types_of([*inputs, zero]), lambda xs: [*replay(body, xs[:-1]), add(xs[-1], 1)])

        zero = constant(0, int64)
        *self.results, self.steps = while_.apply(
            [*inputs, zero], body.derive("counting", counting), constants, shared, trips
        )
        state_bytes = sum(hint(product(x.shape)) * x.dtype.itemsize for x in self.start)
        self.depth = max(_MIN_STATES, min(_MAX_STATES, _STACK_BYTES // state_bytes))

    def pullback(self, cotangents: Sequence[Node | None]) -> list[Node | None]:
        zero = constant(0, int64)
        stacks = [scatter(empty((self.depth, *x.shape), x.dtype), x, [zero], True) for x in self.start]
        totals = map(empty_sum, compress(self.constants, self.summed))
        carries = [gt(self.steps, 0), sub(self.steps, 1), zero, full((self.depth,), 0, int64), *stacks]
        derivatives = [*totals, *map(widened, or_zeros(cotangents, self.results, self.wanted))]
        count, operands = len(self.constants), [*self.constants, *carries, *derivatives]

        def build() -> Graph:
            return build_graph(types_of(operands), lambda xs: self._reversed_step(xs[:count], xs[count:]))

        results = while_.apply(operands, self.linearized.forward.derive("revolve", build), count, (), None)
        return scatter_by((*self.summed, *self.wanted), results[len(carries) :])

    def _reversed_step(self, constants: list[Node], carries: list[Node]) -> list[Node]:
        """Push states until the top one is the target step's, pull the cotangents back through that, and pop it."""
        _, target, top, positions, *rest = carries
        stacks, derivatives = rest[: len(self.start)], rest[len(self.start) :]
        totals, incoming = derivatives[: sum(self.summed)], derivatives[sum(self.summed) :]
        is_short = lt(gather(positions, [top]), target)
        top, positions, *stacks = _while([target, *constants], [is_short, top, positions, *stacks], self._push)

        state = [gather(stack, [top]) for stack in stacks]
        nonzero = self.linearized.backward(self.wanted).nonzero
        found = scatter_by(nonzero, self.linearized.again([*constants, *state], incoming, self.wanted))
        totals = list(map(add_cotangents, totals, filter(None, found[: len(constants)])))
        outgoing = map(widened, or_zeros(found[len(constants) :], state, self.wanted))
        return [ge(target, 1), sub(target, 1), maximum(sub(top, 1), 0), positions, *stacks, *totals, *outgoing]

    def _push(self, constants: list[Node], carries: list[Node]) -> list[Node]:
        (target, *constants), (_, top, positions, *stacks) = constants, carries
        position, above = gather(positions, [top]), add(top, 1)
        stride = _stride(sub(target, position), sub(self.depth - 1, top))

        def advance(constants: list[Node], carries: list[Node]) -> list[Node]:
            _, left, *state = carries
            with entered(current.get().named(RECOMPUTED)):
                return [gt(left, 1), sub(left, 1), *replay(muted(self.body), [*constants, *state])]

        _, *state = _while(constants, [gt(stride, 0), stride, *(gather(stack, [top]) for stack in stacks)], advance)
        reached = add(position, stride)
        pushed = [scatter(stack, x, [above], True) for stack, x in zip((positions, *stacks), (reached, *state))]
        return [lt(reached, target), above, *pushed]


def _stride(distance: Node, free: Node) -> Node:
    """How far to go toward a target before saving a state, with room for `free` more."""
    steps, room = cast.to(add(distance, 1), float64), cast.to(free, float64)

    def repeat_more(constants: list[Node], carries: list[Node]) -> list[Node]:
        (steps, room), (_, repeats, reach) = constants, carries
        repeats = add(repeats, 1)
        reach = div(mul(reach, add(room, repeats)), repeats)
        return [lt(reach, steps), repeats, reach]

    repeats, _ = _while([steps, room], [gt(free, 1), constant(0, float64), constant(1, float64)], repeat_more)
    share = cast.to(div(mul(steps, repeats), add(room, repeats)), int64)
    return select(eq(free, 1), distance, minimum(maximum(share, 1), distance))
