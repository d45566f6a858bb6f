"""A fused loop as one function, with its nests inlined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.backends.cpu.code import Code, Entry
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.loops.nest_code import NestCode
from treadle.backends.cpu.loops.nest_emitter import NestEmitter, Parameter
from treadle.compiler.stages.counts import Number
from treadle.compiler.steps.steps import (
    LOCALS,
    PRIVATE,
    Call,
    Choose,
    ForEach,
    FusedLoop,
    Launch,
    Local,
    Place,
    Repeat,
    walk,
)
from treadle.ir.dtypes import DType, bool_, int64


class LoopCode(NamedTuple):
    """The loop's steps, where a slot is a local's or the position of an operand, and a number may be a `Parameter`.

    A call's `sizes` are the one parameter from which its sizes are read. A routine has no `code`, and its function's
    address comes before its sizes.
    """

    loop: Repeat | ForEach
    operands: int
    cancelled: Place | None
    locals: tuple[Local, ...]

    def emit(self, entry: Entry) -> None:
        """Emit the whole loop. The entry's range of rows is ignored."""
        emitter = _LoopEmitter(self, entry)
        emitter.move_locals(inward=True)
        emitter.steps((self.loop,))
        emitter.move_locals(inward=False)


def describe_loop(fused: FusedLoop, cancelled: Place | None, link: Callable[[Code], int]) -> Call:
    """The call of a fused loop. Loops that differ only in their buffers and their dynamic sizes have the same code."""
    slots: dict[Number, int] = {PRIVATE: 0}
    sizes: list[Number] = []

    def parameter(*values: Number) -> Any:
        sizes.extend(values)
        return Parameter(len(sizes) - len(values))

    def place(at: Place) -> Place:
        slot = at.slot if type(at.slot) is int and at.slot <= LOCALS else slots.setdefault(at.slot, len(slots))
        return Place(slot, at.offset if type(at.offset) is int else parameter(at.offset))

    def call(step: Call) -> Call:
        operands = tuple(map(place, step.operands))
        if isinstance(step.code, NestCode):
            return Call(step.code, parameter(*step.sizes), operands, 1)
        return Call(None, parameter(link(step.code), *step.sizes), operands, parameter(step.scale))

    def general(step: Any) -> Any:
        match step:
            case Launch():
                return Launch(step.blocking, tuple(map(call, step.calls)), 0)
            case Choose():
                return step._replace(selector=place(step.selector), branches=tuple(map(general, step.branches)))
            case Repeat():
                return Repeat(place(step.flag), general(step.steps))
            case ForEach(cursor, counter, trips, chunk, steps):
                return ForEach(place(cursor), place(counter), parameter(trips), parameter(chunk), general(steps))
        return tuple(map(general, step))

    loop, flag = general(fused.loop), cancelled and place(cancelled)
    own = tuple(x._replace(origin=x.origin and place(x.origin)) for x in fused.locals)
    return Call(LoopCode(loop, len(slots), flag, own), tuple(sizes), (fused.private, *map(Place, list(slots)[1:])), 1)


class _LoopEmitter:
    def __init__(self, code: LoopCode, entry: Entry) -> None:
        self.f, self.entry, self.cancelled = entry.f, entry, code.cancelled
        self.bases = {position: entry.operands[position].pointer(bool_) for position in range(code.operands)}
        self.locals = {LOCALS - number: local for number, local in enumerate(code.locals)}
        self.bases |= {slot: self.f.array(int64, -(-x.nbytes // 8)).of(bool_) for slot, x in self.locals.items()}
        # Every nest reads its parameters now, ahead of the loops.
        calls = (call for step in walk((code.loop,)) if isinstance(step, Launch) for call in step.calls)
        self.nests = {call: self.nest(call) for call in calls if call.code}

    def number(self, number: Any) -> Value:
        return self.entry.sizes[number.position] if isinstance(number, Parameter) else self.f.constant(number)

    def pointer(self, place: Any, dtype: DType = int64) -> Pointer:
        return (self.bases[place.slot] + self.number(place.offset)).of(dtype)

    def move_locals(self, *, inward: bool) -> None:
        for slot, (nbytes, origin, is_written) in self.locals.items():
            if origin and (inward or is_written):
                ends = [self.bases[slot], self.pointer(origin)][:: 1 if inward else -1]
                self.f.external("llvm.memcpy.p0.p0.i64", "void", [*ends, f"i64 {nbytes}", "i1 false"])

    def sizes_of(self, call: Any) -> Pointer:
        return self.entry.sizes + call.sizes.position

    def nest(self, call: Call) -> NestEmitter:
        pointers = [self.pointer(place, dtype) for place, (dtype, _) in zip(call.operands, call.code.accesses)]
        faults = list(map(self.pointer, call.operands[len(pointers) :]))
        return NestEmitter(self.f, call.code, pointers, self.sizes_of(call), faults)

    def steps(self, steps: Any) -> None:
        for step in steps:
            match step:
                case Launch():
                    for call in step.calls:
                        self.inline(self.nests[call]) if call.code else self.call(call)
                case Choose():
                    index = self.pointer(step.selector, bool_ if step.is_boolean else int64).load().cast(int64)
                    self.choose(index, step, 0)
                case Repeat():
                    with self.f.repeat(self.pointer(step.flag, bool_).load):
                        self.iteration(step.steps)
                case ForEach():
                    self.share(step)

    def iteration(self, steps: Any) -> None:
        self.steps(steps)
        if self.cancelled is not None:
            with self.f.when(self.pointer(self.cancelled).atomic_load().ne(0), rarely=True):
                self.f.ret()

    def inline(self, nest: NestEmitter) -> None:
        nest.emit_whole()
        nest.return_if_failed()

    def call(self, call: Call) -> None:
        f, sizes = self.f, self.sizes_of(call)
        operands = f.array(int64, len(call.operands))
        for position, place in enumerate(call.operands):
            operands[position] = self.pointer(place).address()
        f.call(sizes[0], operands, sizes + 1, 0, self.number(call.scale), self.entry.scratch)

    def choose(self, index: Value, step: Choose, number: int) -> None:
        branch = step.branches[number]
        if number == len(step.branches) - 1:
            self.steps(branch)
        else:
            self.f.either(index.eq(number), lambda: self.steps(branch), lambda: self.choose(index, step, number + 1))

    def share(self, step: ForEach) -> None:
        f, trips, chunk = self.f, self.number(step.trips), self.number(step.chunk)
        with f.repeat():
            first = self.pointer(step.cursor).atomic("add", chunk)
            with f.when(first >= trips):
                f.ret()
            with f.loop(first, (first + chunk).at_most(trips)) as counter:
                self.pointer(step.counter).store(counter)
                self.iteration(step.steps)
