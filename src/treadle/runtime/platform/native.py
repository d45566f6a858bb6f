"""The system calls of generated code: mutexes, condition variables, the clock and yielding the core.

Each method emits its calls into `f`, a function that the CPU backend is building. Addresses are pointers to int64.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

from treadle.ir.dtypes import DType, int64

#: The backend's own values and pointers, whose classes lie in a layer above this one.
Value: TypeAlias = Any
Pointer: TypeAlias = Any

_SECOND, _MILLISECOND = 10**9, 10**6
_CLOCK_REALTIME, _CLOCK_MONOTONIC, _CLOCK_UPTIME_RAW = 0, 1, 8


class Function(Protocol):
    def external(self, name: str, returns: str, arguments: Sequence[Any], /) -> str: ...

    def array(self, dtype: DType, count: int, /) -> Pointer: ...


class System(ABC):
    #: Whether JITLink takes its object files.
    has_jit_link: ClassVar[bool] = True
    #: What an exported object file needs.
    libraries: ClassVar[str]

    @abstractmethod
    def initialize_mutex(self, f: Function, mutex: Pointer) -> None: ...

    @abstractmethod
    def initialize_condition(self, f: Function, condition: Pointer) -> None: ...

    @abstractmethod
    def lock(self, f: Function, mutex: Pointer) -> None: ...

    @abstractmethod
    def unlock(self, f: Function, mutex: Pointer) -> None: ...

    @abstractmethod
    def wake_all(self, f: Function, condition: Pointer) -> None: ...

    @abstractmethod
    def wait(self, f: Function, condition: Pointer, mutex: Pointer, nanoseconds: int | None = None) -> None:
        """Release the mutex, sleep until woken or for so long, and take it again. It may also wake for no reason."""

    @abstractmethod
    def yield_core(self, f: Function) -> None: ...

    @abstractmethod
    def now(self, f: Function) -> Value:
        """The time in nanoseconds, by the clock of `time.perf_counter_ns`."""

    @contextmanager
    def holding(self, f: Function, mutex: Pointer) -> Iterator[None]:
        self.lock(f, mutex)
        yield
        self.unlock(f, mutex)


def _call(f: Function, name: str, *arguments: Pointer | str) -> None:
    """Call a function whose result, if it has one, is of no use."""
    f.external(name, "void", arguments)


@dataclass(frozen=True)
class _Posix(System):
    clock: int
    libraries = "the C library and -lm"

    def initialize_mutex(self, f: Function, mutex: Pointer) -> None:
        _call(f, "pthread_mutex_init", mutex, "ptr null")

    def initialize_condition(self, f: Function, condition: Pointer) -> None:
        _call(f, "pthread_cond_init", condition, "ptr null")

    def lock(self, f: Function, mutex: Pointer) -> None:
        _call(f, "pthread_mutex_lock", mutex)

    def unlock(self, f: Function, mutex: Pointer) -> None:
        _call(f, "pthread_mutex_unlock", mutex)

    def wake_all(self, f: Function, condition: Pointer) -> None:
        _call(f, "pthread_cond_broadcast", condition)

    def wait(self, f: Function, condition: Pointer, mutex: Pointer, nanoseconds: int | None = None) -> None:
        if nanoseconds is None:
            _call(f, "pthread_cond_wait", condition, mutex)
            return
        deadline = _read_clock(f, _CLOCK_REALTIME)
        fraction = deadline[1] + nanoseconds
        deadline[0] += fraction // _SECOND
        deadline[1] = fraction % _SECOND
        _call(f, "pthread_cond_timedwait", condition, mutex, deadline)

    def yield_core(self, f: Function) -> None:
        _call(f, "sched_yield")

    def now(self, f: Function) -> Value:
        reading = _read_clock(f, self.clock)
        return reading[0] * _SECOND + reading[1]


def _read_clock(f: Function, clock: int) -> Pointer:
    """Read a clock into two words: seconds and nanoseconds."""
    reading = f.array(int64, 2)
    _call(f, "clock_gettime", f"i32 {clock}", reading)
    return reading


class _Windows(System):
    has_jit_link = False
    libraries = "the C runtime and kernel32"

    def initialize_mutex(self, f: Function, mutex: Pointer) -> None:
        _call(f, "InitializeSRWLock", mutex)

    def initialize_condition(self, f: Function, condition: Pointer) -> None:
        _call(f, "InitializeConditionVariable", condition)

    def lock(self, f: Function, mutex: Pointer) -> None:
        _call(f, "AcquireSRWLockExclusive", mutex)

    def unlock(self, f: Function, mutex: Pointer) -> None:
        _call(f, "ReleaseSRWLockExclusive", mutex)

    def wake_all(self, f: Function, condition: Pointer) -> None:
        _call(f, "WakeAllConditionVariable", condition)

    def wait(self, f: Function, condition: Pointer, mutex: Pointer, nanoseconds: int | None = None) -> None:
        milliseconds = -1 if nanoseconds is None else nanoseconds // _MILLISECOND
        _call(f, "SleepConditionVariableSRW", condition, mutex, f"i32 {milliseconds}", "i32 0")

    def yield_core(self, f: Function) -> None:
        _call(f, "SwitchToThread")

    def now(self, f: Function) -> Value:
        reading = f.array(int64, 2)
        _call(f, "QueryPerformanceCounter", reading)
        _call(f, "QueryPerformanceFrequency", reading + 1)
        ticks, frequency = reading[0], reading[1]
        return ticks // frequency * _SECOND + ticks % frequency * _SECOND // frequency


def system_of(triple: str) -> System:
    if "-windows-" in triple:
        return _Windows()
    return _Posix(_CLOCK_UPTIME_RAW if "-apple-" in triple else _CLOCK_MONOTONIC)
