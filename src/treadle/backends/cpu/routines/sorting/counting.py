"""The two passes of a counting sort of bytes."""

from __future__ import annotations

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.backends.cpu.routines.sorting.runs import part_of_row
from treadle.compiler.routines.counting_sort import BYTE_VALUES, ByteCount, ByteOrder
from treadle.ir.dtypes import int64

_LANES = 8
#: Neighbouring bytes are counted in different tables, so that equal ones do not wait for each other.
_TABLES = 4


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


class ByteOrderCode(RoutineCode, routine=ByteOrder):
    def emit(self, entry: Entry) -> None:
        f, parts, length, (positions, keys, counts) = entry.f, entry.sizes[1], entry.sizes[2], self.pointers(entry)
        places = f.array(int64, BYTE_VALUES)
        with f.loop(entry.begin, entry.end) as task:
            row, start, stop = part_of_row(task, parts, length)
            # A byte's first place follows the lesser bytes of the row, and the equal ones of the earlier parts.
            total = Variable(row * length)
            with f.loop(0, BYTE_VALUES) as byte, f.loop(row * parts, (row + 1) * parts) as part:
                with f.when(part.eq(task)):
                    places[byte] = total.get()
                total.set(total.get() + counts[part * BYTE_VALUES + byte])
            own = keys + row * length
            with f.loop(start, stop) as i:
                place = places + own[i].cast(int64)
                positions[end := place.load()] = i
                place.store(end + 1)
