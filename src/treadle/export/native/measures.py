"""The size program of an exported program, as code that evaluates it once for each call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from treadle.backends.cpu.llvm.builder import Module
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.runtime.native_table import emit_operation
from treadle.compiler.stages.counts import Count, Number, SizeProgram
from treadle.export.native.statuses import TOO_LARGE
from treadle.ir.dtypes import int64
from treadle.ir.scope import here
from treadle.ir.shapes.shape_env import SizeGuard


class Measures:
    """Emits `measure(table, sizes...)`, which fills a table with the numbers that other functions read.

    It returns a status, and stops at the first broken guard or overflow.
    """

    def __init__(self, module: Module, examples: Mapping[str, int]) -> None:
        self.function, self._size_program = module.function("measure", 1 + len(examples)), SizeProgram(examples)
        self.of = self._size_program.measure
        self.slots: dict[Count, int] = {}
        #: By the length that the size program had when they were required: the number, its guard and the status.
        self._guards: defaultdict[int, list[tuple[Number, SizeGuard, int]]] = defaultdict(list)

    def read(self, table: Pointer, number: Number) -> Value:
        """The number, in a function that has the table."""
        if isinstance(number, Count):
            return table[self.slots.setdefault(number, len(self.slots))]
        return table.function.constant(_fitting(number))

    def require(self, guard: SizeGuard, status: int) -> None:
        number = self.of(guard.size)
        self._guards[len(self._size_program)].append((number, guard, status))

    def finish(self) -> None:
        """Emit the function, once every number has been read."""
        f, values = self.function, self.function.parameters[1:]

        def value(number: Number) -> Value:
            return values[number.position] if isinstance(number, Count) else f.constant(_fitting(number))

        def check_guards() -> None:
            for number, guard, status in self._guards[len(values)]:
                with f.when(value(number) < 0 if guard.is_nonnegative else value(number).eq(0), rarely=True):
                    f.ret(status)

        check_guards()
        for name, first, second in self._size_program.results:
            values.append(emit_operation(f, name, value(first), value(second), overflow=TOO_LARGE))
            check_guards()
        table = f.parameters[0].pointer(int64)
        for count, slot in self.slots.items():
            table[slot] = value(count)


def _fitting(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise MemoryError(f"export_native cannot work on an array whose size does not fit in 64 bits.{here()}")
    return number
