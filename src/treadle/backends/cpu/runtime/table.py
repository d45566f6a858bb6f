"""The words of a compiled program, and the native code that works them out afresh for a call's sizes."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from treadle.backends.cpu.llvm.builder import Function, Module
from treadle.backends.cpu.llvm.values import Value
from treadle.compiler.stages.counts import OPERATIONS, Count, Number, SizeProgram
from treadle.ir.dtypes import bool_, int64

TOO_LARGE = "Cannot work on an array whose size does not fit in 64 bits."


class Link(int):
    """The address of a record, as the number of its first word."""


class Table:
    """Records that point to each other, in one array of int64."""

    def __init__(self, size_program: SizeProgram) -> None:
        self.size_program = size_program
        self.words: list[Number] = []

    def record(self, words: Iterable[Number]) -> Link:
        start = Link(len(self.words))
        self.words += words
        return start


class Image:
    """A finished table: its words with blanks for addresses and counts, and the instructions that fill those in.

    The size program's values follow the records, and its constants follow those. The instructions are three counts,
    then (operation, target, first, second) for the size program, (target, source) for each count, and the place of
    each link.
    """

    def __init__(self, table: Table) -> None:
        words, size_program = table.words, table.size_program
        self.names_at, constants = len(words), dict[int, int]()

        def place(number: Number) -> int:
            if isinstance(number, Count):
                return self.names_at + number.position
            return constants.setdefault(number, self.names_at + len(size_program) + len(constants))

        codes = {name: code for code, name in enumerate(OPERATIONS)}
        operations = [
            (codes[name], place(count), place(a), place(b)) for (name, a, b), count in size_program.results.items()
        ]
        copies = [(at, place(word)) for at, word in enumerate(words) if type(word) is Count]
        links = [(at,) for at, word in enumerate(words) if type(word) is Link]
        blanks = [0 if isinstance(word, Count) else word for word in words]
        parts: tuple[Sequence[tuple[int, ...]], ...] = (operations, copies, links)
        try:
            self._blank = array("q", [*blanks, *[0] * len(size_program), *constants])
        except OverflowError:
            raise MemoryError(TOO_LARGE) from None
        self._instructions = array("q", [*map(len, parts), *(word for part in parts for row in part for word in row)])

    def filled(self, sizes: Iterable[int], fill: Callable[[int, int], int]) -> array[int]:
        """The words for these values of the size program's names. `fill` is the native function."""
        words = self._blank[:]
        for position, size in enumerate(sizes, self.names_at):
            words[position] = size
        if fill(words.buffer_info()[0], self._instructions.buffer_info()[0]):
            raise MemoryError(TOO_LARGE)
        return words

    def value(self, words: array[int], number: Number) -> int:
        """A number of the size program, from words that have been filled in."""
        return words[self.names_at + number.position] if isinstance(number, Count) else number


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
