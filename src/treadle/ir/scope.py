"""Where a node comes from: its name, its stream, the trace it was recorded in and the user's line."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from treadle.ir.dtypes import DType
    from treadle.ir.trace import Trace

#: A code object and an instruction offset. Turning that into a line is slow, so it is done on demand.
Source: TypeAlias = tuple[CodeType, int]

#: The segment of an op's name that marks work which is done again to save memory.
RECOMPUTED = "recomputed"

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: This module is among the first to be imported.
IMPORTED_AT = time.time_ns()


class Autocast(NamedTuple):
    """An `autocast` block: its dtype, or None if it switches autocast off, and the scope in which it was entered."""

    dtype: DType | None
    outer: Scope


class DTypeBlock(NamedTuple):
    """A `default_dtype` block: its dtype, and the scope in which it was entered."""

    dtype: DType
    outer: Scope


@dataclass(slots=True, eq=False)
class Scope:
    """What new nodes inherit. A scope never changes once it is in use."""

    names: tuple[str, ...] = ()
    stream: Any = None
    trace: Trace | None = None
    #: Set by rewrites, so that a derived node points at the line of the node it came from.
    source: Source | None = None
    #: Set by rewrites while they build a graph.
    is_closed: bool = False
    #: The innermost block. Rewrites make their scopes without it, so derivatives and decompositions are not narrowed.
    autocast: Autocast | None = None
    #: The innermost block. Every trace is one, so that no other thread can change the default in the middle of it.
    default_dtype: DTypeBlock | None = None

    def named(self, name: str) -> Scope:
        names = (*self.names, name)
        return Scope(names, self.stream, self.trace, self.source, self.is_closed, self.autocast, self.default_dtype)


ROOT = Scope()
current: ContextVar[Scope] = ContextVar("treadle_scope", default=ROOT)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    outer = current.get()
    try:
        current.set(scope)
        yield
    finally:
        current.set(outer)


def closed_scope() -> Scope:
    return Scope(source=current.get().source, is_closed=True)


def is_being_staged() -> bool:
    """Whether what is recorded now will become part of a graph, instead of being evaluated as it is."""
    scope = current.get()
    return scope.is_closed or (scope.trace is not None and scope.trace.staging is not None)


def user_source(depth: int = 2) -> Source:
    """The innermost call outside this package, looking from `depth` frames up."""
    frame: FrameType = sys._getframe(depth)
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def line_of(source: Source) -> int:
    code, offset = source
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None) or code.co_firstlineno


def format_source(source: Source) -> str:
    return f"{source[0].co_filename}:{line_of(source)}"


def format_place(source: Source, names: tuple[str, ...]) -> str:
    """The tail of an error message, such as `  (model.py:41, in jit(step)/encoder)`."""
    inside = f", in {'/'.join(names)}" if names else ""
    return f"  ({os.path.basename(format_source(source))}{inside})"


def here() -> str:
    """The tail for an error in what is being recorded now."""
    scope = current.get()
    return format_place(scope.source or user_source(), scope.names)


def transformed(names: tuple[str, ...], transform: str) -> tuple[str, ...]:
    """Names as a transform shows them: `jit(f)/block` under `jvp` is `jit(jvp(f))/block`."""
    if not names or not transform:
        return names
    first = names[0]
    inner = f"jit({transform}({first[4:-1]}))" if first.startswith("jit(") else f"{transform}({first})"
    return (inner, *names[1:])
