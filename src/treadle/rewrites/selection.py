"""Sorting and selection, as composites. `compiler/passes/partial_sorts.py` says how they run."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.dtypes import int64, is_complex, uint32, uint64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size, hint, require
from treadle.primitives.elementwise import cast
from treadle.primitives.indexing import gather_along
from treadle.primitives.sorting import MAX_KEYS, sorting_order
from treadle.primitives.views import move_axis, replaced, slice_
from treadle.rewrites.batching import Lanes
from treadle.rewrites.composite import Composite
from treadle.rewrites.while_loop import Mask


class TopK(Composite):
    """The first `k` of the positions that sort an axis, stably. With all of them, it is `argsort`."""

    name = "top_k"
    attr_names = ("k", "axis", "descending")

    def __call__(self, x: Node, k: Size, axis: int, descending: bool) -> Node:
        return self.apply([x], k, axis, descending)[0]

    def infer_results(self, inputs: Sequence[Node], k: Size, axis: int, descending: bool) -> list[Type]:
        (x,) = inputs
        if is_complex(x.dtype):
            raise DTypeError(f"top_k needs values that have an order, but got {x.dtype}.")
        return [_positions(self.name, x, k, axis)]

    def decompose(self, inputs: Sequence[Node], k: Size, axis: int, descending: bool) -> list[Node]:
        (x,), last = inputs, len(inputs[0].shape) - 1
        return [slice_.along(move_axis(sorting_order(move_axis(x, axis, last), descending), last, axis), axis, 0, k)]

    def differentiated_operands(self, node: Node) -> slice:
        return slice(0)

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        k, axis, descending = node.attrs
        return [(self(inputs[0], k, axis + 1, descending), True)]


class Selection(Composite):
    """For the compiler: the positions of the `k` largest keys of each row, from left to right. The first wins a tie."""

    name = "selection"
    attr_names = ("k",)

    def __call__(self, keys: Node, k: Size) -> Node:
        return self.apply([keys], k)[0]

    def infer_results(self, inputs: Sequence[Node], k: Size) -> list[Type]:
        (keys,) = inputs
        if keys.dtype not in (uint32, uint64):
            raise DTypeError(f"selection needs uint32 or uint64, but got {keys.dtype}.")
        return [_positions(self.name, keys, k, len(keys.shape) - 1)]

    def decompose(self, inputs: Sequence[Node], k: Size) -> list[Node]:
        (keys,), last = inputs, len(inputs[0].shape) - 1
        chosen = top_k.decompose([keys], k, last, True)[0]
        return [gather_along(chosen, sorting_order(cast.to(chosen, uint32)), last)]


class SortedValues(Composite):
    """For the compiler: the values in order along an axis. A second operand picks some ranks from each row."""

    name = "sorted_values"
    attr_names = ("axis", "descending")
    is_internal = True

    def __call__(self, x: Node, ranks: Node | None, axis: int, descending: bool) -> Node:
        return self.apply([x] if ranks is None else [x, ranks], axis, descending)[0]

    def infer_results(self, inputs: Sequence[Node], axis: int, descending: bool) -> list[Type]:
        return [Type(inputs[-1].shape, inputs[0].dtype)]

    def decompose(self, inputs: Sequence[Node], axis: int, descending: bool) -> list[Node]:
        x, *ranks = inputs
        ordered = gather_along(x, top_k(x, x.shape[axis], axis, descending), axis)
        return [gather_along(ordered, ranks[0], axis) if ranks else ordered]


def _positions(name: str, x: Node, k: Size, axis: int) -> Type:
    """The type of `k` positions along an axis of `x`."""
    if not (0 <= axis < len(x.shape) and require(0, k) and require(k, x.shape[axis])):
        raise ShapeError(f"{name} cannot take {k} values from axis {axis} of {x.shape}.")
    if hint(x.shape[axis]) > MAX_KEYS:
        raise ShapeError(f"Sorting needs an axis of at most 2**32 values, but got axis {axis} of {x.shape}.{here()}")
    return Type(replaced(x.shape, axis, k), int64)


top_k = TopK()
selection = Selection()
sorted_values = SortedValues()
