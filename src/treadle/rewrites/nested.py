"""What a primitive that holds graphs must be able to do. Its rules apply the rewrites to those graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.ir.node import Compound, Node
from treadle.ir.sizes import Size

#: From the cotangents of the wanted results to those of the active operands. None stands for zero.
Pullback: TypeAlias = Callable[[Sequence[Node | None]], list[Node | None]]


class Nested(Compound):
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
