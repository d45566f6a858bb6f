"""Primitives that NumPy computes, as a step of a compiled program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import StageBuilder
from treadle.ir.shapes.sizes import Shape


class OnHost(Primitive):
    """A primitive whose `reference` runs, unless a chooser finds an algorithm. It must neither raise nor warn."""

    def compute(self, /, *arrays_then_attrs: Any, **_: Any) -> NDArray:
        """The result, in any precision. Sizes come from the arrays, as the node's may be symbolic."""
        raise NotImplementedError(self.name)

    def reference(self, node: Node, *arrays: NDArray) -> NDArray:
        with np.errstate(all="ignore"):
            return self.compute(*arrays, *node.attrs).astype(node.dtype, copy=False)

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        lowering.host(node)


class Hosted(OnHost):
    """For the compiler: an operation that has been left to its reference."""

    is_internal = True

    def __init__(self, op: Primitive) -> None:
        self.op, self.name, self.attr_names = op, op.name, op.attr_names

    def infer(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        return self.op.infer(inputs, *attrs)

    def reference(self, node: Node, *arrays: NDArray) -> Any:
        with np.errstate(all="ignore"):
            return self.op.reference(node, *arrays)


hosted = cache(Hosted)
