"""Safety against Python code that interrupts the library's: signal handlers, finalisers and debuggers.

Such code runs on the thread that it interrupts, so a lock cannot keep it out. It may use the library, and it
may raise. Shared state is therefore changed as a transaction: work out the writes while changing nothing, and
then make them `atomically`, unless what they were based on has changed.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, at 30 times the cost
import gc
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial
from itertools import chain, starmap
from typing import Any, TypeAlias

#: A function that is written in C and returns None, with its arguments: `(setattr, cell, "value", node)`.
Write: TypeAlias = tuple[Any, ...]

_SIGNALS = range(1, _signal.NSIG)

#: The collector's pauses, each with its thread. They may overlap, and the last to end restores these thresholds.
_pauses: set[tuple[object, int]] = set()
_thresholds: list[int] = []


def atomically(writes: Iterable[Write], unless: Iterable[object] = ()) -> bool:
    """Make all the writes, or none if an item of `unless` is true. Returns whether they were made.

    The interpreter runs handlers and switches threads only between bytecodes, and this is one call into C. So
    `unless` must be a lazy iterator of C functions, such as a `map`, and no write may free an object.
    """
    return not any(chain(unless, starmap(operator.call, writes)))


@contextmanager
def _intercepted(run: Callable[..., None]) -> Iterator[None]:
    """Each signal that has a handler of the user's calls `run(handler, number, frame)` instead."""
    handlers = map(_signal.getsignal, _SIGNALS) if threading.current_thread() is threading.main_thread() else ()
    wrappers = {
        number: partial(run, handler)
        for number, handler in zip(_SIGNALS, handlers)
        if callable(handler) and handler is not _signal.default_int_handler
    }
    try:
        for number, wrapper in wrappers.items():
            _signal.signal(number, wrapper)
        yield
    finally:
        for number, wrapper in wrappers.items():
            if _signal.getsignal(number) is wrapper:
                _signal.signal(number, wrapper.args[0])


def handlers_outside() -> AbstractContextManager[None]:
    """Signal handlers run in the context as it is now, and so are no part of a trace that they interrupt."""
    outside = copy_context()
    return _intercepted(lambda *call: outside.copy().run(*call))


@contextmanager
def handlers_postponed() -> Iterator[None]:
    """Signal handlers run when the block has ended. It is for short work that cannot be re-entered, as an import."""
    postponed: list[Callable[[], None]] = []
    run: Callable[[Callable[[], None]], None] = postponed.append
    try:
        with _intercepted(lambda handler, *arguments: run(partial(handler, *arguments))):
            yield
    finally:
        run = operator.call
        for handler in postponed:
            handler()


@contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector does not start by itself, and so runs no finaliser here. `gc.isenabled()` is unchanged."""
    pause = object(), threading.get_ident()
    try:
        _pauses.add(pause)
        if (thresholds := gc.get_threshold())[0]:
            _thresholds[:] = thresholds
            gc.set_threshold(0)
        yield
    finally:
        _end_pauses([pause])


def end_pauses_of_other_threads() -> None:
    """End the collector pauses of other threads. A forked child calls this, since it has no such threads."""
    if orphans := [pause for pause in _pauses if pause[1] != threading.get_ident()]:
        _end_pauses(orphans)


def _end_pauses(ended: list[tuple[object, int]]) -> None:
    _pauses.difference_update(ended)
    if (thresholds := _thresholds.copy()) and not gc.get_threshold()[0]:
        atomically([(gc.set_threshold, *thresholds), (_thresholds.clear,)], unless=map(len, [_pauses]))
