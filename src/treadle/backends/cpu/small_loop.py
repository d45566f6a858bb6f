"""A whole loop over small tensors as one function, since calling each stage would cost more than it does."""

from __future__ import annotations

from typing import NamedTuple

from treadle.backends.cpu.emitter import Module
from treadle.backends.cpu.nest_code import NestCode
from treadle.backends.cpu.nest_emitter import NestEmitter
from treadle.backends.cpu.values import Pointer
from treadle.ir.dtypes import DType, bool_, int64

#: An operand's position, and a byte offset from it.
Address = tuple[int, int]


class Step(NamedTuple):
    code: NestCode
    addresses: tuple[Address, ...]  # of its accesses, and then of its fault if it has one
    first_parameter: int


class LoopCode(NamedTuple):
    steps: tuple[Step, ...]
    operands: int
    running: Address
    cancelled: Address | None


def loop_module(code: LoopCode) -> Module:
    """A module with a `stage` like a nest's, which ignores its range of rows."""
    module = Module()
    f = module.function("stage", 5)
    operands, sizes = (parameter.pointer(int64) for parameter in f.parameters[:2])
    bases = [operands[position].pointer(bool_) for position in range(code.operands)]

    def pointer(address: Address, dtype: DType) -> Pointer:
        return Pointer(f, (bases[address[0]] + address[1]).name, dtype)

    emitters = []
    for step in code.steps:
        pointers = [pointer(address, dtype) for address, (dtype, _) in zip(step.addresses, step.code.accesses)]
        fault = pointer(step.addresses[-1], int64) if len(step.addresses) > len(pointers) else None
        emitters.append(NestEmitter(f, step.code, pointers, sizes + step.first_parameter, fault))
    with f.repeat(pointer(code.running, bool_).load):
        for emitter in emitters:
            emitter.emit_whole()
            if emitter.fault is not None:
                with f.when(emitter.fault[0].ne(0), rarely=True):
                    f.give(1)
        if code.cancelled is not None:
            with f.when(pointer(code.cancelled, int64).atomic_load().ne(0), rarely=True):
                f.give()
    return module
