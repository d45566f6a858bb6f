"""The code for static memory, which is a variable of a module of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.routines.static import TABLE_OFFSET, Address, TableAccess
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import int64, uint8


@dataclass(frozen=True)
class AddressCode(RoutineCode, routine=Address):
    key: str
    nbytes: int

    @classmethod
    def describe(
        cls, stage: Address, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        return cls((int64,), *stage.nodes[0].attrs), []

    def emit(self, entry: Entry) -> None:
        name = f"@static.{self.key}.{self.nbytes}"
        entry.f.module.declarations[name] = f"{name} = internal global [{self.nbytes} x i8] zeroinitializer, align 64"
        self.pointers(entry)[0].store(Pointer(entry.f, name, uint8).address())


@dataclass(frozen=True)
class TableCode(RoutineCode, routine=TableAccess):
    """Its one size is the bytes in a row."""

    action: str

    @classmethod
    def describe(
        cls, stage: TableAccess, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        action, (_, dtype) = stage.nodes[0].attrs
        return cls((int64,) * len(stage.accesses), action), [measure(stage.extents[1] * dtype.itemsize)]

    def emit(self, entry: Entry) -> None:
        f, width, (result, operand, *given) = entry.f, entry.sizes[0], self.pointers(entry)
        address = operand.load()
        is_ready, table = address.pointer(int64), (address + TABLE_OFFSET).pointer(uint8)
        if self.action == "test":
            result.store(is_ready.atomic_load())
            return
        ends = (table, given[0]) if given else (result, table)
        target, source = (end.of(uint8) + entry.begin * width for end in ends)
        f.external("llvm.memcpy.p0.p0.i64", "void", [target, source, (entry.end - entry.begin) * width, "i1 false"])
        if self.action == "fill":
            is_ready.atomic_store(1)
            result.store(address)
