"""The native code that works out a program's words afresh for a call's sizes. `table.py` has their form."""

from __future__ import annotations

from functools import partial

from treadle.backends.cpu.llvm.builder import Function, Module
from treadle.backends.cpu.llvm.values import Value
from treadle.compiler.stages.counts import OPERATIONS
from treadle.ir.dtypes import bool_, int64


def emit_operation(f: Function, name: str, first: Value, second: Value, overflow: int) -> Value:
    """An operation of a size program. If it overflows, the function returns that status."""
    match name:
        case "div":  # the instruction rounds towards zero
            divisor = second.at_least(1)
            return first // divisor - (first % divisor < 0).cast(int64)
        case "min":
            return first.at_most(second)
        case "max":
            return first.at_least(second)
        case "less":
            return (first < second).cast(int64)
    both = f.external(f"llvm.s{name}.with.overflow.i64", "{i64, i1}", [first, second])
    with f.when(first.emit(f"extractvalue {{i64, i1}} {both}, 1", bool_), rarely=True):
        f.ret(overflow)
    return first.emit(f"extractvalue {{i64, i1}} {both}, 0")


def emit_fill(module: Module) -> None:
    """`fill(words, instructions)`, which returns 1 if a number does not fit."""
    f = module.function("fill", 2)
    words, header = (parameter.pointer(int64) for parameter in f.parameters)
    operations = header + 3
    copies = operations + header[0] * 4
    links = copies + header[1] * 2
    with f.loop(0, header[0] * 4, 4) as at:
        code, target, first, second = (operations[at + field] for field in range(4))
        operation = partial(emit_operation, f, first=words[first], second=words[second], overflow=1)
        for number, name in enumerate(OPERATIONS):
            with f.when(code.eq(number)):
                words[target] = operation(name)
    with f.loop(0, header[1] * 2, 2) as at:
        words[copies[at]] = words[copies[at + 1]]
    with f.loop(0, header[2]) as at:
        words[links[at]] = (words + words[links[at]]).address()
