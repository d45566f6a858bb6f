"""Compiling without the edges lock, so that other threads go on evaluating.

Code that holds the lock and lacks an executable raises `Uncompiled`. That unwinds to `with_edges_lock`, which
releases the lock, compiles and starts again. Nothing that was read from the graph outlives the release.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from treadle.ir.graph.node import edges_lock, holds_edges_lock
from treadle.ir.interrupts import handlers_outside
from treadle.ir.memo import Memo
from treadle.runtime.notice import notice_if_slow
from treadle.runtime.state import runtime

A = TypeVar("A")
T = TypeVar("T")


class Compilation(Generic[T]):
    """The work that fills `cache[key]`. `compile` may use closed graphs, but no node that a user can evaluate."""

    def __init__(self, cache: Memo[Any, T], key: Hashable, compile: Callable[[], T]) -> None:
        self._cache, self._key, self._compile = cache, key, compile
        self._entry = id(cache), key
        self._running: Any = threading.RLock()

    @property
    def has_begun(self) -> bool:
        """Whether some thread is already compiling this entry."""
        return self._entry in runtime.compilations

    def run(self) -> T:
        """Compile, or wait for a thread that is already compiling this entry."""
        while (found := self._cache.get(self._key)) is None:
            with self._running:
                may_wait = not (holds_edges_lock() or _is_compiling())  # or the other thread may be waiting for this
                try:
                    first = runtime.compilations.setdefault(self._entry, self)
                    if first is self or not may_wait:
                        with handlers_outside(), notice_if_slow():
                            return self._cache.get(self._key) or self._cache.store(self._key, self._compile())
                finally:
                    self._withdraw()
            with first._running:
                first._withdraw()  # in case an interrupt kept it from doing so
        return found

    def _withdraw(self) -> None:
        if runtime.compilations.get(self._entry) is self:
            runtime.compilations.pop(self._entry, None)

    def demand(self) -> T:
        """Ask `with_edges_lock` to release the lock and `run` this. A step calls it on a cache miss."""
        raise Uncompiled(self)


class Uncompiled(Exception):
    def __init__(self, compilation: Compilation[Any]) -> None:
        self.compilation = compilation


def _is_compiling() -> bool:
    """Whether this thread is compiling, as it may be when a signal handler or a finaliser has interrupted it."""
    return any(compilation._running._is_owned() for compilation in list(runtime.compilations.values()))


def with_edges_lock(step: Callable[[A], object], argument: A) -> None:
    """Call `step(argument)` with the lock held, and again after each compilation that it demands."""
    while True:
        try:
            with edges_lock:
                step(argument)
            return
        except Uncompiled as uncompiled:
            compilation = uncompiled.compilation
        compilation.run()  # outside the handler, whose traceback holds nodes and so would spoil their counts
