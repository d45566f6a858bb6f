"""The linked code of stages, kept for the next program that needs it."""

from __future__ import annotations

from treadle.backends.cpu.code import ENTRY, Code, module_for
from treadle.backends.cpu.llvm.linker import Library, Linker
from treadle.ir.memo import Memo


class Libraries:
    def __init__(self, linker: Linker) -> None:
        self._linker = linker
        # Each library takes a few memory maps, of which a process may have only so many.
        self._recent: Memo[Code, Library] = Memo(2048)

    def _text(self, code: Code) -> str:
        return str(module_for(code, self._linker.target))

    def get(self, code: Code) -> Library:
        return self._recent.get(code) or self._recent.store(code, self._linker.link(self._text(code), [ENTRY]))

    def shown(self, code: Code, *, as_assembly: bool) -> str:
        return self._linker.shown(self._text(code), as_assembly)
