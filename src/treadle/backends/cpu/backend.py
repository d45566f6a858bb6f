"""The CPU backend."""

from __future__ import annotations

import copy
import os
from dataclasses import replace

from treadle.backends.cpu.executable import CpuExecutable, Native
from treadle.backends.cpu.libraries import Libraries
from treadle.backends.cpu.llvm.linker import Linker
from treadle.backends.cpu.llvm.target import host_target
from treadle.backends.cpu.planner import CpuPlanner, capabilities
from treadle.backends.cpu.runtime.records import MAX_THREADS
from treadle.backends.cpu.runtime.threads import CpuQueue, Runtime
from treadle.backends.scheduled import ScheduledBackend
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.stages.counts import Measure
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.steps.planner import Planner
from treadle.runtime.backend import Executable, Options, Queue
from treadle.runtime.code_cache import CodeCache, default_directory
from treadle.runtime.platform.resources import cache_sizes, usable_cores


def _default_threads() -> int:
    setting = os.environ.get("TREADLE_NUM_THREADS", "").strip()
    if not setting:
        return usable_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f'TREADLE_NUM_THREADS must be a positive integer, but it is "{setting}".')
    return int(setting)


class CpuBackend(ScheduledBackend):
    def __init__(self) -> None:
        self.target, threads = host_target(), min(_default_threads(), MAX_THREADS)
        # Work is cut for every core, in case the user raises the count of threads later.
        self.machine = replace(self.target.machine(*cache_sizes()), threads=max(threads, usable_cores()))
        self.linker = Linker(self.target, CodeCache(default_directory()))
        self.runtime = Runtime(self.linker, threads, self.machine.scratch_bytes)
        self._libraries = Libraries(self.linker)

    def for_machine(self, machine: Machine) -> CpuBackend:
        """A backend that compiles as if for another machine, and shares this one's threads."""
        twin = copy.copy(self)
        twin.machine = machine
        return twin

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.machine)

    def trial_planner(self, measure: Measure) -> Planner:
        return CpuPlanner(self.machine, measure, is_trial=True)

    def assemble(self, schedule: Schedule, options: Options) -> Executable:
        assert self.machine.scratch_bytes <= self.runtime.scratch_bytes
        native = Native(self.runtime.fill, self.runtime.run_instantly)
        return CpuExecutable(schedule, options, self.machine, self._libraries, native)

    def new_queue(self) -> Queue:
        return CpuQueue(self.runtime)

    def set_num_threads(self, count: int) -> None:
        self.runtime.stop_helpers()
        self.runtime.threads = min(count, MAX_THREADS)
        self.machine = replace(self.machine, threads=max(self.runtime.threads, usable_cores()))

    def pause(self) -> None:
        self.linker.lock.acquire()
        for worker in list(self.runtime.workers):
            worker.stop()
        self.runtime.stop_helpers()

    def resume(self, *, in_child: bool) -> None:
        if in_child:
            self.runtime.reset()
        self.linker.lock.release()
