"""What a primitive that holds graphs must be able to do. Its rules apply the rewrites to those graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from treadle.ir.graph import Graph
from treadle.ir.node import Compound, NDArray, Node
from treadle.ir.sizes import Size

#: From the cotangents of the wanted results to those of the active operands. None stands for zero.
Pullback: TypeAlias = Callable[[Sequence[Node | None]], list[Node | None]]
#: Runs a graph on NumPy arrays. The `reference` of a nested primitive is given one, ahead of its operands.
Run: TypeAlias = Callable[[Graph, Sequence[NDArray]], list[NDArray]]
#: Positions of (result, operand) that are the new and the old value of one thing.
Pairs: TypeAlias = tuple[tuple[int, int], ...]


class Nested(Compound):
    def inlined(self, attrs: tuple[Any, ...]) -> Graph | None:
        """The graph that can simply stand in its place, once nothing is left to differentiate."""
        return None

    def expanded(self, inputs: Sequence[Node], attrs: tuple[Any, ...]) -> list[Node] | None:
        """The same in terms of simpler primitives, if the compiler does not lower it itself."""
        return None

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        """Record it for the compiler, with no more work than the `used` results need."""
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
