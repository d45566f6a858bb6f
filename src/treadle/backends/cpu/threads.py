"""The Python side of the native runtime: its threads, and a stream's queue."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
import weakref
from array import array
from collections.abc import Callable

from treadle.backends.cpu import records
from treadle.backends.cpu.executable import CpuExecutable
from treadle.backends.cpu.linker import Linker
from treadle.backends.cpu.native_queue import ENTRY_POINTS, Waited, runtime_module
from treadle.backends.cpu.records import SCRATCH_BYTES, Shared, State
from treadle.runtime.backend import Queue
from treadle.runtime.job import INTERRUPTED, Job
from treadle.runtime.stream import queued_jobs

# Plain ints, since these are on the path of every call.
_STATE, _SLOTS = int(records.Job.STATE), int(records.Job.SLOTS)


class _Pages:
    """Zeroed memory, which takes no room until it is touched."""

    def __init__(self, nbytes: int) -> None:
        self._map = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        if nbytes >= 1 << 21 and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._map.madvise(mmap.MADV_HUGEPAGE)
        self.words = (ctypes.c_int64 * (nbytes // 8)).from_buffer(self._map)
        self.address = ctypes.addressof(self.words)

    def at(self, word: int) -> int:
        return self.address + 8 * word


class Runtime:
    """The native functions, the record that all queues share, and the pool's helper threads."""

    def __init__(self, linker: Linker, threads: int) -> None:
        self._library = linker.link(str(runtime_module(linker.target)), list(ENTRY_POINTS))
        self.native = {name: self._function(ctypes.CFUNCTYPE, name) for name in ENTRY_POINTS}
        #: These never wait for long, and giving up the GIL for them could cost far more.
        self.push, self.signal, self._run = (self._function(ctypes.PYFUNCTYPE, n) for n in ("push", "signal", "run"))
        self._scratch = _Pages(SCRATCH_BYTES)
        self.shared = _Pages(8 * Shared.WORDS)
        self.threads = threads
        self.lock = threading.RLock()
        self.helpers: list[threading.Thread] = []
        self.workers: weakref.WeakSet[_Worker] = weakref.WeakSet()
        self.reset()

    def _function(self, prototype: Callable[..., Callable[[int], Callable[..., int]]], name: str) -> Callable[..., int]:
        return prototype(*[ctypes.c_int64] * (1 + ENTRY_POINTS[name]))(self._library.address(name))

    def reset(self) -> None:
        """Make the locks anew, as after a fork, when a thread that no longer exists may hold them."""
        for field in (Shared.MUTEX, Shared.PROGRESS, Shared.POOL_WAKE):
            self.native["initialize"](self.shared.at(field), field == Shared.MUTEX)
        self.lock = threading.RLock()

    def run_instantly(self, blank_record: array[int], addresses: list[int]) -> None:
        record = blank_record[:]
        record[_SLOTS : _SLOTS + len(addresses)] = array("q", addresses)
        self._run(self.shared.address, record.buffer_info()[0], self._scratch.address)

    def start_helpers(self) -> None:
        """Called with the edges lock held. Until there are helpers, launches run alone."""
        for number in range(len(self.helpers) + 1, self.threads):
            scratch = _Pages(SCRATCH_BYTES)
            helper = threading.Thread(target=self._help, args=(number, scratch), name="treadle-pool", daemon=True)
            try:
                helper.start()
            except RuntimeError:  # the system will give no more, and the others take this one's share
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
        self.scratch = _Pages(SCRATCH_BYTES)
        self.record.words[records.Queue.SCRATCH] = self.scratch.address
        self.record.words[records.Queue.SHARED] = runtime.shared.address
        runtime.native["initialize"](self.record.at(records.Queue.WAKE), False)
        self.thread: threading.Thread | None = None
        runtime.workers.add(self)

    def signal(self, flag: int) -> None:
        self.runtime.signal(self.runtime.shared.address, self.record.at(flag), self.record.at(records.Queue.WAKE))

    def start(self) -> None:
        if self.thread is None:
            with self.runtime.lock:
                if self.thread is None:
                    thread = threading.Thread(target=self._serve, name="treadle-stream", daemon=True)
                    thread.start()
                    self.thread = thread
        self.signal(records.Queue.IS_STARTED)

    def stop(self) -> None:
        if self.thread is not None:
            self.signal(records.Queue.IS_CLOSED)
            self.thread.join()
            self.thread = None
        self.record.words[records.Queue.IS_CLOSED] = self.record.words[records.Queue.IS_STARTED] = 0

    def _serve(self) -> None:
        native = self.runtime.native
        while address := native["serve"](self.record.address):
            state = self._attend(next(job for job in queued_jobs() if _address(job) == address))
            native["finish"](self.record.address, state)

    def _attend(self, job: Job) -> State:
        """Take a job that needs Python as far as it should go."""
        try:
            self._drive(job)
        except Exception as error:  # from a host step
            job.abandon(error, job.record[records.Job.STEPS_BEGUN])
        return State.SPOILED if job.failures else State.CLEAN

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
        weakref.finalize(self, self._worker.signal, records.Queue.IS_CLOSED).atexit = False

    def prepare(self, job: Job) -> None:
        executable: CpuExecutable = job.executable  # type: ignore[assignment]
        record = job.record = executable.blank_record[:]
        slot = _SLOTS
        for block in job.blocks:
            record[slot] = block.address
            slot += 1
        if job.sources:
            sources = {source for _, source, _ in job.sources if source.stream._backend is job.stream._backend}
            if any(source.failures for _, source, _ in job.sources if source not in sources):  # which are done
                record[records.Job.NEEDS_PYTHON] = True
            sources = {source for source in sources if source.record[_STATE] != State.CLEAN}
            record.extend(map(_address, sources))
            record[records.Job.DEPENDENCY_COUNT] = len(sources)
            if any(source.stream is not job.stream for source in sources):
                record[records.Job.IS_SHORT] = False  # it may have to wait for long work
        if executable.is_parallel and len(self._runtime.helpers) + 1 < self._runtime.threads:
            self._runtime.start_helpers()

    def push(self, job: Job) -> None:
        self._runtime.push(self._address, job.record.buffer_info()[0])

    def start(self) -> None:
        self._worker.start()

    def is_done(self, job: Job) -> bool:
        return bool(job.record[_STATE])

    def wait(self, job: Job) -> None:
        while outcome := self._await(self._address, job.record.buffer_info()[0]):
            if outcome == Waited.NEEDS_WORKER:
                self.start()

    def cancel(self, job: Job) -> None:
        job.record[records.Job.IS_CANCELLED] = 1
