"""`treadle info`."""

from __future__ import annotations

import platform

import numpy as np

import treadle
from treadle.core.streams import cpu, gpu, is_available
from treadle.runtime.code_cache import DEFAULT_LIMIT, default_directory
from treadle.runtime.platform.resources import usable_cores, usable_memory


def info() -> None:
    """Show the processor's features, the threads, the devices and the code cache."""
    from treadle.backends.cpu.backend import CpuBackend  # which loads LLVM

    backend = CpuBackend()
    target = backend.target
    features = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
    rows = {
        "treadle": f"{treadle.__version__}, with Python {platform.python_version()} and NumPy {np.__version__}",
        "cpu": f"{target.cpu} ({target.triple}), {target.vector_registers} vectors of {8 * target.vector_bytes} bits",
        "features": " ".join(features) or f"those of {target.cpu}",
        "threads": f"{backend.runtime.threads}, on {usable_cores()} usable cores",
        "memory": f"{usable_memory() / 2**30:.1f} GiB usable",
        "devices": ", ".join(str(device) for device in (cpu, gpu) if is_available(device)),
        "cache": _cache(),
    }
    for name, value in rows.items():
        print(f"{name:9} {value}")


def _cache() -> str:
    directory = default_directory()
    if directory is None:
        return "none"
    sizes = [entry.stat().st_size for entry in directory.glob("*.code")]
    used = f"{len(sizes):,} entries, {sum(sizes) / 2**20:.1f} of {DEFAULT_LIMIT >> 20} MiB"
    return f"{directory}, {used}. To clear it, delete the .code files there, at any time."
