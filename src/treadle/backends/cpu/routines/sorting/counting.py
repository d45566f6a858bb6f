"""The two passes of a counting sort of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.backends.cpu.routines.sorting.runs import Run, part_of_row
from treadle.compiler.machine import Machine
from treadle.compiler.routines.counting_sort import BYTE_VALUES, ByteCount, ByteOrder
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import int64, uint8

_LANES = 8
#: Neighbouring bytes are counted in different tables, so that equal ones do not wait for each other.
_TABLES = 4
#: With no more distinct bytes than this, a vector pass for each is quicker than one scalar pass.
_FEW_BYTES = 4


class ByteCountCode(RoutineCode, routine=ByteCount):
    def emit(self, entry: Entry) -> None:
        f, parts, length, (counts, keys) = entry.f, entry.sizes[1], entry.sizes[2], self.pointers(entry)
        memory = f.array(int64, _TABLES * BYTE_VALUES)
        tables = [memory + n * BYTE_VALUES for n in range(_TABLES)]
        with f.loop(entry.begin, entry.end) as task:
            row, start, stop = part_of_row(task, parts, length)
            own, whole = keys + row * length, stop - ((stop - start) & (_TABLES - 1))

            def count(table: int, position: Value) -> None:
                place = tables[table] + own[position].cast(int64)
                place.store(place.load() + 1)

            with f.loop(0, _TABLES * BYTE_VALUES, _LANES) as slot:
                (memory + slot).store(f.constant(0).spread(_LANES))
            with f.loop(start, whole, _TABLES) as i:
                for n in range(_TABLES):
                    count(n, i + n)
            with f.loop(whole, stop) as i:
                count(0, i)
            with f.loop(0, BYTE_VALUES, _LANES) as slot:
                first, *others = ((table + slot).load(_LANES) for table in tables)
                (counts + (task * BYTE_VALUES + slot)).store(sum(others, first))


@dataclass(frozen=True)
class ByteOrderCode(RoutineCode, routine=ByteOrder):
    lanes: int

    @classmethod
    def describe(
        cls, stage: ByteOrder, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[ByteOrderCode, Sequence[Number]]:
        return cls((int64, uint8, int64), machine.lanes(int64)), list(map(measure, stage.extents))

    def emit(self, entry: Entry) -> None:
        f, parts, length, (positions, keys, counts) = entry.f, entry.sizes[1], entry.sizes[2], self.pointers(entry)
        places = f.array(int64, BYTE_VALUES)
        with f.loop(entry.begin, entry.end) as task:
            row, start, stop = part_of_row(task, parts, length)
            own, own_counts = keys + row * length, counts + task * BYTE_VALUES
            # A byte's first place follows the lesser bytes of the row, and the equal ones of the earlier parts.
            total, distinct = Variable(row * length), Variable(f.constant(0))
            with f.loop(0, BYTE_VALUES) as byte, f.loop(row * parts, (row + 1) * parts) as part:
                count = counts[part * BYTE_VALUES + byte]
                with f.when(part.eq(task)):
                    places[byte] = total.get()
                    distinct.set(distinct.get() + (count > 0).cast(int64))
                total.set(total.get() + count)

            def one_by_one() -> None:
                with f.loop(start, stop) as i:
                    place = places + own[i].cast(int64)
                    positions[end := place.load()] = i
                    place.store(end + 1)

            def pass_for_each_byte() -> None:
                with f.loop(0, BYTE_VALUES) as byte, f.when(own_counts[byte] > 0):
                    run, wanted = Run(own + start, stop - start, self.lanes), byte.spread(self.lanes)
                    run.compress(positions + places[byte], own_counts[byte], lambda x: x.cast(int64).eq(wanted), start)

            f.either(distinct.get() <= _FEW_BYTES, pass_for_each_byte, one_by_one)
