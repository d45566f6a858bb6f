"""Memory that lasts as long as the code does, for tables that depend on sizes alone and are slow to make.

Threads that find such memory empty may all fill it at once. That needs no lock, so long as each word is only ever
given its final value, and the first word, which says that the rest is ready, is written last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Lowered, Routine
from treadle.ir.dtypes import DType, int64
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape, Size
from treadle.rewrites.cond import cond

#: Where a table begins, after the word that says whether it is ready.
TABLE_OFFSET = 64


class StaticMemory(Lowered):
    """The address of memory that starts as zeros. Nodes with equal keys may share it."""

    name = "static_memory"
    attr_names = ("key", "nbytes")

    def infer(self, inputs: Sequence[Node], key: str, nbytes: int) -> tuple[Shape, DType]:
        return (), int64


class StaticTable(Lowered):
    """An `action` on the table at an address: "test" gives 1 if it is ready, "fill" the address, and "read" a copy."""

    name = "static_table"
    attr_names = ("action", "type")

    def infer(self, inputs: Sequence[Node], action: str, type_: Type) -> tuple[Shape, DType]:
        return type_ if action == "read" else ((), int64)


static_memory = StaticMemory()
static_table = StaticTable()


def is_worth_keeping(nbytes: Size, machine: Machine) -> bool:
    """The limit is low because a process may keep the code, and so the tables, for hundreds of sizes."""
    return isinstance(nbytes, int) and nbytes <= machine.cached_bytes


def made_once(key: str, length: int, dtype: DType, make: Callable[[], Node], machine: Machine) -> Node:
    """The vector that `make` records from no operands, which only the first call computes unless it is very long."""
    nbytes, type_ = TABLE_OFFSET + length * dtype.itemsize, Type((length,), dtype)
    if not is_worth_keeping(nbytes, machine):
        return make()
    address = static_memory.bind([], key, nbytes)
    fill = build_graph([address.type], lambda at: [static_table.bind([*at, make()], "fill", type_)])
    skip = build_graph([address.type], lambda at: at)
    filled = cond.apply([static_table.bind([address], "test", type_), address], (fill, skip), ())
    return static_table.bind(filled, "read", type_)


class Address(Routine):
    op = static_memory

    @classmethod
    def domain(cls, node: Node) -> Shape:
        return (1, 1)

    @property
    def cycles(self) -> Size:
        return 1


class TableAccess(Routine):
    """A read has a row for each element. The other actions have one row."""

    op = static_table
    shared_operands = (0,)

    @classmethod
    def domain(cls, node: Node) -> Shape:
        return (node.shape[0], 1) if node.shape else (1, *(node.inputs[-1].shape or (1,)))

    @property
    def cycles(self) -> Size:
        return self.points
