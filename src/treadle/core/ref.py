"""`Ref`, the one mutable thing."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Self

from treadle.core.array import Operand
from treadle.core.convert import as_node
from treadle.ir.dtypes import DType
from treadle.ir.graph.node import Node
from treadle.ir.trace import Cell


class Ref(Operand):
    """A box that holds an array of a fixed shape and dtype.

    `r[index]` reads an `Array`, and `r[index] = value`, `r[index] += value` and `r += value` write.
    Anywhere else, `r` stands for `r[...]`. A jitted function that captures a ref reads it on each call.
    """

    __slots__ = ("__weakref__", "_cell")
    _weak = False

    def __init__(self, value: Any) -> None:
        self._cell = Cell(as_node(value))

    @property
    def _node(self) -> Node:  # type: ignore[override]
        return self._cell.read()

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self._cell.type.shape  # type: ignore[return-value]

    @property
    def dtype(self) -> DType:
        return self._cell.type.dtype

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A separate ref with the same value."""
        return copy.copy(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin._cell = Cell(self._node)
        return twin

    if TYPE_CHECKING:

        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __iadd__(self, other: Any) -> Any: ...
        def __isub__(self, other: Any) -> Any: ...
        def __imul__(self, other: Any) -> Any: ...
        def __itruediv__(self, other: Any) -> Any: ...


def ref_to(cell: Cell) -> Ref:
    ref = object.__new__(Ref)
    ref._cell = cell
    return ref
