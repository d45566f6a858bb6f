"""The words of a compiled program."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treadle.compiler.stages.counts import OPERATIONS, Count, Number, SizeProgram


class Link(int):
    """The address of a record, as the number of its first word."""


class Callee(int):
    """The address of a function, as its number among the program's."""


class Image(NamedTuple):
    """A finished table: its words with blanks for addresses and counts, and the instructions that fill those in.

    The size program's values follow the records, and its constants follow those. The instructions are three counts,
    then (operation, target, first, second) for the size program, (target, source) for each count, and the place of
    each link.
    """

    words: Sequence[int]
    instructions: Sequence[int]
    names_at: int
    #: The place of each `Callee`.
    callees: Sequence[int]


class Table:
    """Records that point to each other, in one array of int64."""

    def __init__(self, size_program: SizeProgram) -> None:
        self.size_program = size_program
        self.words: list[Number] = []

    def record(self, words: Iterable[Number]) -> Link:
        start = Link(len(self.words))
        self.words += words
        return start

    def finished(self) -> Image:
        words, size_program, constants = self.words, self.size_program, dict[int, int]()

        def place(number: Number) -> int:
            if isinstance(number, Count):
                return len(words) + number.position
            return constants.setdefault(number, len(words) + len(size_program) + len(constants))

        codes = {name: code for code, name in enumerate(OPERATIONS)}
        operations = [
            (codes[name], place(count), place(a), place(b)) for (name, a, b), count in size_program.results.items()
        ]
        copies = [(at, place(word)) for at, word in enumerate(words) if type(word) is Count]
        links = [(at,) for at, word in enumerate(words) if type(word) is Link]
        blanks = [0 if isinstance(word, Count) else word for word in words]
        parts: tuple[Sequence[tuple[int, ...]], ...] = (operations, copies, links)
        return Image(
            [*map(int, (*blanks, *[0] * len(size_program), *constants))],
            [*map(len, parts), *(word for part in parts for row in part for word in row)],
            len(words),
            [at for at, word in enumerate(words) if type(word) is Callee],
        )
