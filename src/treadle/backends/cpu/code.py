"""The interface through which a stage's CPU code is linked and called."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from treadle.backends.cpu.llvm.builder import Function, Module
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.math.library import LIBRARY
from treadle.backends.cpu.runtime.records import ENTRY
from treadle.ir.dtypes import int64


class Code(Hashable, Protocol):
    """All that the code of a stage depends on. Stages whose codes are equal share one compiled function."""

    def emit(self, entry: Entry) -> None: ...


class Entry(NamedTuple):
    """The function for a stage, which runs its rows from `begin` to `end`. It returns 1 if a check fails."""

    f: Function
    #: The addresses of the stage's accesses, and then that of a fault for each of its checks.
    operands: Pointer
    sizes: Pointer
    begin: Value
    end: Value
    scratch: Value


def module_for(code: Code, target: Target, name: str = ENTRY) -> Module:
    module = Module(target, LIBRARY)
    f = module.function(name, 5)
    operands, sizes, *others = f.parameters
    code.emit(Entry(f, operands.pointer(int64), sizes.pointer(int64), *others))
    return module
