"""What the GPU backend needs of OpenCL or of CUDA."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from treadle.backends.gpu.blas import BlasCall
from treadle.ir.graph.node import NDArray

#: What `reserve` gave, and an offset in bytes.
Address = tuple[Any, int]


class Commands(ABC):
    """One of the device's queues. It runs what it is given in order, and only `write` and `read` wait for that."""

    @abstractmethod
    def launch(self, function: Any, groups: int, tables: Any, first_word: int, memories: Sequence[Any]) -> None: ...

    def multiply(self, gemm: BlasCall, result: Address, first: Address, second: Address) -> None:
        """Queue a BLAS GEMM. Required only if the driver `has_blas`."""
        raise NotImplementedError

    @abstractmethod
    def copy(self, target: Any, source: Any, nbytes: int) -> None: ...

    @abstractmethod
    def clear(self, memory: Any, nbytes: int) -> None: ...

    @abstractmethod
    def write(self, target: Address, source: NDArray) -> None:
        """Copy an array to the device. Here and in `read`, the array is contiguous and not empty."""

    @abstractmethod
    def read(self, target: NDArray, source: Address) -> None: ...

    @abstractmethod
    def mark(self) -> Any:
        """An event that happens once all that has been queued is done."""

    @abstractmethod
    def follow(self, event: Any) -> None:
        """Hold back what is queued next until an event of another queue."""


class Driver(ABC):
    """A device, through OpenCL or CUDA. It is also the `Space` of the device's memory."""

    description: str
    prelude: str
    #: What the library raises when the device fails.
    error: type[Exception]
    #: The device's multiprocessors or compute units, and the threads that keep them all busy.
    units: int
    threads: int
    memory_bytes: int
    largest_allocation: int
    has_blas = False
    #: The queue for copies that belong to no job.
    transfers: Commands
    #: Whether this is a forked child, which has the handles, but not the driver's threads or its connection.
    is_inherited = False

    @abstractmethod
    def new_commands(self) -> Commands: ...

    @abstractmethod
    def build(self, text: str, names: Sequence[str]) -> list[Any]:
        """Compile the text, and return the kernels with these names."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Memory that lasts while the result is held, or `MemoryError`."""

    @abstractmethod
    def has_happened(self, event: Any) -> bool:
        """Whether the event is complete. If the device has failed it never is, and waiting for it raises `error`."""

    @abstractmethod
    def wait_for(self, event: Any) -> None: ...

    @abstractmethod
    def nanoseconds_between(self, first: Any, second: Any) -> int:
        """The time between two completed events."""

    @property
    def groups(self) -> int:
        """The work-groups that fill the device. Four to a compute unit hide each other's latency."""
        return 4 * self.units

    def require_usable(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                'The GPU cannot be used after a fork from a process that had used it. Use the "spawn" start method.'
            )

    def reserve(self, nbytes: int) -> Any:
        self.require_usable()
        if nbytes <= self.largest_allocation:
            with suppress(MemoryError):
                return self.allocate(nbytes)
        raise MemoryError(f"Cannot allocate {nbytes:,} bytes on the GPU, {self.description}.")

    def upload(self, memory: Any, source: NDArray) -> None:
        self.require_usable()
        if source.size:
            self.transfers.write((memory, 0), source)

    def download(self, target: NDArray, memory: Any) -> None:
        self.require_usable()
        if target.size:
            self.transfers.read(target, (memory, 0))
