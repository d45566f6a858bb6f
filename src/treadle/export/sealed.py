"""What is left of a function with a custom derivative, once it has been through a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from treadle.ir.errors import TraceError
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Size
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.custom import Custom
from treadle.rewrites.guarding import with_guard
from treadle.rewrites.while_loop import Mask


class Sealed(Custom):
    """Runs as its body, and refuses to be differentiated: the body's derivative is not the one that was meant."""

    name = "custom_function"
    attr_names = ("body", "name")

    def infer_results(self, inputs: Sequence[Node], body: Graph, name: str) -> list[Type]:  # type: ignore[override]
        return super().infer_results(inputs, body)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        body, name = node.attrs
        return self.apply([active, *inputs], with_guard(body, active), name)

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        body, name = node.attrs
        graph, lanes = batched_graph(body, mapped, size)
        return list(zip(self.apply(inputs, graph, name), lanes))

    def push_forward(self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> NoReturn:
        raise self._refusal(node)

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> NoReturn:
        raise self._refusal(node)

    def _refusal(self, node: Node) -> TraceError:
        return TraceError(
            f"{node.attrs[1]} has a custom derivative, whose rule is Python and so is not in a loaded program. "
            f"Differentiate first, and dump the derivative.{node.place()}"
        )


sealed = Sealed()
