"""A whole loop as one function, with all that is nested in it.

That suits a loop over small tensors, where calling each stage would cost more than it does, and one whose
steps are independent, of which each thread runs some from start to end.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from treadle.backends.cpu.llvm.builder import Module
from treadle.backends.cpu.llvm.values import Pointer, Value
from treadle.backends.cpu.loops.nest_code import NestCode
from treadle.backends.cpu.loops.nest_emitter import NestEmitter
from treadle.backends.cpu.math.library import LIBRARY
from treadle.ir.dtypes import DType, bool_, int64

#: An operand's position, and a byte offset from it.
Address = tuple[int, int]
Step: TypeAlias = "Inlined | Call | Repeat | Choose | Share"


class Inlined(NamedTuple):
    code: NestCode
    addresses: tuple[Address, ...]  # of its accesses, and then of its fault if it has one
    first_parameter: int


class Call(NamedTuple):
    """Its parameters are the address of a stage's function, its rows, and then its sizes."""

    addresses: tuple[Address, ...]
    first_parameter: int


class Repeat(NamedTuple):
    running: Address
    steps: tuple[Step, ...]


class Choose(NamedTuple):
    index_at: Address
    branches: tuple[tuple[Step, ...], ...]


class Share(NamedTuple):
    """Take steps from a counter that other threads take from too. Its parameters are how many in all, and at once."""

    cursor: Address
    counter: Address
    first_parameter: int
    steps: tuple[Step, ...]


class LoopCode(NamedTuple):
    loop: Repeat | Share
    operands: int
    cancelled: Address | None

    def module(self) -> Module:
        """A module with a `stage` like a nest's, which ignores its range of rows."""
        return _LoopEmitter(self).module


class _LoopEmitter:
    def __init__(self, code: LoopCode) -> None:
        self.module, self.cancelled = Module(LIBRARY), code.cancelled
        self.f = f = self.module.function("stage", 5)
        operands, self.sizes = (parameter.pointer(int64) for parameter in f.parameters[:2])
        self.bases = [operands[position].pointer(bool_) for position in range(code.operands)]
        self.nests: dict[Inlined, NestEmitter] = {}
        self.prepare((code.loop,))
        self.emit((code.loop,))

    def pointer(self, address: Address, dtype: DType = int64) -> Pointer:
        return Pointer(self.f, (self.bases[address[0]] + address[1]).name, dtype)

    def prepare(self, steps: tuple[Step, ...]) -> None:
        """Read the parameters of every nest, ahead of the loops."""
        for step in steps:
            if isinstance(step, Inlined):
                pointers = [self.pointer(at, dtype) for at, (dtype, _) in zip(step.addresses, step.code.accesses)]
                fault = self.pointer(step.addresses[-1]) if len(step.addresses) > len(pointers) else None
                self.nests[step] = NestEmitter(self.f, step.code, pointers, self.sizes + step.first_parameter, fault)
            elif not isinstance(step, Call):
                self.prepare(sum(step.branches, ()) if isinstance(step, Choose) else step.steps)

    def emit(self, steps: tuple[Step, ...]) -> None:
        f = self.f
        for step in steps:
            if isinstance(step, Inlined):
                self.inline(self.nests[step])
            elif isinstance(step, Call):
                self.call(step)
            elif isinstance(step, Choose):
                self.choose(self.pointer(step.index_at).load(), step.branches, 0)
            elif isinstance(step, Share):
                self.share(step)
            else:
                with f.repeat(self.pointer(step.running, bool_).load):
                    self.iteration(step.steps)

    def iteration(self, steps: tuple[Step, ...]) -> None:
        self.emit(steps)
        if self.cancelled is not None:
            with self.f.when(self.pointer(self.cancelled).atomic_load().ne(0), rarely=True):
                self.f.ret()

    def inline(self, nest: NestEmitter) -> None:
        nest.emit_whole()
        if nest.fault is not None:
            with self.f.when(nest.fault.atomic_load().ne(0), rarely=True):
                self.f.ret(1)

    def call(self, step: Call) -> None:
        f, parameters = self.f, self.sizes + step.first_parameter
        operands = f.array(int64, len(step.addresses))
        for position, address in enumerate(step.addresses):
            operands[position] = self.pointer(address).address()
        f.call(parameters[0], operands, parameters + 2, 0, parameters[1], f.parameters[4])

    def choose(self, index: Value, branches: tuple[tuple[Step, ...], ...], number: int) -> None:
        if number == len(branches) - 1:
            self.emit(branches[number])
        else:
            self.f.either(
                index.eq(number), lambda: self.emit(branches[number]), lambda: self.choose(index, branches, number + 1)
            )

    def share(self, step: Share) -> None:
        f, trips, chunk = self.f, self.sizes[step.first_parameter], self.sizes[step.first_parameter + 1]
        with f.repeat():
            first = self.pointer(step.cursor).atomic("add", chunk)
            with f.when(first >= trips):
                f.ret()
            with f.loop(first, (first + chunk).at_most(trips)) as counter:
                self.pointer(step.counter).store(counter)
                self.iteration(step.steps)
