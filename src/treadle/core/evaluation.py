"""Computing nodes: waiting for them, starting them, or noticing that it is time to."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from treadle.core.submission import deferred, submit, submit_deferred
from treadle.ir.node import NDArray, Node, edges_lock
from treadle.ir.scope import current
from treadle.runtime import stream as streams
from treadle.runtime.buffer import Buffer
from treadle.runtime.job import Job, unreported


class Backlog:
    """When pending work is started unasked, so that a loop which never evaluates stays bounded."""

    #: The length of a chain of operations, which is cut shorter while it may be holding much data.
    USUAL_DEPTH = 512
    LADEN_DEPTH = 8
    LADEN_BYTES = 256 << 20

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.depth = self.USUAL_DEPTH
        self.imported = 0

    def note_import(self, nbytes: int) -> None:
        self.imported += nbytes
        if self.imported > self.LADEN_BYTES:
            self.depth = self.LADEN_DEPTH


backlog = Backlog()


def relieve(node: Node) -> None:
    """Start on a node that is deeper than the backlog allows, where that is possible and sensible."""
    trace = current.get().trace
    if (trace and trace.staging) or (node.op.is_view and node.depth <= 2 * Backlog.USUAL_DEPTH):
        return
    with suppress(MemoryError):  # it may only ever be read through a reduction or a slice
        start([node])
    node.depth = 0


def _submit(nodes: Sequence[Node], jobs: list[Job]) -> None:
    with edges_lock:
        if deferred:
            submit_deferred(jobs)
        submit(nodes, jobs)
    if backlog.imported:
        backlog.clear()


def start(nodes: Sequence[Node]) -> None:
    """Begin the nodes, and any deferred calls, in the background."""
    jobs: list[Job] = []
    try:
        _submit(nodes, jobs)
    finally:
        for job in jobs:
            streams.start(job)


def compute(nodes: Sequence[Node]) -> None:
    """Finish the nodes and any deferred calls. Raises the error of the first node that failed."""
    jobs: list[Job] = []
    _submit(nodes, jobs)
    if jobs:
        for job in jobs if len(streams.busy) > 1 else ():
            streams.start(job)
        for job in jobs:
            streams.wait(job)
    failure = None
    for node in nodes:
        buffer: Buffer = node.data
        source = buffer.job
        if source is not None:
            if source not in jobs and not source.is_retired:
                streams.wait(source)
            if source.failures and buffer.slot in source.failures:
                failure = failure or source.failures[buffer.slot]
            else:
                buffer.job = None
    if streams.busy:
        with edges_lock:
            streams.retire()
    if failure:
        raise failure.report()


def drain(stream: streams.Stream | None = None) -> None:
    """Wait for every job that has been submitted, or for those of one stream."""
    for job in streams.queued_jobs():
        if stream is None or job.stream is stream:
            streams.wait(job)
    with edges_lock:
        streams.retire()


def raise_unreported() -> None:
    """Raise the oldest error that no read of a result has raised."""
    for failure in list(unreported):
        raise failure.report()


def read(node: Node) -> NDArray:
    """The node's value, as a read-only view."""
    if node.data is None or node.data.job is not None:
        compute([node])
    buffer: Buffer = node.data
    return buffer.view(node.shape, node.dtype)
