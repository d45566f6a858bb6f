"""Computing nodes: waiting for them, starting them, or noticing that it is time to."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from treadle.core.submission import deferred, submit, submit_deferred
from treadle.ir.node import NDArray, Node, edges_lock, result
from treadle.ir.scope import current, is_being_staged
from treadle.ir.sizes import hint, product
from treadle.runtime import stream as streams
from treadle.runtime.buffer import Buffer
from treadle.runtime.job import INTERRUPTED, Job, unreported
from treadle.runtime.memory import allocator


class Backlog:
    """When pending work is started unasked, so that a loop which never evaluates stays bounded.

    That is when a chain of operations grows long, or much sooner if memory has grown meanwhile, since
    the chain may be what is holding it.
    """

    USUAL_DEPTH = 512
    LADEN_DEPTH = 8
    LADEN_BYTES = 256 << 20

    def __init__(self) -> None:
        self.depth = self.USUAL_DEPTH
        self.floor = 0  # the least active memory since the last relief

    def note_memory(self) -> None:
        if allocator.active < self.floor:
            self.floor = allocator.active
        elif allocator.active > self.floor + self.LADEN_BYTES:
            self.depth = self.LADEN_DEPTH


backlog = Backlog()


def relieve(node: Node) -> None:
    """Start on the operands of a node that is deeper than the backlog allows.

    The node itself stays pending: its operand is often about to lose its last name, and can then be donated.
    """
    if is_being_staged():
        return
    operands = (node.inputs[0] if node.op is result else node).inputs
    deepest = max(operands, key=attrgetter("depth"), default=node)
    if node.depth <= Backlog.USUAL_DEPTH:
        if hint(product(deepest.shape)) * deepest.dtype.itemsize > (allocator.active - backlog.floor) // 4:
            return
    elif deepest.op.is_view and node.depth <= 2 * Backlog.USUAL_DEPTH:
        return  # storing a view saves nothing
    with suppress(MemoryError):  # it may only ever be read through a reduction or a slice
        start([deepest])
    node.depth, backlog.depth, backlog.floor = 1, Backlog.USUAL_DEPTH, allocator.active


def _submit(nodes: Sequence[Node], jobs: list[Job]) -> None:
    with edges_lock:
        if deferred:
            submit_deferred(jobs)
        submit(nodes, jobs)
    backlog.note_memory()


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
        buffer: Buffer | None = node.data
        if buffer is None:  # another thread was interrupted while computing it
            return compute(nodes)
        source = buffer.job
        if source is not None:
            if source not in jobs and not source.is_retired:
                streams.wait(source)
            if source.failures and buffer.slot in source.failures:
                failure = failure or source.failures[buffer.slot]
            elif source.rolled_back_by in unreported:  # an old value must not pass for the new one
                failure = failure or source.rolled_back_by
            else:
                buffer.job = None
    if streams.busy:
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


def raise_unreported() -> None:
    """Raise the oldest error of this thread's work that no read of a result has raised."""
    for failure, thread in list(unreported.items()):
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
