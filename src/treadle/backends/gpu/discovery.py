"""Finding the device that `td.gpu` stands for."""

from __future__ import annotations

import os
from importlib.util import find_spec

from treadle.backends.gpu.driver import Driver
from treadle.ir.errors import UnavailableError

_CHOICES = {"": ("cuda", "opencl"), "cuda": ("cuda",), "opencl": ("opencl",), "opencl:cpu": ("opencl:cpu",)}


def open_driver() -> Driver:
    setting, reasons = os.environ.get("TREADLE_GPU", "").strip(), []
    if setting not in _CHOICES:
        raise ValueError(f'TREADLE_GPU must be "cuda", "opencl" or "opencl:cpu", but it is "{setting}".')
    for choice in _CHOICES[setting]:
        try:
            return _opened(choice)
        except (UnavailableError, ImportError) as error:
            reasons.append(f"{'CUDA' if choice == 'cuda' else 'OpenCL'}: {error}")
    raise UnavailableError("\n  ".join(["td.gpu is not available.", *reasons]))


def _opened(choice: str) -> Driver:
    package, extra = ("cupy", "cuda") if choice == "cuda" else ("pyopencl", "opencl")
    if find_spec(package) is None:
        raise UnavailableError(f'{package} is not installed. Install it with: pip install "treadle[{extra}]"')
    if choice == "cuda":
        from treadle.backends.gpu.cuda import CudaDriver

        return CudaDriver()
    from treadle.backends.gpu.opencl import OpenClDriver

    return OpenClDriver(on_cpu=choice == "opencl:cpu")
