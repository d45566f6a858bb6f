"""Calls of the user's Python, as steps of a compiled program. Like a print, each runs once for each lane that is on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from treadle.ir.dtypes import DType, is_inexact
from treadle.ir.errors import TraceError
from treadle.ir.graph.node import NDArray, Node, Type
from treadle.ir.loops.language import StageBuilder
from treadle.ir.shapes.sizes import Shape, Size
from treadle.primitives.effects import Effect, Print
from treadle.primitives.logic import and_
from treadle.primitives.views import with_batch
from treadle.rewrites.batching import Lanes
from treadle.rewrites.nested import Nested, Run

#: From the operands, the types that are due and the node, to the results.
Call = Callable[[Sequence[NDArray], Sequence[Type], Node], Sequence[NDArray]]


class PureCallback(Nested):
    """The first operand is a boolean with an axis for each `vmap` around the call, as the front of the others has."""

    name = "pure_callback"
    attr_names = ("call", "types")
    is_opaque = False
    has_effect = True  # it may raise
    calls_back: ClassVar[bool] = True

    def infer_results(self, inputs: Sequence[Node], call: Call, types: Sequence[tuple[Shape, DType]]) -> list[Type]:
        return [Type(inputs[0].shape + shape, dtype) for shape, dtype in types]

    def reference(self, node: Node, run: Run, enabled: NDArray, *arrays: NDArray) -> list[NDArray]:
        call, types = node.attrs
        results = [np.zeros(enabled.shape + shape, dtype) for shape, dtype in types]
        for lane in map(tuple, np.argwhere(enabled)):
            for whole, part in zip(results, call([x[*lane, ...] for x in arrays], types, node)):
                whole[lane] = part
        return results

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: tuple[bool, ...], size: Size) -> list[Lanes]:
        return [(x, True) for x in self.apply([with_batch(x, m, size) for x, m in zip(inputs, mapped)], *node.attrs)]

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        return self.apply([and_(inputs[0], active), *inputs[1:]], *node.attrs)

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        return [*self.apply(inputs, *attrs)]

    def push_forward(self, node: Node, inputs: Sequence[Node], *_: Any, **__: Any) -> tuple[list[Node], list[Any]]:
        if any(is_inexact(dtype) for _, dtype in node.attrs[1]):
            self.linearize(node)
        return self.apply(inputs, *node.attrs), [None] * len(node.attrs[1])

    def linearize(self, node: Node, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            "pure_callback has no derivative. Call it in a function with a custom_jvp, or pass it "
            f"td.stop_gradient(x).{node.place()}"
        )

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        lowering.host(node)


class DebugCallback(Print):
    name = "debug_callback"
    attr_names = ("call",)
    calls_back: ClassVar[bool] = True

    def infer(self, inputs: Sequence[Node], *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        return Effect.infer(self, inputs)

    def reference(self, node: Node, token: NDArray, enabled: NDArray, *arrays: NDArray) -> NDArray:
        for lane in map(tuple, np.argwhere(enabled)):
            node.attrs[0]([x[*lane, ...] for x in arrays], (), node)
        return token


pure_callback = PureCallback()
debug_callback = DebugCallback()
