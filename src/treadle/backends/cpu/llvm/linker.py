"""From LLVM text to functions that can be called, by way of the disk cache."""

from __future__ import annotations

import hashlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import llvmlite.binding as llvm

from treadle.backends.cpu.llvm.generator import Generator, settings_of
from treadle.backends.cpu.llvm.target import Target
from treadle.ir.memo import Memo
from treadle.runtime.background import started
from treadle.runtime.code_cache import CodeCache
from treadle.runtime.fork_barrier import ForkBarrier

#: An engine keeps some kilobytes for each library that it has ever held, so it is replaced after this many.
_LIBRARIES_PER_ENGINE = 256


class Library:
    """Linked code, which is unloaded when this object goes."""

    def __init__(self, tracker: Any, engine: Any) -> None:
        self._tracker = tracker
        # The engine must outlive the code, though the garbage collector takes a cycle apart in any order.
        weakref.finalize(self, _unload, tracker, engine).atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])


def _unload(tracker: Any, engine: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    if not is_finalizing():  # by when llvmlite may be gone, and so may this module's names
        tracker.close()


class Linker:
    """No thread waits for another's compilation, and a fork waits for the modules that are in hand."""

    def __init__(self, target: Target, cache: CodeCache) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.target, self.cache, self.settings = target, cache, settings_of(target)
        self.barrier = ForkBarrier()
        self.linked = 0
        self.compiled = 0  # how many modules have missed the cache
        self._engine, self._linking = self._new_engine(), threading.RLock()
        self._idle: list[Generator] = []
        # Each library takes a few memory maps, of which a process may have only so many.
        self._recent: Memo[str, Library] = Memo(2048)

    def _new_engine(self) -> Any:
        """JITLink lays a library's code and constants side by side, so that short addresses always reach."""
        return llvm.create_lljit_compiler(use_jit_link=self.target.system.has_jit_link, suppress_errors=True)

    def name_of(self, text: str) -> str:
        """The name of a module's object code."""
        return hashlib.sha256(f"{self.settings}\n{text}".encode()).hexdigest()

    def link(self, text: str, exports: Sequence[str]) -> Library:
        (library,) = self.built({self.name_of(text): text}, exports).values()
        return library

    def found(self, names: Iterable[str], exports: Sequence[str]) -> dict[str, Library]:
        """Those of the named libraries that are linked, or whose object code is in the cache."""
        libraries = {name: self._recent.get(name) for name in names}
        codes = {name: self.cache.load(name) for name, library in libraries.items() if library is None}
        libraries |= self._linked({name: code for name, code in codes.items() if code}, exports)
        return {name: library for name, library in libraries.items() if library}

    def built(self, texts: Mapping[str, str], exports: Sequence[str], threads: int = 1) -> dict[str, Library]:
        """The libraries of these modules, by name. Those that are new are compiled on as many threads."""
        libraries, codes = self.found(texts, exports), dict[str, bytes]()
        new = sorted(texts.keys() - libraries.keys(), key=lambda name: -len(texts[name]))
        queue = iter(new)  # which the threads share

        def compile(name: str) -> None:
            with self._generator() as generator:
                codes[name] = generator.object_code([texts[name]])
                self.cache.store(name, codes[name])

        def work() -> None:
            with suppress(Exception):  # which is met again below
                for name in queue:
                    compile(name)

        helpers: list[threading.Thread] = []
        try:
            helpers += filter(None, (started(work, "treadle-llvm") for _ in range(1, min(threads, len(new)))))
            for name in queue:
                compile(name)
        finally:
            list(queue)  # after an interrupt, the helpers begin no more
            for helper in helpers:
                helper.join()
        for name in set(new) - codes.keys():  # in a forked child too, which has no helpers
            compile(name)
        self.compiled += len(new)
        return libraries | self._linked(codes, exports)

    def _linked(self, codes: Mapping[str, bytes], exports: Sequence[str]) -> dict[str, Library]:
        libraries: dict[str, Library] = {}
        if not codes:
            return libraries
        with self.barrier.holding():
            for name, code in codes.items():
                builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
                for export in exports:
                    builder.export_symbol(export)
                with self._linking:
                    number, self.linked = self.linked, self.linked + 1
                    if number and number % _LIBRARIES_PER_ENGINE == 0:
                        self._engine = self._new_engine()
                    engine = self._engine
                libraries[name] = self._recent.store(name, Library(builder.link(engine, f"treadle{number}"), engine))
        return libraries

    @contextmanager
    def _generator(self) -> Iterator[Generator]:
        with self.barrier.holding():
            try:
                generator = self._idle.pop()
            except IndexError:
                generator = Generator(self.target, is_far=not self.target.system.has_jit_link)
            yield generator
            self._idle.append(generator)

    def shown(self, text: str, as_assembly: bool) -> str:
        with self._generator() as generator:
            return generator.shown(text, as_assembly)
