"""LLVM's code generator, for one thread at a time. Several can run at once."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from treadle.backends.cpu.llvm.target import Target

#: The emitter writes good code, so these passes only put variables in registers and tidy the branches.
_PASSES = ("sroa", "simplify_cfg")
#: Level 0 can abort the process on masked AVX-512 loads.
_MACHINE = {"opt": 2, "reloc": "pic", "codemodel": "small"}
#: Without JITLink, a library's code and constants are mapped separately, and large arrays can leave them more than
#: 2 GiB apart. These settings give the large code model, whose addresses reach that far, in ELF objects.
_FAR_MACHINE = _MACHINE | {"reloc": "default", "codemodel": "jitdefault"}

#: llvmlite makes every call under one lock. This one takes nearly all the time, and needs none, since each module has
#: its own context and each generator its own machine.
_emit = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", ffi.lib.LLVMPY_TargetMachineEmitToMemory)


def settings_of(target: Target) -> str:
    """All that object code depends on, beside its text."""
    return repr((llvmlite.__version__, llvm.llvm_version_info, target, _PASSES, _MACHINE, _FAR_MACHINE))


class Generator:
    def __init__(self, target: Target, *, is_far: bool = False) -> None:
        if target.triple != llvm.get_process_triple():
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self._triple = target.triple
        self._machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, **(_FAR_MACHINE if is_far else _MACHINE)
        )
        self._layout = str(self._machine.target_data)
        self._passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(self._passes, f"add_{name}_pass")()

    def object_code(self, texts: Sequence[str], exported: Collection[str] | None = None) -> bytes:
        """These modules as one object file. If names are `exported`, the other functions are hidden."""
        module = self._optimized(*texts)
        for function in () if exported is None else module.functions:
            if not function.is_declaration and function.name not in (exported or ()):
                function.linkage = "internal"
        with ffi.OutputString() as error:
            if not (buffer := _emit(self._machine, module, True, error)):
                raise RuntimeError(str(error))
        try:
            return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        finally:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)

    def shown(self, text: str, as_assembly: bool) -> str:
        """The optimised LLVM IR of this text, or its assembly, for people to read."""
        module = self._optimized(text)
        return str(self._machine.emit_assembly(module) if as_assembly else module)

    def _optimized(self, *texts: str) -> Any:
        # A context of its own, because one keeps every constant and type that it has ever seen.
        context = llvm.create_context()
        module = llvm.parse_assembly(texts[0], context)
        for text in texts[1:]:
            module.link_in(llvm.parse_assembly(text, context))
        module.triple, module.data_layout = self._triple, self._layout
        module.verify()
        # A builder cannot be used twice, and llvmlite never frees 1.5 kB of each.
        self._passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(2)))
        return module
