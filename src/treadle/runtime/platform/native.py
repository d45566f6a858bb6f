"""The system calls of generated code: mutexes, condition variables, the clock and yielding the core.

Each function emits its calls into `f`, a function that the CPU backend is building. Addresses are pointers to int64.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

from treadle.ir.dtypes import DType, int64

#: The backend's own values and pointers, whose classes lie in a layer above this one.
Value: TypeAlias = Any
Pointer: TypeAlias = Any

_SECOND = 10**9


class Function(Protocol):
    def external(self, name: str, returns: str, arguments: Sequence[Any], /) -> str: ...

    def array(self, dtype: DType, count: int, /) -> Pointer: ...


def _call(f: Function, name: str, *arguments: Pointer | str) -> None:
    f.external(name, "i32", arguments)


def initialize_mutex(f: Function, mutex: Pointer) -> None:
    _call(f, "pthread_mutex_init", mutex, "ptr null")


def initialize_condition(f: Function, condition: Pointer) -> None:
    _call(f, "pthread_cond_init", condition, "ptr null")


@contextmanager
def holding(f: Function, mutex: Pointer) -> Iterator[None]:
    _call(f, "pthread_mutex_lock", mutex)
    yield
    _call(f, "pthread_mutex_unlock", mutex)


def wake_all(f: Function, condition: Pointer) -> None:
    _call(f, "pthread_cond_broadcast", condition)


def wait(f: Function, condition: Pointer, mutex: Pointer) -> None:
    """Release the mutex, sleep until woken, and take it again. It may also wake for no reason."""
    _call(f, "pthread_cond_wait", condition, mutex)


def wait_at_most(f: Function, condition: Pointer, mutex: Pointer, nanoseconds: int) -> None:
    deadline = _read_clock(f, time.CLOCK_REALTIME)
    fraction = deadline[1] + nanoseconds
    deadline[0] += fraction // _SECOND
    deadline[1] = fraction % _SECOND
    _call(f, "pthread_cond_timedwait", condition, mutex, deadline)


def yield_core(f: Function) -> None:
    _call(f, "sched_yield")


def now(f: Function) -> Value:
    """The time in nanoseconds, by the clock of `time.monotonic_ns`."""
    reading = _read_clock(f, time.CLOCK_MONOTONIC)
    return reading[0] * _SECOND + reading[1]


def _read_clock(f: Function, clock: int) -> Pointer:
    """Read a clock into two words: seconds and nanoseconds."""
    reading = f.array(int64, 2)
    _call(f, "clock_gettime", f"i32 {clock}", reading)
    return reading
