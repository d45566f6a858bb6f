"""A call that keeps nothing for its pullback but its operands."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.dtypes import int64
from treadle.ir.graph.graph import Graph, build_graph
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.scope import is_being_staged
from treadle.rewrites.call import Call, call
from treadle.rewrites.cond import cond
from treadle.rewrites.derived import Linearized, scatter_by, types_of
from treadle.rewrites.nested import Pullback
from treadle.rewrites.while_loop import Mask


class Checkpoint(Call):
    name = "checkpoint"

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        linearized = Linearized.of(node.attrs[0], active, wanted)

        def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
            is_given = tuple(cotangent is not None for cotangent in cotangents)
            operands, count = [*inputs, *filter(None, cotangents)], len(inputs)

            def build() -> Graph:
                return build_graph(types_of(operands), lambda xs: linearized.again(xs[:count], xs[count:], is_given))

            graph = linearized.forward.derive(("again", is_given, *(x.dtype for x in operands[count:])), build)
            # As the only branch of a cond it stays whole: it waits for the cotangents, and shares no work.
            results = (
                cond.apply([constant(0, int64), *operands], (graph,), ())
                if is_being_staged()
                else call.apply(operands, graph, ())
            )
            return scatter_by(linearized.backward(is_given).nonzero, results)

        return self.apply(inputs, *node.attrs), pullback


checkpoint = Checkpoint()
