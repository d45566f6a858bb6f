"""The backends: `cpu` generates native code, and `reference` runs NumPy as an oracle for it."""

from __future__ import annotations

from functools import cache

from treadle.runtime.backend import Backend


@cache
def load_backend(name: str) -> Backend:
    """Imports on first use, so that importing Treadle does not load LLVM."""
    if name == "cpu":
        from treadle.backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "reference":
        from treadle.backends.reference import ReferenceBackend

        return ReferenceBackend()
    raise ValueError(f'TREADLE_BACKEND must be "cpu" or "reference", but it is "{name}".')
