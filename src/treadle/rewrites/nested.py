"""What a primitive that holds graphs must be able to do. Its rules apply the rewrites to those graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Compound, NDArray, Node, result
from treadle.ir.shapes.sizes import Size
from treadle.primitives.indexing import Scatter

#: From the cotangents of the wanted results to those of the active operands. None stands for zero.
#: Those that it gives may be wide (see `cotangents.py`).
Pullback: TypeAlias = Callable[[Sequence[Node | None]], list[Node | None]]
#: Runs a graph on NumPy arrays. The `reference` of a nested primitive is given one, ahead of its operands.
Run: TypeAlias = Callable[[Graph, Sequence[NDArray]], list[NDArray]]
#: Positions of (result, operand) that are the new and the old value of one thing.
Pairs: TypeAlias = tuple[tuple[int, int], ...]


class Nested(Compound):
    #: Whether its pullback takes float32 for the cotangent of a float16 or bfloat16 result.
    takes_wide_cotangents: ClassVar[bool] = False

    def inlined(self, attrs: tuple[Any, ...]) -> Graph | None:
        """The graph that replaces the node once nothing is left to differentiate, if there is one."""
        return None

    def expands(self, attrs: tuple[Any, ...]) -> bool:
        """Whether the compiler replaces the node with `expanded`, instead of lowering it."""
        return False

    def expanded(self, inputs: Sequence[Node], attrs: tuple[Any, ...]) -> list[Node]:
        """Record the node in terms of simpler primitives."""
        raise NotImplementedError(self.name)

    def carried(self, node: Node) -> dict[int, int]:
        """Map each result that is the new value of an operand to that operand's position."""
        return {}

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        """Record the node for the compiler, with no more work than the `used` results need."""
        raise NotImplementedError(self.name)

    def accumulated(self, node: Node, position: int, total: Node) -> Node | None:
        """`total` plus one of its results, a cotangent, if that can be had without touching all of `total`."""
        return None

    def body_names(self, number: int) -> tuple[str, ...]:
        """The segments that it adds to the names inside one of its graphs."""
        return ()

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        """The results, computed afresh together with their tangents."""
        raise NotImplementedError(self.name)

    def linearize(
        self, node: Node, inputs: Sequence[Node], active: tuple[bool, ...], wanted: tuple[bool, ...]
    ) -> tuple[list[Node], Pullback]:
        """The results, computed afresh so as to keep what their pullback needs."""
        raise NotImplementedError(self.name)

    def batch_results(
        self, node: Node, inputs: Sequence[Node], mapped: tuple[bool, ...], size: Size
    ) -> list[tuple[Node, bool]]:
        """Each result for a batch, and whether it has the batch as its first axis."""
        raise NotImplementedError(self.name)


def lineage(node: Node) -> list[Node]:
    """A value, after the ones that it was made from by scatters, also within branches and loops, first to last."""
    nodes = [node]
    while True:
        node = nodes[-1]
        source = node.inputs[0] if node.inputs else node
        if isinstance(node.op, Scatter):
            nodes.append(source)
        elif (
            node.op is result
            and isinstance(source.op, Nested)
            and node.attrs[0] in (carried := source.op.carried(source))
        ):
            nodes.append(source.inputs[carried[node.attrs[0]]])
        else:
            return nodes[::-1]
