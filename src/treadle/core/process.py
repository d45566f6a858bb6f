"""What happens to work in progress when the process forks or ends."""

from __future__ import annotations

import atexit
import sys
import threading

from treadle.core import evaluation
from treadle.ir.graph.graph import bodies, reachable
from treadle.ir.graph.node import edges_lock
from treadle.ir.interrupts import end_pauses_of_other_threads
from treadle.runtime import stream as streams
from treadle.runtime.job import Job
from treadle.runtime.memory import allocator
from treadle.runtime.platform.host import around_fork
from treadle.runtime.state import runtime


def install_hooks() -> None:
    around_fork(_before_fork, _after_fork)
    atexit.register(_at_exit)
    try:
        threading._register_atexit(_at_end_of_main_thread)  # type: ignore[attr-defined]
    except RuntimeError:  # it has ended already
        if threading.current_thread() is threading.main_thread():  # so this is an exit handler, and ours will not run
            runtime.is_exiting = True


def _before_fork() -> None:
    """Wait until no other thread is in a submission or a job, since the child has only the thread that forked.

    One may be compiling, since that changes nothing until it ends. A backend's `pause` waits for its native part.
    """
    try:
        evaluation.start_deferred()  # or both processes would run them
    finally:
        _stop_the_world()


def _stop_the_world() -> None:
    edges_lock.acquire()
    try:
        evaluation.drain_wholly()
    finally:
        for backend in runtime.backends.values():
            backend.pause()
        allocator.lock.acquire()


def _after_fork(in_child: bool) -> None:
    allocator.lock.release()
    for backend in runtime.backends.values():
        backend.resume(in_child=in_child)
    if in_child:
        runtime.forget_parent()
        end_pauses_of_other_threads()
    edges_lock.release()


def _at_end_of_main_thread() -> None:
    """Run the exit handler in a child of `multiprocessing`, which ends without running those of `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        _at_exit()


def _at_exit() -> None:
    """Finish the work that has effects, drop the long work that has none, and mention errors that nobody saw.

    Later exit handlers and finalisers can still compute, on their own threads.
    """
    if any(bodies(call.attrs)[0].calls_back for call, _ in runtime.deferred.copy()):
        evaluation.start_all_deferred()
    if streams.calls_back():
        evaluation.drain()
    with edges_lock:
        for job in set(streams.queued_jobs()) - _needed_for_effects():
            if job.undo:
                job.stream._queue.cancel(job)
        evaluation.start_all_deferred()
        evaluation.drain_wholly()
        runtime.is_exiting = True
        for backend in runtime.backends.values():
            if _has_finalizers():  # which may compute when nothing can be imported any more
                backend.load_compiler()
            backend.pause()
            backend.resume(in_child=False)
    for failure in list(runtime.unreported):
        print(f"Treadle: work whose result was never read failed with {failure.report()!r}", file=sys.stderr)


def _has_finalizers() -> bool:
    """Whether any class has a `__del__`, other than those of Python and of the libraries that Treadle needs."""
    known, kinds = {*sys.stdlib_module_names, "llvmlite", "numpy"}, [object]
    for kind in kinds:
        if "__del__" in vars(kind) and str(kind.__module__).partition(".")[0] not in known:
            return True
        kinds += [child for child in type.__subclasses__(kind) if child.__base__ is kind]
    return False


def _needed_for_effects() -> set[Job]:
    """The jobs that write refs, and those that they or the deferred calls wait for."""
    pending = reachable([call for call, _ in runtime.deferred.copy()], lambda node: node.data is None)
    stack = [x.data.job for node in pending for x in node.inputs if x.data and x.data.job]
    stack += [job for job in streams.queued_jobs() if job.executable.options.updates]
    needed = set()
    while stack:
        if (job := stack.pop()) not in needed:
            needed.add(job)
            stack += [source for _, source, _ in job.sources]
    return needed
