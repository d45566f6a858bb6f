"""The Python side of the native runtime: its threads, and a stream's queue."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from functools import partial

from treadle.backends.cpu.executable import CpuExecutable
from treadle.backends.cpu.llvm.linker import Library
from treadle.backends.cpu.runtime import records
from treadle.backends.cpu.runtime.records import ENTRY_POINTS, Shared, State, Waited
from treadle.ir.interrupts import Write, collector_paused
from treadle.runtime.backend import Queue
from treadle.runtime.background import started
from treadle.runtime.job import INTERRUPTED, Job
from treadle.runtime.platform.host import zeroed_pages
from treadle.runtime.stream import queued_jobs

# Plain ints, since these are on the path of every call.
_STATE, _SLOTS = int(records.Job.STATE), int(records.Job.SLOTS)
_MAX_WORKER_THREADS = 4


class _Pages:
    """Zeroed memory, which takes no room until it is touched."""

    def __init__(self, nbytes: int) -> None:
        self._map = zeroed_pages(nbytes, prefers_huge=True)
        self.words = (ctypes.c_int64 * (nbytes // 8)).from_buffer(self._map)
        self.address = ctypes.addressof(self.words)

    def at(self, word: int) -> int:
        return self.address + 8 * word


class Runtime:
    """The native functions, the record that all queues share, and the pool's helper threads."""

    def __init__(self, library: Library, threads: int, scratch_bytes: int) -> None:
        self._library = library
        self.native = {name: self._function(ctypes.CFUNCTYPE, name) for name in ENTRY_POINTS}
        #: These functions keep the GIL: they never wait for long, and giving up the GIL for them could cost far more.
        self.push, self.signal, self._run = (self._function(ctypes.PYFUNCTYPE, n) for n in ("push", "signal", "run"))
        self.push.restype = None  # type: ignore[attr-defined]  # as a `Write` must
        self.fill = self._function(ctypes.PYFUNCTYPE, "fill")
        self.scratch_bytes, self._scratch = scratch_bytes, _Pages(scratch_bytes)
        self.shared = _Pages(8 * Shared.WORDS)
        self.threads = threads
        self.helpers: list[threading.Thread] = []
        self.workers: weakref.WeakSet[_Worker] = weakref.WeakSet()
        self.instant = self._run, self.shared.address, self._scratch.address, self.start_helpers
        self.reset()

    def _function(self, prototype: Callable[..., Callable[[int], Callable[..., int]]], name: str) -> Callable[..., int]:
        return prototype(*[ctypes.c_int64] * (1 + ENTRY_POINTS[name]))(self._library.address(name))

    def reset(self) -> None:
        """Make the locks anew, as after a fork, when a thread that no longer exists may hold them."""
        for field in (Shared.MUTEX, Shared.PROGRESS, Shared.POOL_WAKE):
            self.native["initialize"](self.shared.at(field), field == Shared.MUTEX)

    def start_helpers(self) -> None:
        """Start any of the pool's threads that are missing, with the edges lock held. Launches use those there are."""
        if len(self.helpers) + 1 >= self.threads:
            return
        for number in range(len(self.helpers) + 1, self.threads):
            helper = started(partial(self._help, number, _Pages(self.scratch_bytes)), "treadle-pool")
            if helper is None:  # the others take this one's share
                self.threads = number
                break
            self.helpers.append(helper)
        self.shared.words[Shared.THREADS] = self.threads

    def _help(self, number: int, scratch: _Pages) -> None:
        self.native["help"](self.shared.address, number, scratch.address)

    def stop_helpers(self) -> None:
        shared = self.shared
        self.signal(shared.address, shared.at(Shared.IS_CLOSED), shared.at(Shared.POOL_WAKE))
        while self.helpers:
            self.helpers.pop().join()
        shared.words[Shared.IS_CLOSED] = shared.words[Shared.THREADS] = 0


class _Worker:
    """A queue's record and thread. It is apart from the queue so that the thread does not keep that alive."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.record = _Pages(8 * records.Queue.WORDS)
        self.scratch = _Pages(runtime.scratch_bytes)
        self.record.words[records.Queue.SCRATCH] = self.scratch.address
        self.record.words[records.Queue.SHARED] = runtime.shared.address
        runtime.native["initialize"](self.record.at(records.Queue.WAKE), False)
        #: As a rule there is one. More are harmless, since only one at a time can claim the first job.
        self.threads: list[threading.Thread] = []
        #: The thread that is doing the Python part of the first job, if any is.
        self.attendant: int | None = None
        runtime.workers.add(self)

    def signaller(self, flag: int) -> Callable[[], object]:
        """A function that sets a flag and wakes the thread. It runs no Python, so it works during finalisation too."""
        shared, record = self.runtime.shared, self.record
        return partial(self.runtime.signal, shared.address, record.at(flag), record.at(records.Queue.WAKE))

    def add_thread(self) -> None:
        if len(self.threads) < _MAX_WORKER_THREADS and (thread := started(self._serve, "treadle-stream")):
            self.threads.append(thread)

    def start(self) -> bool:
        """Start the worker. Returns whether there is a thread to do the work."""
        if not self.threads:
            self.add_thread()
        if not self.threads:
            return False
        self.signaller(records.Queue.IS_STARTED)()
        return True

    def stop(self) -> None:
        self.signaller(records.Queue.IS_CLOSED)()
        while self.threads:
            self.threads.pop().join()
        self.record.words[records.Queue.IS_CLOSED] = self.record.words[records.Queue.IS_STARTED] = 0

    def _serve(self) -> None:
        while self.runtime.native["serve"](self.record.address):
            self.attend()

    def attend(self) -> None:
        """Drive the first job, which needs Python for a host step, a fault, a cancellation or a failed dependency."""
        self.attendant = threading.get_ident()
        with collector_paused():  # a finaliser that computed would wait for this very job
            own = (job for job in queued_jobs() if isinstance(job.executable, CpuExecutable))
            job = next(job for job in own if _address(job) == self.record.words[records.Queue.HEAD])
            try:
                self._drive(job)
            except BaseException as error:  # from a host step. Even `SystemExit` must not leave the job pending
                job.abandon(error, job.record[records.Job.STEPS_BEGUN])
            self.attendant = None
            self.runtime.native["finish"](self.record.address, State.SPOILED if job.failures else State.CLEAN)

    def _drive(self, job: Job) -> None:
        executable, record, causes = job.executable, job.record, job.failed_inputs().values()
        assert isinstance(executable, CpuExecutable)
        while True:
            step = record[records.Job.STEP]
            interrupted = INTERRUPTED in causes or bool(record[records.Job.IS_CANCELLED] and step < executable.commit)
            if interrupted or (executable.options.atomic and (causes or record[records.Job.HAS_FAULT])):
                break
            record[records.Job.STEP] += executable.run_on_host(step, job.blocks)
            record[records.Job.HAS_FAULT] = 0
            if not self.runtime.native["run"](self.runtime.shared.address, _address(job), self.scratch.address):
                break
        job.settle(executable.faults(record), record[records.Job.STEPS_BEGUN], interrupted)


def _address(job: Job) -> int:
    address: int = job.record.buffer_info()[0]
    return address


class CpuQueue(Queue):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._worker = _Worker(runtime)
        self._address = self._worker.record.address
        self._await = runtime.native["await"]
        close = self._worker.signaller(records.Queue.IS_CLOSED)
        weakref.finalize(self, lambda worker: close(), self._worker).atexit = False

    def prepare(self, job: Job) -> Write:
        executable: CpuExecutable = job.executable  # type: ignore[assignment]
        record = job.record = executable.blank_record[:]
        slot = _SLOTS
        for block in job.blocks:
            record[slot] = block.address
            slot += 1
        if job.sources:
            sources = {source for _, source, _ in job.sources if isinstance(source.executable, CpuExecutable)}
            if any(source.failures for _, source, _ in job.sources if source not in sources):  # which are done
                record[records.Job.NEEDS_PYTHON] = True
            sources = {source for source in sources if source.record[_STATE] != State.CLEAN}
            record.extend(map(_address, sources))
            record[records.Job.DEPENDENCY_COUNT] = len(sources)
            if any(source.stream is not job.stream for source in sources):
                record[records.Job.IS_SHORT] = False  # it may have to wait for long work
        if executable.is_parallel:
            self._runtime.start_helpers()
        return self._runtime.push, self._address, record.buffer_info()[0]

    def start(self) -> None:
        self._worker.start()

    def is_done(self, job: Job) -> bool:
        return bool(job.record[_STATE])

    def wait(self, job: Job) -> None:
        worker, was_idle = self._worker, False
        while outcome := self._await(self._address, job.record.buffer_info()[0], False):
            if worker.attendant == threading.get_ident():
                raise RuntimeError("Code that interrupts a compiled call cannot wait for work behind that call.")
            is_idle = outcome == Waited.NOT_YET and not worker.record.words[records.Queue.IS_BUSY]
            if is_idle and was_idle:  # a finaliser has held up the thread between two jobs
                worker.add_thread()
            if outcome == Waited.NEEDS_WORKER and not worker.start():
                self._run_alone(job)
            was_idle = is_idle

    def _run_alone(self, job: Job) -> None:
        """Run the queue up to this job on the calling thread, since no worker thread can be started."""
        for earlier in list(job.stream._jobs):
            for _, source, _ in earlier.sources:
                source.stream._queue.wait(source)
            while outcome := self._await(self._address, _address(earlier), True):
                if outcome == Waited.NEEDS_PYTHON:
                    self._worker.attend()
            if earlier is job:
                break

    def cancel(self, job: Job) -> None:
        job.record[records.Job.IS_CANCELLED] = 1
