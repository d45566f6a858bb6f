"""Computing nodes: starting them, and waiting for them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress

from treadle.core import backlog
from treadle.core.submission import Submission
from treadle.ir.graph.node import NDArray, Node, edges_lock
from treadle.ir.scope import current
from treadle.runtime import stream as streams
from treadle.runtime.buffer import Buffer
from treadle.runtime.job import INTERRUPTED
from treadle.runtime.state import runtime


def start(nodes: Sequence[Node]) -> None:
    """Begin the nodes, and any deferred calls, in the background."""
    Submission().start(nodes)
    backlog.note_memory()


def start_deferred() -> None:
    """Begin the calls that came before one that is about to be recorded. Call it before taking the edges lock."""
    if runtime.deferred and current.get().trace is None:
        start(())


def start_all_deferred() -> None:
    """Begin the deferred calls of every thread, even those that another thread has still to compile."""
    Submission(for_all_threads=True).start(())


def compute(nodes: Sequence[Node]) -> None:
    """Finish the nodes and any deferred calls. Raises the error of the first node that failed."""
    submission = Submission()
    jobs = submission.jobs
    try:
        submission.submit(nodes)
        backlog.note_memory()
        for job in jobs if len(runtime.busy) > 1 else ():
            streams.start(job)
        for job in jobs:
            streams.wait(job)
    except BaseException as error:
        submission.abandon(error)
        raise
    failure = None
    for node in nodes:
        buffer: Buffer | None = node.data
        if buffer is None:  # another thread was interrupted while computing it
            return compute(nodes)
        source = buffer.job
        if source is not None:
            if source not in jobs and not source.is_retired:
                streams.wait(source)
            if source.failures and buffer.slot in source.failures:
                failure = failure or source.failures[buffer.slot]
            elif source.rolled_back_by in runtime.unreported:  # an old value must not pass for the new one
                failure = failure or source.rolled_back_by
            else:
                buffer.job = None
    if runtime.busy:
        with edges_lock:
            streams.retire()
    if failure is INTERRUPTED and any(node.data is None for node in nodes):
        return compute(nodes)
    if failure:
        raise failure.report()
    return None


def drain(stream: streams.Stream | None = None) -> None:
    """Wait for every job that has been submitted, or for those of one stream."""
    for job in streams.queued_jobs():
        if stream is None or job.stream is stream:
            streams.wait(job)
    with edges_lock:
        streams.retire()


def drain_wholly() -> None:
    """Leave no job, not even one that was submitted while a wait lent the edges lock. The caller holds that."""
    runtime.draining.append(threading.current_thread())
    try:
        drain()
        while runtime.busy:
            drain()
    finally:
        with suppress(ValueError):  # after a fork
            runtime.draining.remove(threading.current_thread())


def raise_unreported() -> None:
    """Raise the oldest error of this thread's work that no read of a result has raised."""
    for failure, thread in list(runtime.unreported.items()):
        if thread is threading.current_thread() or not thread.is_alive():
            raise failure.report()


def read(node: Node) -> NDArray:
    """The node's value, as a read-only view."""
    if node.data is None or node.data.job is not None:
        trace = current.get().trace
        if trace and trace.example_of:
            node = trace.example_of(node, True)
        compute([node])
    buffer: Buffer = node.data
    return buffer.view(node.shape, node.dtype)
