"""The solution of a linear system, which is differentiated by solving others, and not through its solver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Size
from treadle.primitives.arithmetic import neg, sub
from treadle.primitives.elementwise import cast
from treadle.primitives.views import with_batch, zeros_like
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.custom import Custom
from treadle.rewrites.derived import Linearized, or_zeros, scatter_by, types_of, with_tangents
from treadle.rewrites.guarding import with_guard
from treadle.rewrites.nested import Pullback
from treadle.rewrites.while_loop import Mask


@dataclass(frozen=True, eq=False)
class System:
    """Each graph takes the constants and then a vector, of `count` leaves. A solver may give aux after its vector."""

    count: int
    product: Graph
    #: These two are for the transposed system. They are None if there is no solver for it, and `problem` says so.
    transposed_product: Graph | None
    transposed_solve: Graph | None
    problem: Exception | None = None
    name = "custom_linear_solve"

    def __repr__(self) -> str:
        return self.name

    def changed(self, change: Callable[[Graph], Graph]) -> System:
        transposed = (graph and change(graph) for graph in (self.transposed_product, self.transposed_solve))
        return System(self.count, change(self.product), next(transposed), next(transposed), self.problem)


def transposed(product: Graph, count: int) -> Graph:
    """The product with the transposed matrix: the pullback of a linear function, taken anywhere."""
    active, wanted = (False,) * (len(product.inputs) - count) + (True,) * count, (True,) * count
    linearized = Linearized.of(product, active, wanted)

    def body(xs: list[Node]) -> list[Node]:
        constants, vector = xs[:-count], xs[-count:]
        found = linearized.again([*constants, *map(zeros_like, vector)], vector, wanted)
        own = or_zeros(scatter_by(linearized.backward(wanted).nonzero, found), xs, active)
        return [cast.to(y, x.dtype) for y, x in zip(own, vector)]

    return build_graph(types_of(product.inputs), body)


class LinearSolve(Custom):
    """Its body is the solver. With `A x = b`, the tangent solves `A dx = db - dA x`."""

    name = "custom_linear_solve"

    def _varying(self, system: System, active: Sequence[object]) -> Mask:
        """The constants that are active, as a mask of all the operands."""
        return (*map(bool, active[: -system.count]), *(False,) * system.count)

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        count, results = node.attrs[1].count, self.apply(inputs, *node.attrs)
        constants, varying = inputs[:-count], self._varying(node.attrs[1], tangents)
        graph, nonzero = with_tangents(node.attrs[1].product, varying)
        changes = replay(graph, [*constants, *results[:count], *filter(None, tangents[:-count])])[count:]
        sides = or_zeros(tangents[-count:], results, [True] * count)
        sides = [sub(side, change) if change else side for side, change in zip(sides, scatter_by(nonzero, changes))]
        found = self.apply([*constants, *sides], *node.attrs)[:count]
        return results, [*found, *[None] * (len(results) - count)]

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        (solve, system), results = node.attrs, self.apply(inputs, *node.attrs)
        count, every = system.count, (True,) * system.count

        def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
            if system.problem:
                raise system.problem.with_traceback(None)
            adjoint = System(count, system.transposed_product, system.product, solve)
            given = or_zeros(cotangents, results, every)
            found = self.apply([*inputs[:-count], *given], system.transposed_solve, adjoint)[:count]
            linearized = Linearized.of(system.product, self._varying(system, active), every)
            changes = linearized.again([*inputs[:-count], *results[:count]], found, every)
            return [*scatter_by(linearized.backward(every).nonzero[:-count], map(neg, changes)), *found]

        return results, pullback

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        solve, system = node.attrs
        return self.apply([active, *inputs], with_guard(solve, active), system.changed(lambda x: with_guard(x, active)))

    def rule_graphs(self, attrs: tuple[Any, ...]) -> Sequence[Graph]:
        return list(filter(None, (attrs[1].product, attrs[1].transposed_solve)))

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        solve, system = node.attrs
        lanes = (*mapped[: -system.count], *(True,) * system.count)

        def batched(graph: Graph) -> Graph:
            return batched_graph(graph, lanes, size, (True,) * len(graph.outputs))[0]

        operands = [with_batch(x, m, size) if lane else x for x, m, lane in zip(inputs, mapped, lanes)]
        return [(x, True) for x in self.apply(operands, batched(solve), system.changed(batched))]


linear_solve = LinearSolve()
