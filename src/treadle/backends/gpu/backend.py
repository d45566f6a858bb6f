"""The GPU backend."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any

from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.executable import GpuExecutable
from treadle.backends.gpu.planner import GpuPlanner, capabilities
from treadle.backends.gpu.queue import GpuQueue
from treadle.backends.scheduled import Scheduler
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.stages.counts import Measure
from treadle.compiler.steps.planner import Planner
from treadle.ir.graph.graph import Graph
from treadle.ir.memo import Memo
from treadle.runtime.backend import Backend, Executable, Options, Queue


class GpuBackend(Scheduler, Backend):
    def __init__(self, driver: Driver) -> None:
        self.space = self.driver = driver
        self._functions: Memo[str, Any] = Memo(4096)
        self._queues: weakref.WeakSet[GpuQueue] = weakref.WeakSet()
        self._building = threading.RLock()

    @property
    def capabilities(self) -> Capabilities:
        return capabilities()

    def trial_planner(self, measure: Measure) -> Planner:
        return GpuPlanner(self.driver, measure, is_trial=True)

    def build(self, graph: Graph, options: Options) -> Executable:
        schedule = self.schedule(graph, options)
        self.driver.require_usable()
        executable = GpuExecutable(schedule, options, self.driver, self.functions)
        executable.prologues = [(position, self._prologue(body)) for position, body in schedule.prologues]
        return executable

    def _prologue(self, graph: Graph) -> Executable:
        return graph.derive(self, lambda: self.compile(graph, Options(specialize=False)))

    def functions(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """The kernels with these names and texts. Those that are new are built together."""
        with self._building:
            found = {name: self._functions.get(name) for name in texts}
            if new := [name for name, function in found.items() if function is None]:
                built = self.driver.build("\n".join([self.driver.prelude, *map(texts.__getitem__, new)]), new)
                found |= {name: self._functions.store(name, function) for name, function in zip(new, built)}
        return found

    def new_queue(self) -> Queue:
        self._queues.add(queue := GpuQueue(self.driver))
        return queue

    def set_num_threads(self, count: int) -> None:
        """Do nothing: the device decides how many threads run."""

    def pause(self) -> None:
        self._building.acquire()
        for queue in list(self._queues):
            queue.worker.stop()

    def resume(self, *, in_child: bool) -> None:
        self.driver.is_inherited |= in_child
        self._building.release()
