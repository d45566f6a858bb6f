"""Runs a graph as it was recorded, one NumPy call a node, with none of the compiler's passes."""

from __future__ import annotations

from collections import deque
from contextlib import suppress

from treadle.ir.graph.graph import Graph
from treadle.ir.graph.instances import with_sizes
from treadle.ir.graph.node import edges_lock
from treadle.ir.interrupts import Write
from treadle.ir.shapes.sizes import hint, product
from treadle.rewrites.composite import decomposed
from treadle.rewrites.inlining import inline_calls
from treadle.rewrites.interpreter import Interpreter, Stopped
from treadle.runtime import stream as streams
from treadle.runtime.backend import Backend, Executable, Options, Queue
from treadle.runtime.buffer import as_numpy
from treadle.runtime.job import Job


class Interpreted(Executable):
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options, self.input_count = graph, options, len(graph.inputs)
        self.output_bytes = [hint(product(x.shape)) * x.dtype.itemsize for x in graph.outputs]
        self.results = [len(graph.inputs) + slot for slot in range(len(graph.outputs))]
        self.donors, self.first_writes = {}, [0] * len(graph.outputs)
        self.trace_failures(graph, [node for node in graph.nodes() if node.op.can_fail])

    def explain(self, code: str | None) -> str:
        return f"The graph is run as it is, a node at a time.\n{self.graph}"


class ReferenceQueue(Queue):
    """A queue with no thread: whoever starts it or waits for it runs its jobs. A job's record says if it is done."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()

    def prepare(self, job: Job) -> Write:
        job.record = False
        return self._jobs.append, job

    def start(self) -> None:
        with edges_lock:
            while self._jobs:
                for head in list(self._jobs)[:1]:  # none, if a signal handler has just run it
                    self.wait(head)

    def wait(self, job: Job) -> None:
        """Run the jobs up to this one. None overwrites an input, so a signal handler may rerun one it interrupted."""
        with edges_lock:
            while not job.record:
                head = self._jobs[0]
                try:
                    self._run(head)
                except MemoryError as error:
                    head.abandon(MemoryError(str(error)), 0)
                except BaseException as error:
                    if head.executable.calls_back and isinstance(error, Exception):
                        head.abandon(error, 0)
                        continue
                    if not head.record:
                        head.settle({}, 0, interrupted=True)
                    raise
                finally:
                    if not head.record:
                        head.record = True
                        del self._jobs[0]

    def _run(self, job: Job) -> None:
        assert isinstance(job.executable, Interpreted)
        graph = job.executable.graph
        arrays = [as_numpy(block, *node.type) for block, node in zip(job.blocks, graph.inputs + graph.outputs)]
        for _, source, _ in job.sources:
            streams.wait(source)
        interpret = self.interpreter_for(job, graph)
        if not job.record and not (job.executable.options.atomic and job.failed_inputs()):
            with suppress(Stopped):
                results = interpret(graph, arrays[: len(graph.inputs)])
                for output, value in zip(arrays[len(graph.inputs) :], results):
                    output[...] = value
        if not job.record:
            self.settle(job, graph, interpret)

    def interpreter_for(self, job: Job, graph: Graph) -> Interpreter:
        return Interpreter(job.executable.options.atomic)

    def settle(self, job: Job, graph: Graph, interpreter: Interpreter) -> None:
        job.settle(interpreter.faults, 1)

    def is_done(self, job: Job) -> bool:
        return bool(job.record)

    def cancel(self, job: Job) -> None:
        """Do nothing: an exception stops the running job, and no other waits for long."""


class ReferenceBackend(Backend):
    def build(self, graph: Graph, options: Options) -> Executable:
        graph = with_sizes(graph, options.sizes) if options.sizes else graph
        if graph.can_fail:  # a failure spreads from the node of its check
            graph = decomposed(graph, keeps=lambda node: not node.op.can_fail)
        return Interpreted(inline_calls(graph), options)

    def new_queue(self) -> Queue:
        return ReferenceQueue()

    def set_num_threads(self, count: int) -> None:
        """Do nothing: this backend has no threads."""

    def pause(self) -> None:
        """Do nothing: this backend has no threads."""

    def resume(self, *, in_child: bool) -> None:
        """Do nothing: this backend has no threads."""
