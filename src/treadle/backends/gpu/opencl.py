"""The driver for OpenCL, through pyopencl."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from treadle.backends.gpu import dialects
from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.driver import Address, Commands, Driver
from treadle.ir.errors import UnavailableError
from treadle.ir.graph.node import NDArray


def _find_device(on_cpu: bool) -> Any:
    kind, devices = cl.device_type.CPU if on_cpu else cl.device_type.GPU, []
    with suppress(cl.Error):  # which is how OpenCL says that there is no platform
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices(kind)
    fit = [device for device in devices if device.double_fp_config and device.max_work_group_size >= GROUP]
    if fit:
        return max(fit, key=lambda device: device.max_compute_units)
    if devices:
        raise UnavailableError(f"{devices[0].name} lacks float64, or work-groups of {GROUP} threads.")
    if on_cpu:
        raise UnavailableError("there is no CPU device. Install PoCL, which on Debian is pocl-opencl-icd.")
    raise UnavailableError("there is no GPU. Install its OpenCL driver, or set TREADLE_GPU=opencl:cpu to test on PoCL.")


class OpenClDriver(Driver):
    prelude = dialects.OPENCL
    error = cl.Error

    def __init__(self, on_cpu: bool) -> None:
        self.device = device = _find_device(on_cpu)
        self.context = cl.Context([device])
        self.description = f"{device.name.strip()} (OpenCL)"
        self.units = device.max_compute_units
        self.threads = self.units * (8 if on_cpu else 1024)
        self.memory_bytes, self.largest_allocation = device.global_mem_size, device.max_mem_alloc_size
        #: A kernel's arguments are part of the kernel, which all queues share.
        self.launching = threading.Lock()
        self.transfers = self.new_commands()

    def new_commands(self) -> Commands:
        return _OpenClCommands(self)

    def build(self, text: str, names: Sequence[str]) -> list[Any]:
        options = ["-w"]
        if self.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program = cl.Program(self.context, text).build(options)
        return [cl.Kernel(program, name) for name in names]

    def allocate(self, nbytes: int) -> Any:
        """Allocate a buffer and write to it, since OpenCL may put off the allocation until first use."""
        try:
            memory = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            self.transfers.write((memory, 0), np.zeros(1, np.uint8))
        except cl.Error as error:
            if not error.what.is_out_of_memory():
                raise
            raise MemoryError(str(error)) from None
        return memory

    def has_happened(self, event: Any) -> bool:
        return bool(event.command_execution_status == cl.command_execution_status.COMPLETE)

    def wait_for(self, event: Any) -> None:
        event.wait()

    def nanoseconds_between(self, first: Any, second: Any) -> int:
        return int(second.profile.end - first.profile.end)


class _OpenClCommands(Commands):
    def __init__(self, driver: OpenClDriver) -> None:
        self._launching = driver.launching
        self._queue = cl.CommandQueue(driver.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def launch(self, function: Any, groups: int, tables: Any, first_word: int, memories: Sequence[Any]) -> None:
        with self._launching:
            for position, argument in enumerate((tables, np.int64(first_word), *memories)):
                function.set_arg(position, argument)
            try:
                cl.enqueue_nd_range_kernel(self._queue, function, (groups * GROUP,), (GROUP,))
            except cl.MemoryError as error:
                raise MemoryError(f"The GPU has too little memory for this program: {error}") from None

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        cl.enqueue_copy(self._queue, target, source, byte_count=nbytes)

    def clear(self, memory: Any, nbytes: int) -> None:
        cl.enqueue_fill_buffer(self._queue, memory, np.uint8(0), 0, nbytes)

    def write(self, target: Address, source: NDArray) -> None:
        cl.enqueue_copy(self._queue, target[0], source, dst_offset=target[1], is_blocking=True)

    def read(self, target: NDArray, source: Address) -> None:
        cl.enqueue_copy(self._queue, target, source[0], src_offset=source[1], is_blocking=True)

    def mark(self) -> Any:
        event = cl.enqueue_marker(self._queue)
        self._queue.flush()  # or else nothing need ever start
        return event

    def follow(self, event: Any) -> None:
        cl.enqueue_barrier(self._queue, wait_for=[event])
