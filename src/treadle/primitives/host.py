"""Primitives that NumPy computes, as a step of a compiled program."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import StageBuilder


class OnHost(Primitive):
    """A primitive whose `reference` is what runs, on any backend. It must neither raise nor warn."""

    def compute(self, /, *arrays_then_attrs: Any, **_: Any) -> NDArray:
        """The result, in any precision. Sizes come from the arrays, as the node's may be symbolic."""
        raise NotImplementedError(self.name)

    def reference(self, node: Node, *arrays: NDArray) -> NDArray:
        with np.errstate(all="ignore"):
            return self.compute(*arrays, *node.attrs).astype(node.dtype, copy=False)

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        lowering.host(node)
