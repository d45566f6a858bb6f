"""Devices, and the ordered queues of work on them."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import call, setitem
from typing import Any

from treadle.ir.graph.node import edges_lock, holds_edges_lock
from treadle.ir.interrupts import Write
from treadle.runtime.backend import Backend, Executable
from treadle.runtime.buffer import Buffer
from treadle.runtime.job import Job
from treadle.runtime.memory import Block, Space, allocator
from treadle.runtime.state import callback_stream, runtime

#: Submission waits when a stream has this many jobs, so that Python cannot run ahead without bound.
_MAX_QUEUED = 8


@dataclass(frozen=True)
class Device:
    """Where arrays live and work runs."""

    kind: str

    def __repr__(self) -> str:
        return f"td.{self.kind}"


class Stream:
    """An ordered queue of work on a device, with a worker of its own. Make one with `new_stream`."""

    _numbers = itertools.count()

    def __init__(self, device: Device, backend: Backend) -> None:
        self.device = device
        self._backend = backend
        self._number = next(self._numbers)
        self._queue = backend.new_queue()
        self._jobs: deque[Job] = deque()
        self._workspace: weakref.ref[Block] | None = None

    def __repr__(self) -> str:
        return f"Stream({self.device}, {self._number})"


def run_instantly(executable: Executable, inputs: list[Buffer]) -> list[Buffer] | None:
    """The results of a tiny program whose inputs are ready, with no job. The caller holds the edges lock.

    If a check fails there are none. Nothing has been overwritten, so a job can run it again to report the failure.
    """
    addresses = []
    for buffer in inputs:
        if (source := buffer.job) is not None and (not source.is_retired or source.failures or source.rolled_back_by):
            return None
        addresses.append(buffer.block.address)
    buffers = inputs.copy()
    for nbytes in executable.output_bytes:
        block = allocator.allocate(nbytes)
        addresses.append(block.address)
        buffers.append(Buffer(block))
    if executable.workspace_bytes:
        workspace = allocator.allocate(executable.workspace_bytes)
        addresses.append(workspace.address)
    return [*map(buffers.__getitem__, executable.results)] if executable.run_instantly(addresses) else None


def prepare(
    stream: Stream, executable: Executable, inputs: Sequence[Buffer], spare: Sequence[bool] | None
) -> tuple[Job, list[Buffer], list[Write]]:
    """A job, its results, and the `Write`s that queue it. Until those are made, the job can simply be dropped.

    Nothing else can read the `spare` inputs. The caller holds the edges lock.
    """
    if runtime.busy:
        _make_room(stream, executable)
    job = Job(executable, stream)
    blocks, job.may_fail = job.blocks, bool(executable.checks)
    for position, buffer in enumerate(inputs):
        blocks.append(buffer.block)
        source = buffer.job
        if source is not None:
            if source.is_retired and not (source.failures or source.rolled_back_by):
                buffer.job = None
            else:
                job.sources.append((position, source, buffer.slot))
                job.may_fail |= source.may_fail
                if source.stream is not stream:  # a callback waits now, which raises if it would be for ever
                    (wait if callback_stream.get() else start)(source)

    buffers = list(inputs)
    donated = _donated(job, spare) if spare else None
    for slot, nbytes in enumerate(executable.output_bytes):
        block = (donated and donated.get(slot)) or _allocate(nbytes, stream._backend.space)
        blocks.append(block)
        buffers.append(Buffer(block, job, slot))

    if executable.workspace_bytes:
        # A stream runs one job at a time, so those in its queue can share a workspace.
        workspace = stream._workspace() if stream._workspace else None
        if workspace is None or workspace.nbytes < executable.workspace_bytes:
            workspace = _allocate(executable.workspace_bytes, stream._backend.space)
            stream._workspace = weakref.ref(workspace)
        blocks.append(workspace)
    writes = [(stream._jobs.append, job), (setitem, runtime.busy, stream, None), stream._queue.prepare(job)]
    return job, [*map(buffers.__getitem__, executable.results)], writes


def _allocate(nbytes: int, space: Space | None) -> Block:
    """Allocate a block. If the device is full, wait for the queued jobs to free memory, and try again."""
    try:
        return allocator.allocate(nbytes, space)
    except MemoryError:
        if space is None or not runtime.busy:
            raise
    for job in queued_jobs():
        wait(job)
    retire()
    return allocator.allocate(nbytes, space)


def brought_to(stream: Stream, buffer: Buffer, keeps: bool) -> Buffer:
    """The buffer, copied to the stream's device if need be. With `keeps`, the copy is cached as its `mirror`."""
    space = stream._backend.space
    if buffer.block.space is space:
        return buffer
    if buffer.mirror is not None:
        return buffer.mirror
    if buffer.job is not None and not buffer.job.is_retired:
        wait(buffer.job)
    copy = buffer.copied_to(space)
    if keeps and buffer.block not in runtime.shared_blocks:
        buffer.mirror = copy
    return copy


def start(job: Job) -> None:
    job.stream._queue.start()


def wait(job: Job) -> None:
    """Wait for a job. An exception from a signal handler also stops the long work that this thread has asked for."""
    try:
        _wait(job)
    except BaseException:
        stop_long_work()
        raise


def _wait(job: Job) -> None:
    """A callback may need the edges lock, so that is lent meanwhile. Submissions then count as nested in this one."""
    if not (holds_edges_lock() and calls_back()):
        return job.stream._queue.wait(job)
    lock: Any = edges_lock
    loan, holds = object(), list[Any]()
    try:
        runtime.loans.add(loan)
        holds.extend(map(call, [lock._release_save]))  # in one step, so that no signal can lose the count
        job.stream._queue.wait(job)
    finally:
        try:
            any(map(lock._acquire_restore, holds))
        finally:
            runtime.loans.discard(loan)
    return None


def stop_long_work() -> None:
    """Cancel this thread's long jobs, and undo them as far as they can be."""
    stopped = [job for job in queued_jobs() if job.undo and job.thread is threading.current_thread()]
    for job in stopped:
        job.stream._queue.cancel(job)
    for job in stopped:
        _wait(job)
    with edges_lock:
        retire()


def may_be_interrupted(job: Job) -> bool:
    """Whether the job is long, or needs one that is."""
    return not job.executable.is_short or (bool(job.sources) and any(source.undo for _, source, _ in job.sources))


def queued_jobs() -> list[Job]:
    return [job for stream in list(runtime.busy) for job in list(stream._jobs)]


def calls_back() -> bool:
    """Whether a queued job may need the edges lock."""
    return any(job.executable.calls_back for job in queued_jobs())


def retire() -> None:
    """Let go of the memory of the jobs that are done. The caller holds the edges lock."""
    for stream in list(runtime.busy):
        jobs, is_done = stream._jobs, stream._queue.is_done
        while jobs and is_done(job := jobs[0]):
            if job.undo and job.can_undo:
                job.undo()
            if not job.is_retired:  # by a signal handler, since it was found
                del jobs[0]
                job.is_retired, job.undo, job.blocks, job.sources = True, None, [], []
        if not jobs and stream in runtime.busy:
            del runtime.busy[stream]


def _make_room(stream: Stream, executable: Executable) -> None:
    retire()
    needed = sum(executable.output_bytes) + executable.workspace_bytes
    while runtime.busy:
        if callback_stream.get():  # which might wait for its own caller
            break
        if len(stream._jobs) >= _MAX_QUEUED:
            oldest = list(stream._jobs)[:1]
        elif needed > allocator.collect().headroom(stream._backend.space):
            oldest = queued_jobs()[:1]
        else:
            break
        for job in oldest:
            wait(job)
        retire()


def _donated(job: Job, spare: Sequence[bool]) -> dict[int, Block]:
    """The inputs' blocks that outputs can take. Earlier jobs of this stream are done with them in time."""
    blocks, donors = job.blocks, job.executable.donors
    offered = {slot: blocks[donor] for slot, donor in donors.items() if spare[donor] and blocks[donor].pooled}
    if not runtime.busy:
        return offered
    elsewhere = {block for queued in queued_jobs() if queued.stream is not job.stream for block in queued.blocks}
    return {slot: block for slot, block in offered.items() if block not in elsewhere}
