"""The CPU backend."""

from __future__ import annotations

import os

from treadle.backends.cpu.executable import CpuExecutable
from treadle.backends.cpu.llvm.linker import Library, Linker
from treadle.backends.cpu.llvm.target import host_target
from treadle.backends.cpu.loops.loop_function import LoopCode
from treadle.backends.cpu.loops.nest_code import NestCode
from treadle.backends.cpu.loops.nest_emitter import nest_module
from treadle.backends.cpu.routines.gemm import GemmCode
from treadle.backends.cpu.routines.sort import SortCode
from treadle.backends.cpu.runtime.records import MAX_THREADS
from treadle.backends.cpu.runtime.threads import CpuQueue, Runtime
from treadle.backends.scheduled import ScheduledBackend
from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.grouping import Kernel
from treadle.ir.memo import Memo
from treadle.runtime.backend import Executable, Options, Queue
from treadle.runtime.code_cache import CodeCache, default_directory
from treadle.runtime.platform.resources import usable_cores

Code = NestCode | LoopCode | GemmCode | SortCode


def _default_threads() -> int:
    setting = os.environ.get("TREADLE_NUM_THREADS", "").strip()
    if not setting:
        return usable_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f'TREADLE_NUM_THREADS must be a positive integer, but it is "{setting}".')
    return int(setting)


class CpuBackend(ScheduledBackend):
    def __init__(self) -> None:
        self.grouping = Kernel.should_fuse
        self.target = host_target()
        self.linker = Linker(self.target, CodeCache(default_directory()))
        self.runtime = Runtime(self.linker, min(_default_threads(), MAX_THREADS))
        # Each library takes a few memory maps, of which a process may have only so many.
        self._libraries: Memo[Code, Library] = Memo(2048)

    @property
    def spread(self) -> int:
        """How many threads to cut work for. It allows for the user raising the count later."""
        return max(self.runtime.threads, usable_cores())

    def assemble(self, schedule: Schedule, options: Options, is_trial: bool = False) -> Executable:
        return CpuExecutable(schedule, options, self, is_trial)

    def text_of(self, code: Code) -> str:
        return str(nest_module(code) if isinstance(code, NestCode) else code.module())

    def library(self, code: Code) -> Library:
        """The function for a nest, for a whole loop, the matrix products of a dtype, or sorting."""
        return self._libraries.get(code) or self._libraries.store(code, self.linker.link(self.text_of(code), ["stage"]))

    def new_queue(self) -> Queue:
        return CpuQueue(self.runtime)

    def set_num_threads(self, count: int) -> None:
        self.runtime.stop_helpers()
        self.runtime.threads = min(count, MAX_THREADS)

    def pause(self) -> None:
        self.linker.lock.acquire()
        for worker in list(self.runtime.workers):
            worker.stop()
        self.runtime.stop_helpers()

    def resume(self, *, in_child: bool) -> None:
        if in_child:
            self.runtime.reset()
        self.linker.lock.release()
