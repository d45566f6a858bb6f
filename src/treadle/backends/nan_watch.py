"""The backend of `debug_nans`. An array with a new NaN raises when it is read, but may be computed with."""

from __future__ import annotations

from treadle.backends.reference import ReferenceBackend, ReferenceQueue
from treadle.ir.graph.graph import Graph
from treadle.rewrites.interpreter import Interpreter
from treadle.rewrites.nan_finder import Blame, NanFinder
from treadle.runtime.backend import Queue
from treadle.runtime.job import Failure, Job


class _NanFailure(Failure):
    def __init__(self, blame: list[Blame]) -> None:
        super().__init__(blame[0].error, None)
        self.blame = blame


class _WatchingQueue(ReferenceQueue):
    def interpreter_for(self, job: Job, graph: Graph) -> Interpreter:
        finder = NanFinder(job.executable.options.atomic)
        tainted = {position: x for position, x in job.failed_inputs().items() if isinstance(x, _NanFailure)}
        finder.blame.update({graph.inputs[position]: x.blame for position, x in tainted.items()})
        job.sources = [source for source in job.sources if source[0] not in tainted]
        return finder

    def settle(self, job: Job, graph: Graph, interpreter: Interpreter) -> None:
        """A call that would put such a NaN in a ref fails as a whole, so that the ref keeps its value."""
        assert isinstance(interpreter, NanFinder)
        super().settle(job, graph, interpreter)
        blamed = {slot: interpreter.blame[x] for slot, x in enumerate(graph.outputs) if x in interpreter.blame}
        if not job.failures and (
            written := [blamed[new] for new, _ in job.executable.options.updates if new in blamed]
        ):
            job.abandon(min(written)[0].error, 0)
        elif blamed:
            job.failures = {**{slot: _NanFailure(blame) for slot, blame in blamed.items()}, **(job.failures or {})}


class NanWatchingBackend(ReferenceBackend):
    def new_queue(self) -> Queue:
        return _WatchingQueue()
