"""The refs that a kernel's body is given."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

from treadle.core.array import Array
from treadle.core.cells import Masked
from treadle.core.ref import Ref
from treadle.ir.graph.graph import replay
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Type
from treadle.ir.trace import Cell
from treadle.primitives.arithmetic import mul
from treadle.primitives.elementwise import add
from treadle.primitives.logic import and_, lt
from treadle.primitives.views import iota
from treadle.rewrites.grid.launch import Tiling
from treadle.transforms.naming import named_scope


class BlockCell(Masked):
    """A block's cell. What is written past the end of the array is dropped at once, and so reads back as zero."""

    __slots__ = ("array", "tiling")

    def __init__(self, array: Type, tiling: Tiling) -> None:
        super().__init__(placeholder(tiling.seen, array.dtype))
        self.array, self.tiling = array, tiling

    def locate(self, ids: Sequence[Node]) -> None:
        tiling, shape = self.tiling, self.array.shape
        if tiling.is_ragged(shape):
            axes = [axis for axis in zip(replay(tiling.index_map, ids), tiling.block, shape) if axis[1] is not None]
            limits = [
                lt(add(mul(number, size), iota(size, len(axes) - 1 - axis)), length)
                for axis, (number, size, length) in enumerate(axes)
                if size is not None and length // size * size != length
            ]
            self.mask = reduce(and_, limits)


class BlockRef(Ref):
    """A ref to a block. Its reads and writes are named after its operand, so that index errors name it too."""

    __slots__ = ("_name",)

    def __init__(self, cell: Cell, name: str) -> None:
        self._cell, self._name = cell, name

    def __copy__(self) -> Self:
        return type(self)(Cell(self._node), self._name)

    def __getitem__(self, index: Any) -> Array:
        with named_scope(self._name):
            return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        with named_scope(self._name):
            super().__setitem__(index, value)
