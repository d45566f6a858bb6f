"""The library's own cells, and cells that are derived from others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from treadle.core.convert import scalar_node
from treadle.ir.dtypes import DType, float64, is_inexact, uint64
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import ROOT, entered
from treadle.ir.trace import Cell, usable
from treadle.primitives.effects import TOKEN
from treadle.primitives.elementwise import bitcast, cast, select
from treadle.primitives.indexing import gather, scatter
from treadle.primitives.views import broadcast, full
from treadle.rewrites.custom import seed

#: Every check and print reads and writes this. As writes to a ref, they stay in order and are never dropped.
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

    def shadow(self, make: Callable[[Cell], Cell]) -> Cell:
        return Row(self.whole.shadow(make), self.index)

    def read(self) -> Node:
        return gather(self.whole.read(), [usable(self.index)])

    def write(self, value: Node) -> None:
        self.whole.write(scatter(self.whole.read(), value, [usable(self.index)], unique=True))


class Masked(Cell):
    """A cell that holds zero wherever its `mask` is false, whatever is written there."""

    __slots__ = ("mask",)

    def __init__(self, value: Node) -> None:
        super().__init__(value)
        self.mask: Node | None = None

    def write(self, value: Node) -> None:
        super().write(value if self.mask is None else select(self.mask, value, 0))


def is_masked(cell: Cell) -> bool:
    return isinstance(cell.root, Masked) and cell.root.mask is not None


def mask_of(cell: Cell) -> Node:
    """The mask of a cell that `is_masked`: true where writes take effect."""
    if isinstance(cell, Row):
        return gather(mask_of(cell.whole), [usable(cell.index)])
    assert isinstance(cell, Masked)
    assert cell.mask is not None
    return broadcast(cell.mask, cell.type.shape)


class Shadow(Cell):
    """A cell of floats with no meaningful value, whose *cotangent* is the value of its original.

    A backward rule that uses a ref passes its shadow through. Reverse mode then carries the ref back
    through every call, loop and batch just as it carries any other cotangent.
    """

    __slots__ = ()

    def __init__(self, original: Cell) -> None:
        shape, dtype = original.type
        with entered(ROOT):
            super().__init__(full(shape, 0, dtype if is_inexact(dtype) else float64), shared=original.shared)
        self.serial, self.original = original.serial, original

    def leaving(self, outputs: list[Node]) -> list[Node]:
        """Seed the backward pass with the ref's last value, since the ref ends with its trace."""
        inputs = [*outputs, self.read(), fetched(self)]
        return seed.apply(inputs, build_graph([x.type for x in inputs], lambda xs: xs[:-2]), None) if outputs else []


def shadow_of(cell: Cell) -> Cell:
    return cell.shadow(Shadow)


def fetched(shadow: Cell) -> Node:
    """The cotangent that stands for the present value of the shadow's ref."""
    assert shadow.original is not None
    return to_shadow(shadow.original.read())


def to_shadow(value: Node) -> Node:
    """The value in its shadow's dtype, from which `from_shadow` gets it back exactly."""
    if is_inexact(value.dtype):
        return value
    return (bitcast if value.dtype.itemsize == 8 else cast).to(value, float64)


def from_shadow(value: Node, dtype: DType) -> Node:
    return (bitcast if dtype.itemsize == 8 else cast).to(value, dtype)


def substituted(cells: Iterable[Cell], callers: Mapping[Cell, Cell]) -> list[Cell]:
    """The cells, with each stand-in replaced by the caller's cell, and each stand-in's shadow by that cell's shadow."""
    shadows = {own: shadow_of(cell) for stand_in, cell in callers.items() if (own := stand_in.shadow_in_use)}
    return [callers.get(cell) or shadows.get(cell, cell) for cell in cells]
