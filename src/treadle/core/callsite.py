"""What a calling frame is doing, read from its bytecode. Only warnings depend on this, and never a result."""

from __future__ import annotations

import dis
import inspect
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class _Site(NamedTuple):
    opname: str
    next_opname: str
    #: For a call of `a.b.c(...)`, those three names.
    callee_names: tuple[str, ...]


@lru_cache(1024)
def _site(code: CodeType, offset: int) -> _Site:
    instructions = list(dis.get_instructions(code))
    position = sum(instruction.offset <= offset for instruction in instructions) - 1
    while instructions[position].opname in ("PRECALL", "EXTENDED_ARG"):  # Python 3.11 may call from the PRECALL
        position += 1
    opname, next_opname = (instruction.opname for instruction in instructions[position : position + 2])
    return _Site(opname, next_opname, _callee_names(instructions[: position + 1]) if opname in _CALLS else ())


def _callee_names(instructions: list[dis.Instruction]) -> tuple[str, ...]:
    """For the call that ends these instructions. It begins where the stack was one lower than it leaves it."""
    start, effect = len(instructions), 0
    while effect < 1:
        start -= 1
        instruction = instructions[start]
        if start < 0 or instruction.opcode in dis.hasjrel:
            return ()
        effect += dis.stack_effect(instruction.opcode, instruction.arg)
    variable, *rest = (step for step in instructions[start:] if step.opname not in ("PUSH_NULL", "EXTENDED_ARG"))
    if not variable.opname.startswith(_VARIABLE_LOADS):
        return ()
    return variable.argval, *(step.argval for step in takewhile(lambda step: step.opname in _ATTRIBUTE_LOADS, rest))


def callee(frame: FrameType) -> Any:
    """The function that a frame is calling, or None unless it is written as a dotted name."""
    names = _site(frame.f_code, frame.f_lasti).callee_names
    if not names:
        return None
    scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
    value = next((scope[names[0]] for scope in scopes if names[0] in scope), None)
    for name in names[1:]:
        value = inspect.getattr_static(value, name, None)
    return value if callable(value) else None


def is_assignment(frame: FrameType) -> bool:
    """Whether a frame is at the statement `target[index] = value`."""
    return _site(frame.f_code, frame.f_lasti).opname in ("STORE_SUBSCR", "STORE_SLICE")


def discards_result(frame: FrameType) -> bool:
    """Whether a frame's call is a statement of its own."""
    site = _site(frame.f_code, frame.f_lasti)
    return site.opname in _CALLS and site.next_opname == "POP_TOP"


def final_receiver(frame: FrameType) -> FrameType:
    """The frame that gets the result of this frame's call, after any that only return it."""
    while _site(frame.f_code, frame.f_lasti).next_opname == "RETURN_VALUE" and (caller := frame.f_back):
        if getattr(callee(caller), "__code__", None) is not frame.f_code:
            break  # a function in C, such as `map`, may stand between the two
        frame = caller
    return frame
