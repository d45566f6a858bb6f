"""Runs a graph as it was recorded, one NumPy call a node, with none of the compiler's passes."""

from __future__ import annotations

from contextlib import suppress

from treadle.ir.graph import Graph
from treadle.ir.instances import with_sizes
from treadle.ir.sizes import hint, product
from treadle.rewrites.inlining import inline_calls
from treadle.rewrites.interpreter import Interpreter, Stopped
from treadle.runtime import stream as streams
from treadle.runtime.backend import Backend, Executable, Options, Queue
from treadle.runtime.buffer import as_numpy
from treadle.runtime.job import Job


class ReferenceQueue(Queue):
    """Runs each job as it is pushed."""

    def prepare(self, job: Job) -> None:
        job.record = False

    def push(self, job: Job) -> None:
        if job.record:
            return
        try:
            self._run(job)
        except MemoryError as error:
            job.abandon(MemoryError(str(error)), 0)
        except BaseException:
            job.settle({}, 0, interrupted=True)
            job.record = True
            raise
        job.record = True

    def _run(self, job: Job) -> None:
        graph, interpret = job.executable.graph, Interpreter(job.executable.options.atomic)
        for _, source, _ in job.sources:
            streams.wait(source)
        arrays = [as_numpy(block, *node.type) for block, node in zip(job.blocks, graph.inputs + graph.outputs)]
        if not (job.executable.options.atomic and job.failed_inputs()):
            with suppress(Stopped):
                results = interpret(graph, arrays[: len(graph.inputs)])
                for output, value in zip(arrays[len(graph.inputs) :], results):
                    output[...] = value
        job.settle(interpret.faults, 1)

    def start(self) -> None:
        """Every job has run already."""

    def is_done(self, job: Job) -> bool:
        return True

    def wait(self, job: Job) -> None:
        """Every job has run already."""

    def cancel(self, job: Job) -> None:
        """Every job has run already."""


class ReferenceBackend(Backend):
    def compile(self, graph: Graph, options: Options) -> Executable:
        graph = with_sizes(graph, options.sizes) if options.sizes else graph
        executable = Executable()
        executable.graph = inline_calls(graph)
        executable.options = options
        executable.output_bytes = [hint(product(x.shape)) * x.dtype.itemsize for x in graph.outputs]
        executable.results = [len(graph.inputs) + slot for slot in range(len(graph.outputs))]
        executable.donors = {}
        executable.first_writes = [0] * len(graph.outputs)
        return executable

    def new_queue(self) -> Queue:
        return ReferenceQueue()

    def set_num_threads(self, count: int) -> None:
        """It has no threads."""

    def pause(self) -> None:
        """It has no threads."""

    def resume(self, *, in_child: bool) -> None:
        """It has no threads."""
