"""From LLVM text to functions that can be called, by way of the disk cache."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from treadle.backends.cpu.llvm.target import Target
from treadle.ir.interrupts import collector_paused, handlers_postponed
from treadle.runtime.code_cache import CodeCache

#: The emitter writes good code, so these passes only put variables in registers and tidy the branches.
_PASSES = ("sroa", "simplify_cfg")
#: Level 0 can abort the process on masked AVX-512 loads.
_MACHINE = {"opt": 2, "reloc": "pic", "codemodel": "small"}

#: JITLink lays a library's code and constants side by side. The older linker maps them separately, and aborts the
#: process if large arrays have left them more than 2 GiB apart.
_ENGINE = {"use_jit_link": True, "suppress_errors": True}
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
    def __init__(self, target: Target, cache: CodeCache) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        if target.triple != llvm.get_process_triple():
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self.target = target
        self.cache = cache
        self.lock = threading.RLock()
        self.linked = 0
        self.compiled = 0  # how many of the linked modules missed the cache
        self._machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, **_MACHINE
        )
        self._engine = llvm.create_lljit_compiler(**_ENGINE)
        self._passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(self._passes, f"add_{name}_pass")()
        self._settings = repr((llvmlite.__version__, llvm.llvm_version_info, target, _PASSES, _MACHINE))

    def link(self, text: str, names: Sequence[str]) -> Library:
        key = f"{self._settings}\n{text}"
        # Code that ran in here and waited for the edges lock would deadlock with a thread that forks.
        with handlers_postponed(), collector_paused(), self.lock:
            code = self.cache.load(key)
            if code is None:
                code = self._machine.emit_object(self._optimized(text))
                self.compiled += 1
                self.cache.store(key, code)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in names:
                builder.export_symbol(name)
            number, self.linked = self.linked, self.linked + 1
            if number and number % _LIBRARIES_PER_ENGINE == 0:
                self._engine = llvm.create_lljit_compiler(**_ENGINE)
            engine = self._engine
            return Library(builder.link(engine, f"treadle{number}"), engine)

    def object_file(self, texts: Sequence[str], names: Collection[str]) -> bytes:
        """These modules as one object file, for another program to link. It exports only `names`."""
        with self.lock:
            module = self._optimized(*texts)
            for function in module.functions:
                if not function.is_declaration and function.name not in names:
                    function.linkage = "internal"
            return bytes(self._machine.emit_object(module))

    def shown(self, text: str, as_assembly: bool) -> str:
        """The optimised LLVM IR of this text, or its assembly, for people to read."""
        with self.lock:
            module = self._optimized(text)
            return str(self._machine.emit_assembly(module) if as_assembly else module)

    def _optimized(self, *texts: str) -> Any:
        # A context of its own, because one keeps every constant and type that it has ever seen.
        context = llvm.create_context()
        module = llvm.parse_assembly(texts[0], context)
        for text in texts[1:]:
            module.link_in(llvm.parse_assembly(text, context))
        module.triple = self.target.triple
        module.data_layout = str(self._machine.target_data)
        module.verify()
        # A builder cannot be used twice, and llvmlite never frees 1.5 kB of each.
        self._passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(2)))
        return module
