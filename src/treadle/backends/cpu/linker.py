"""From LLVM text to functions that can be called, by way of the disk cache."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from treadle.backends.cpu.target import Target
from treadle.runtime.code_cache import CodeCache

#: The emitter writes good code, so these passes only put variables in registers and tidy the branches.
_PASSES = ("sroa", "simplify_cfg")
#: Level 0 can abort the process on masked AVX-512 loads.
_MACHINE = {"opt": 2, "reloc": "pic", "codemodel": "small"}

_numbers = itertools.count()


@cache
def _engine() -> Any:
    """One for the process, since it must outlive every library."""
    return llvm.create_lljit_compiler(suppress_errors=True)


class Library:
    """Linked code, which is unloaded when this object goes."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker

    def address(self, name: str) -> int:
        return int(self._tracker[name])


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
        self.compiled = 0  # of those linked, the ones that the cache lacked
        self._machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, **_MACHINE
        )
        self._settings = repr((llvmlite.__version__, llvm.llvm_version_info, target, _PASSES, _MACHINE))

    def link(self, text: str, names: Sequence[str]) -> Library:
        key = f"{self._settings}\n{text}"
        with self.lock:
            code = self.cache.load(key)
            if code is None:
                code = self._machine.emit_object(self._optimized(text))
                self.compiled += 1
                self.cache.store(key, code)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in names:
                builder.export_symbol(name)
            self.linked += 1
            return Library(builder.link(_engine(), f"treadle{next(_numbers)}"))

    def object_file(self, texts: Sequence[str], names: Collection[str]) -> bytes:
        """These modules as one, for another program to link. It shows no symbols but `names`."""
        with self.lock:
            module = self._optimized(*texts)
            for function in module.functions:
                if not function.is_declaration and function.name not in names:
                    function.linkage = "internal"
            return bytes(self._machine.emit_object(module))

    def shown(self, text: str, as_assembly: bool) -> str:
        """What is compiled of this text, for people to read."""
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
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(2)))
        return module
