"""Sorting. A backend only sorts 32-bit keys, and every dtype is turned into those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import KIND, SIGNED, UNSIGNED, DType, accumulator, int32, int64, uint32
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.shapes.sizes import Shape, Size, hint
from treadle.primitives.elementwise import bitcast, cast, select
from treadle.primitives.indexing import gather_along
from treadle.primitives.logic import eq, lt, ne, not_, shift_right, xor
from treadle.primitives.views import full

#: The longest row that can be sorted, since a position shares a 64-bit word with its key.
MAX_KEYS = 2**32


class Order(Primitive):
    """A stable argsort along the last axis."""

    name = "sort"

    def infer(self, inputs: Sequence[Node]) -> tuple[Shape, DType]:
        (keys,) = inputs
        if keys.dtype is not uint32 or not keys.shape or hint(keys.shape[-1]) > MAX_KEYS:
            raise ShapeError(f"sort needs rows of at most 2**32 keys, but got {keys.type}.")
        return keys.shape, int64

    def reference(self, node: Node, keys: NDArray) -> Any:
        return np.argsort(keys, stable=True)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(inputs)

    def simplify(self, inputs: Sequence[Node]) -> Node | None:
        return full(inputs[0].shape, 0, int64) if inputs[0].shape[-1] == 1 else None

    def needs_stored(self, node: Node, position: int) -> bool:
        return True


order = Order()


def sort_keys(x: Node) -> Node:
    """Unsigned integers of 32 or 64 bits in the order of the values, where NaN is last and -0.0 equals 0.0."""
    kind = KIND[x.dtype]
    if kind == "c":
        raise DTypeError(f"Sorting needs values that have an order, but got {x.dtype}.")
    if x.dtype.itemsize < 4:
        x = cast.to(x, accumulator(x.dtype) if kind == "f" else int32 if kind == "i" else uint32)
    if kind in "bu":
        return x
    width = x.dtype.itemsize
    bits, sign = bitcast.to(x, SIGNED[width]), -(1 << (8 * width - 1))
    if kind == "f":  # as bits, negative floats count the wrong way
        bits = select(ne(x, x), ~sign, select(eq(x, 0), 0, select(lt(bits, 0), xor(bits, ~sign), bits)))
    return bitcast.to(xor(bits, sign), UNSIGNED[width])


def sorting_order(x: Node, descending: bool = False) -> Node:
    """The positions that sort the last axis, stably."""
    keys, last = not_(sort_keys(x)) if descending else sort_keys(x), len(x.shape) - 1
    by_low_half = order.bind([cast.to(keys, uint32)])
    if keys.dtype is uint32:
        return by_low_half
    high_half = gather_along(cast.to(shift_right(keys, 32), uint32), by_low_half, last)
    return gather_along(by_low_half, order.bind([high_half]), last)
