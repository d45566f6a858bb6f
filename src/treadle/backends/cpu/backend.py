"""The CPU backend."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle.backends.cpu.assembly import Assembly
from treadle.backends.cpu.executable import CpuExecutable, Native
from treadle.backends.cpu.llvm.linker import Library, Linker
from treadle.backends.cpu.llvm.target import host_target
from treadle.backends.cpu.program_cache import ProgramCache
from treadle.backends.cpu.runtime.records import ENTRY, ENTRY_POINTS, MAX_THREADS
from treadle.backends.cpu.runtime.threads import CpuQueue, Runtime
from treadle.compiler.machine import Machine
from treadle.ir.graph.graph import Graph
from treadle.ir.interrupts import collector_paused
from treadle.ir.memo import Memo
from treadle.runtime.backend import Backend, Executable, Options, Queue
from treadle.runtime.code_cache import CodeCache, default_directory
from treadle.runtime.platform.host import cache_sizes
from treadle.runtime.platform.resources import usable_cores

if TYPE_CHECKING:
    from treadle.backends.cpu.code import Code
    from treadle.backends.cpu.compiler import Plan


def _default_threads() -> int:
    setting = os.environ.get("TREADLE_NUM_THREADS", "").strip()
    if not setting:
        return usable_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f'TREADLE_NUM_THREADS must be a positive integer, but it is "{setting}".')
    return int(setting)


class CpuBackend(Backend):
    def __init__(self) -> None:
        self.target, threads = host_target(), min(_default_threads(), MAX_THREADS)
        # Work is cut for every core, in case the user raises the count of threads later.
        self.machine = replace(self.target.machine(*cache_sizes()), threads=max(threads, usable_cores()))
        self.linker = Linker(self.target, CodeCache(default_directory()))
        self.programs = ProgramCache(self.linker.cache, self.linker.settings)
        self.runtime = Runtime(self._runtime_library(), threads, self.machine.scratch_bytes)
        #: The module, once a program has missed the cache.
        self._compiler: Any = None
        #: The name of the object code of recent stages, which spares writing their text again.
        self._names: Memo[Code, str] = Memo(4096)
        #: Equal prologues are the same object, so that programs share their results.
        self._packers = weakref.WeakValueDictionary[str, CpuExecutable]()

    def _runtime_library(self) -> Library:
        cache, exports, key = self.programs.cache, list(ENTRY_POINTS), self.programs.key("runtime")
        if key and (name := cache.load(key)) and (found := self.linker.found([name.decode()], exports)):
            return found[name.decode()]
        from treadle.backends.cpu.runtime.native_queue import runtime_module

        text = str(runtime_module(self.target))
        if key := self.programs.key("runtime"):
            cache.store(key, self.linker.name_of(text).encode())
        return self.linker.link(text, exports)

    def for_machine(self, machine: Machine) -> CpuBackend:
        """A backend that compiles as if for another machine, and shares this one's threads."""
        twin = copy.copy(self)
        twin.machine = machine
        return twin

    def load_compiler(self) -> None:
        if self._compiler is None:
            with self.linker.barrier.holding():
                self._compiler = import_module("treadle.backends.cpu.compiler")

    def plan(self, machine: Machine, graph: Graph, options: Options) -> Plan:
        assert machine.scratch_bytes <= self.runtime.scratch_bytes
        self.load_compiler()
        plan: Plan = self._compiler.CpuScheduler(machine).plan(graph, options)
        return plan

    def build(self, graph: Graph, options: Options) -> Executable:
        machine, meters = self.machine, {}  # which `set_num_threads` may replace meanwhile
        with collector_paused():  # the passes make many objects, and hardly a cycle
            entry = self.programs.entry(graph, options, machine)
            assembly = entry.load() if entry else None
            names = set(_functions(assembly)) if assembly else set()
            libraries = self.linker.found(names, [ENTRY])
            if assembly is None or len(libraries) < len(names):
                plan = self.plan(machine, graph, options)
                (assembly, libraries), meters = self._built(plan), plan.meters
                if entry and plan.is_all_ours:
                    entry.store(assembly)
                del plan
            executable = self._linked(assembly, options, libraries)
        executable.plan, executable.meters = partial(self.plan, machine, graph, replace(options, profiler=None)), meters
        return executable

    def _built(self, plan: Plan) -> tuple[Assembly, dict[str, Library]]:
        names, texts = {code: self._names.get(code, "") for code in plan.codes}, {}
        libraries = self.linker.found(filter(None, names.values()), [ENTRY])
        for code in [code for code, name in names.items() if name not in libraries]:
            text = self._compiler.text_of(code, self.target)
            names[code] = self._names.store(code, self.linker.name_of(text))
            texts[names[code]] = text
        return plan.assembly(names), libraries | self.linker.built(texts, [ENTRY], self.runtime.threads)

    def _linked(self, assembly: Assembly, options: Options, libraries: Mapping[str, Library]) -> CpuExecutable:
        native = Native(self.runtime.fill, self.runtime.instant, self.linker, self.machine.dispatch_cycles)
        executable, packers = CpuExecutable(assembly, options, libraries, native), []
        for packer in assembly.packers:
            made = self._linked(packer, Options(specialize=False), libraries)
            packers.append(self._packers.setdefault(repr((packer.image, packer.functions)), made))
        executable.prologues = [(position, packers[number]) for position, number in assembly.prologues]
        return executable

    def new_queue(self) -> Queue:
        return CpuQueue(self.runtime)

    def set_num_threads(self, count: int) -> None:
        self.runtime.stop_helpers()
        self.runtime.threads = min(count, MAX_THREADS)
        self.machine = replace(self.machine, threads=max(self.runtime.threads, usable_cores()))

    def pause(self) -> None:
        self.linker.barrier.close()
        for worker in list(self.runtime.workers):
            worker.stop()
        self.runtime.stop_helpers()

    def resume(self, *, in_child: bool) -> None:
        if in_child:
            self.runtime.reset()
        self.linker.barrier.open()


def _functions(assembly: Assembly) -> Iterator[str]:
    yield from assembly.functions
    for packer in assembly.packers:
        yield from _functions(packer)
