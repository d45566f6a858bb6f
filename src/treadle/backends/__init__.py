"""The backends: `cpu` and `gpu` generate code, and `reference` runs NumPy as an oracle for them."""

from __future__ import annotations

from functools import cache
from typing import Literal

from treadle.runtime.backend import Backend


@cache
def load_backend(name: Literal["cpu", "gpu", "reference"]) -> Backend:
    """Create a backend. It is imported on first use, so that importing Treadle loads neither LLVM nor a driver."""
    if name == "cpu":
        from treadle.backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "gpu":
        from treadle.backends.gpu.backend import GpuBackend
        from treadle.backends.gpu.discovery import open_driver

        return GpuBackend(open_driver())
    from treadle.backends.reference import ReferenceBackend

    return ReferenceBackend()
