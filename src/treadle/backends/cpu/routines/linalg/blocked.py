"""The order in which threads share a right-looking factorisation, and the code of those that follow it.

A matrix is cut into blocks. Each in turn is factored as a *panel*, which then updates every later block. Those steps
are tasks in one fixed order, and a thread takes the next by drawing a ticket. A task waits only for earlier ones, which
have been taken, so any number of threads finish, with the same bits. The task that brings a panel up to date also
factors it, while the other threads go on updating: that is lookahead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.linalg.blas import Blas
from treadle.backends.cpu.routines.linalg.panels import Cholesky, Factorization, Lu, Qr
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.factorization import BlockedCholesky, BlockedLu, BlockedQr, InPlaceRoutine
from treadle.compiler.routines.microkernels import CacheBlocks
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number


@dataclass(frozen=True)
class BlockedCode(RoutineCode):
    blocks: CacheBlocks
    factorization: ClassVar[Callable[..., Factorization]]

    @classmethod
    def describe(
        cls, stage: InPlaceRoutine, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        """The sizes are the workers, the block, a matrix's shape, and then each operand's elements for one matrix."""
        sizes = (*stage.nodes[0].attrs, *stage.matrix, *(at.strides[0] for _, at in stage.accesses))
        return cls(tuple(x.dtype for x, _ in stage.accesses), CacheBlocks.of(machine)), list(map(measure, sizes))

    def emit(self, entry: Entry) -> None:
        f, pointers = entry.f, self.pointers(entry)
        workers, block, rows, columns, *parts = (entry.sizes[n] for n in range(4 + len(pointers)))
        with f.loop(entry.begin, entry.end) as row:
            a, counters, *others = (start + row // workers * part for start, part in zip(pointers, parts))
            steps = type(self).factorization(
                Blas(f.module, self.blocks), entry.scratch, block, rows, columns, parts[2:], a, *others
            )
            _share(steps, counters)


@dataclass(frozen=True)
class CholeskyCode(BlockedCode, routine=BlockedCholesky):
    factorization = Cholesky


@dataclass(frozen=True)
class LuCode(BlockedCode, routine=BlockedLu):
    factorization = Lu


@dataclass(frozen=True)
class QrCode(BlockedCode, routine=BlockedQr):
    factorization = Qr


def _share(steps: Factorization, counters: Pointer) -> None:
    """The first counter is the next ticket. The others count the steps that each block has been through."""
    f, progress = counters.function, counters + 1
    turn, ticket = Variable(f.constant(0)), Variable(counters.atomic("add", 1))

    @contextmanager
    def task() -> Iterator[None]:
        with f.when(turn.get().eq(ticket.get())):
            yield
            ticket.set(counters.atomic("add", 1))
        turn.set(turn.get() + 1)

    def wait(block: Value, count: Value) -> None:
        with f.repeat(lambda: (progress + block).atomic_load() < count):
            f.system.yield_core(f)

    with f.loop(-1, steps.panels) as panel, f.loop(panel + 1, (panel < 0).select(1, steps.blocks)) as block, task():
        with f.when(panel >= 0):
            wait(panel, panel + 1)
            wait(block, panel)
            steps.update(panel, block)
        with f.when(is_next := block.eq(panel + 1) & (block < steps.panels)):
            steps.factor(block)
        (progress + block).atomic_store(is_next.select(block + 1, panel + 1))
    with f.loop(0, steps.finishes) as block, task():
        wait(steps.panels - 1, steps.panels)
        steps.finish(block)
