"""The driver for CUDA, through CuPy. `compiled` needs no card, and is the only part that runs without one."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, nvrtc, runtime

from treadle.backends.gpu import dialects
from treadle.backends.gpu.blas import BlasCall
from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.driver import Address, Commands, Driver
from treadle.ir.dtypes import float32
from treadle.ir.errors import UnavailableError
from treadle.ir.graph.node import NDArray
from treadle.runtime.code_cache import CodeCache, default_directory

#: The out-of-memory status of both the runtime and the driver.
_OUT_OF_MEMORY = 2
#: What cuBLAS says on a full card: that it is not initialised, if it cannot make a handle, or that allocation failed.
_BLAS_OUT_OF_MEMORY = 1, 3
_OPTIONS = ("--fmad=false", "--disable-warnings")
#: A wait polls for this long before it sleeps, since waking takes longer than many kernels do.
_POLLING_SECONDS = 1e-4


def compiled(text: str, capability: str) -> bytes:
    """Machine code for a compute capability such as "90". CuPy's own way to compile would flush subnormals."""
    program = nvrtc.createProgram(text, "treadle.cu", (), ())
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture=sm_{capability}", *_OPTIONS])
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC failed with {error}:\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _cublas() -> Any:
    """CuPy's cuBLAS module, or None if the library is not installed."""
    try:
        from cupy.cuda import cublas
    except ImportError:
        return None
    return cublas


@contextmanager
def _making() -> Iterator[None]:
    """Make device 0 current, since another library may have changed it, and turn exhaustion into `MemoryError`."""
    try:
        with cupy.cuda.Device(0):
            yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(f"The GPU has too little memory: {error}") from None


def _wait_for(event: Any) -> None:
    deadline = time.perf_counter() + _POLLING_SECONDS
    while not event.done and time.perf_counter() < deadline:
        pass
    event.synchronize()


class CudaDriver(Driver):
    """The driver for the first device in `CUDA_VISIBLE_DEVICES`, which is current on a stream's thread."""

    prelude = dialects.CUDA
    error = runtime.CUDARuntimeError

    def __init__(self) -> None:
        try:
            properties, self._version = runtime.getDeviceProperties(0), nvrtc.getVersion()
        except RuntimeError as error:
            raise UnavailableError(f"{error}. It needs a card, and a driver for CUDA 13.") from None
        self.description = f"{properties['name'].decode()} (CUDA)"
        self._capability = f"{properties['major']}{properties['minor']}"
        if int(self._capability) not in nvrtc.getSupportedArchs():
            raise UnavailableError(f"this NVRTC cannot compile for {self.description}, which is sm_{self._capability}.")
        self.units = properties["multiProcessorCount"]
        self.threads = self.units * properties["maxThreadsPerMultiProcessor"]
        self.memory_bytes = self.largest_allocation = properties["totalGlobalMem"]
        self.has_blas = _cublas() is not None
        self.transfers = self.new_commands()
        self._cache = CodeCache(default_directory())

    def new_commands(self) -> Commands:
        with _making():
            return _CudaCommands()

    def build(self, text: str, names: Sequence[str]) -> list[Any]:
        key = f"NVRTC {self._version} {self._capability} {_OPTIONS}\n{text}"
        if (code := self._cache.load(key)) is None:
            self._cache.store(key, code := compiled(text, self._capability))
        with _making():
            module = cupy.cuda.Module()
            module.load(code)
            return [module.get_function(name) for name in names]  # each of which keeps the module loaded

    def allocate(self, nbytes: int) -> Any:
        with _making():
            return cupy.cuda.Memory(nbytes)

    def has_happened(self, event: Any) -> bool:
        return bool(event.done)

    def wait_for(self, event: Any) -> None:
        _wait_for(event)

    def nanoseconds_between(self, first: Any, second: Any) -> int:
        return int(cupy.cuda.get_elapsed_time(first, second) * 1e6)


class _CudaCommands(Commands):
    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def launch(self, function: Any, groups: int, tables: Any, first_word: int, memories: Sequence[Any]) -> None:
        words = (tables.ptr, first_word, *(memory.ptr for memory in memories))
        function((groups,), (GROUP,), tuple(map(np.uint64, words)), stream=self._stream)

    def multiply(self, gemm: BlasCall, result: Address, first: Address, second: Address) -> None:
        cublas, factors = _cublas(), np.array([1, 0], gemm.dtype)
        routine = cublas.sgemmStridedBatched if gemm.dtype is float32 else cublas.dgemmStridedBatched
        ops = [cublas.CUBLAS_OP_T if x.is_transposed else cublas.CUBLAS_OP_N for x in (gemm.first, gemm.second)]
        a, b = ((_pointer(at), x.leading, x.batch_stride) for at, x in ((first, gemm.first), (second, gemm.second)))
        c = _pointer(result), gemm.m, gemm.m * gemm.n
        one, zero = factors.ctypes.data, factors[1:].ctypes.data
        try:
            with self._stream:  # CuPy gives the thread's handle the thread's current stream
                handle = cupy.cuda.get_cublas_handle()
                routine(handle, *ops, gemm.m, gemm.n, gemm.k, one, *a, *b, zero, *c, gemm.batches)
        except cublas.CUBLASError as error:
            if error.status not in _BLAS_OUT_OF_MEMORY:
                raise
            raise MemoryError(f"The GPU has too little memory for cuBLAS: {error}") from None

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        runtime.memcpyAsync(target.ptr, source.ptr, nbytes, runtime.memcpyDeviceToDevice, self._stream.ptr)

    def clear(self, memory: Any, nbytes: int) -> None:
        runtime.memsetAsync(memory.ptr, 0, nbytes, self._stream.ptr)

    def write(self, target: Address, source: NDArray) -> None:
        self._transfer(_pointer(target), source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice)

    def read(self, target: NDArray, source: Address) -> None:
        self._transfer(target.ctypes.data, _pointer(source), target.nbytes, runtime.memcpyDeviceToHost)

    def _transfer(self, target: int, source: int, nbytes: int, kind: int) -> None:
        if not self._stream.done:  # a copy of pageable memory would spin until it was
            _wait_for(self.mark())
        runtime.memcpyAsync(target, source, nbytes, kind, self._stream.ptr)
        _wait_for(self.mark())

    def mark(self) -> Any:
        """Unless an event is made to block, waiting for it spins a core."""
        return self._stream.record(cupy.cuda.Event(block=True))

    def follow(self, event: Any) -> None:
        self._stream.wait_event(event)


def _pointer(address: Address) -> int:
    return int(address[0].ptr) + address[1]
