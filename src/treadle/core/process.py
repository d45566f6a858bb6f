"""What happens to work in progress when the process forks or ends."""

from __future__ import annotations

import atexit
import sys
import threading

from treadle.core import evaluation
from treadle.core.streams import backends
from treadle.core.submission import deferred
from treadle.ir.graph.graph import reachable
from treadle.ir.graph.node import edges_lock
from treadle.runtime import stream as streams
from treadle.runtime.job import Job, unreported
from treadle.runtime.memory import allocator
from treadle.runtime.platform.forking import around_fork


def install_hooks() -> None:
    around_fork(_before_fork, _after_fork)
    atexit.register(_at_exit)
    try:
        threading._register_atexit(_at_end_of_main_thread)  # type: ignore[attr-defined]
    except RuntimeError:  # it has ended already
        if threading.current_thread() is threading.main_thread():  # so this is an exit handler, and ours will not run
            streams.exiting.set()


def _before_fork() -> None:
    """A child has only the thread that forked, so no other may be in the middle of anything."""
    edges_lock.acquire()
    try:
        evaluation.drain()
    finally:
        for backend in backends.values():
            backend.pause()
        allocator.lock.acquire()


def _after_fork(in_child: bool) -> None:
    allocator.lock.release()
    for backend in backends.values():
        backend.resume(in_child=in_child)
    if in_child:
        unreported.clear()  # the parent will hear of them
    edges_lock.release()


def _at_end_of_main_thread() -> None:
    """A process that `multiprocessing` has forked ends without running the handlers of `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        _at_exit()


def _at_exit() -> None:
    """Finish the work that has effects, drop the long work that has none, and mention errors that nobody saw.

    Later exit handlers and finalisers can still compute, on their own threads.
    """
    with edges_lock:
        for job in set(streams.queued_jobs()) - _needed_for_effects():
            if job.undo:
                job.stream._queue.cancel(job)
        evaluation.compute([])
        evaluation.drain()
        streams.exiting.set()
        for backend in backends.values():
            backend.pause()
            backend.resume(in_child=False)
    for failure in list(unreported):
        print(f"Treadle: work whose result was never read failed with {failure.report()!r}", file=sys.stderr)


def _needed_for_effects() -> set[Job]:
    """The jobs that write refs, and those that they or the deferred calls wait for."""
    pending = reachable(deferred, lambda node: node.data is None)
    stack = [x.data.job for node in pending for x in node.inputs if x.data and x.data.job]
    stack += [job for job in streams.queued_jobs() if job.executable.options.updates]
    needed = set()
    while stack:
        if (job := stack.pop()) not in needed:
            needed.add(job)
            stack += [source for _, source, _ in job.sources]
    return needed
