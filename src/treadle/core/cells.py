"""The library's own cells, and cells that are derived from others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from treadle.core.convert import scalar_node
from treadle.ir.dtypes import DType, float64, is_float, uint64
from treadle.ir.node import Node, Type
from treadle.ir.trace import Cell, usable
from treadle.primitives.effects import TOKEN
from treadle.primitives.elementwise import bitcast, cast
from treadle.primitives.indexing import gather, scatter
from treadle.primitives.views import full

#: Every check and print reads and writes this. Being a ref's writers, they are in order and never dropped.
effect_token = Cell(scalar_node(0, TOKEN.dtype), shared=True)

#: A number that differs from lane to lane under `vmap`, however deeply nested or jitted its reader is.
lane_salt = Cell(scalar_node(0, uint64))


class Row(Cell):
    """One row of another cell. Reads and writes go straight to that, so the two never disagree."""

    __slots__ = ("index", "whole")

    def __init__(self, whole: Cell, index: Node) -> None:
        self.whole, self.index = whole, index
        self.type = Type(whole.type.shape[1:], whole.type.dtype)
        self.serial, self.shared, self.original, self._shadow = index.serial, False, None, None

    @property
    def root(self) -> Cell:
        return self.whole.root

    def shadow(self, blank: Callable[[Type], Node]) -> Cell:
        return Row(self.whole.shadow(blank), self.index)

    def read(self) -> Node:
        return gather(self.whole.read(), [usable(self.index)])

    def write(self, value: Node) -> None:
        self.whole.write(scatter(self.whole.read(), value, [usable(self.index)], unique=True))


def shadow_of(cell: Cell) -> Cell:
    return cell.shadow(lambda type_: full(type_.shape, 0, type_.dtype if is_float(type_.dtype) else float64))


def original_of(shadow: Cell) -> Cell:
    """The cell that it is the shadow of. If that has gone, nobody can tell a blank one from it."""
    original = shadow.original() if shadow.original else None
    return original or Cell(shadow.value)


def to_shadow(value: Node) -> Node:
    """The value in its shadow's dtype, from which `from_shadow` gets it back exactly."""
    if is_float(value.dtype):
        return value
    return (bitcast if value.dtype.itemsize == 8 else cast).to(value, float64)


def from_shadow(value: Node, dtype: DType) -> Node:
    return (bitcast if dtype.itemsize == 8 else cast).to(value, dtype)


def substituted(cells: Iterable[Cell], callers: Mapping[Cell, Cell]) -> list[Cell]:
    """The cells, with the caller's own for each stand-in, and the shadow of that for the stand-in's."""
    shadows = {stand_in._shadow: shadow_of(cell) for stand_in, cell in callers.items() if stand_in._shadow}
    return [callers.get(cell) or shadows.get(cell, cell) for cell in cells]
