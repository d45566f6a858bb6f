"""`debug_nans` and `disable_jit`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

from treadle.core.streams import cpu, stream
from treadle.ir.scope import is_being_staged
from treadle.runtime.stream import Stream

jit_is_off: ContextVar[bool] = ContextVar("treadle_jit_is_off", default=False)


@contextmanager
def disable_jit() -> Iterator[None]:
    """A block in which jitted functions and control flow run in Python, on values that a debugger can show."""
    outer = jit_is_off.get()
    try:
        jit_is_off.set(True)
        yield
    finally:
        jit_is_off.set(outer)


def runs_in_python() -> bool:
    """Whether control flow should. Under `vmap` it has no values to go by."""
    return jit_is_off.get() and not is_being_staged()


def debug_nans() -> AbstractContextManager[None]:
    """A block whose work raises `FloatingPointError` if a result has a new NaN, naming the op that first made it.

    The work runs on NumPy, an op at a time. As with any error, it is raised when the work is awaited.
    """
    return stream(_watchful_stream())


@cache
def _watchful_stream() -> Stream:
    from treadle.backends.nan_watch import NanWatchingBackend

    return Stream(cpu, NanWatchingBackend())
