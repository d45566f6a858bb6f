"""A program for the CPU as plain data, from which it can be run with none of the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu.runtime.table import Image
from treadle.ir.graph.node import Node


class Assembly(NamedTuple):
    """The fields that an `Executable` has too are described there."""

    image: Image
    #: The name of each function's object code, in the order of their numbers.
    functions: Sequence[str]
    #: Where the image has the program's address, its cycles, whether it is parallel, and the bytes of the workspace
    #: and of each output.
    summary: Sequence[int]
    #: The first step of the commit phase.
    commit: int
    input_count: int
    results: Sequence[int]
    offers: Sequence[Sequence[int]]
    first_writes: Sequence[int]
    causes: Sequence[int]
    checks: Sequence[Node]
    #: For each host step: its number, that of its kernel, and where the image has the slot and offset of each operand.
    host_steps: Sequence[Sequence[int]]
    host_nodes: Sequence[Node]
    #: For each prologue, the position of its input and its number among the `packers`.
    prologues: Sequence[Sequence[int]]
    packers: Sequence[Assembly]
