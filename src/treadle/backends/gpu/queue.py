"""A stream on the GPU: a queue of the device's, and a thread that feeds it."""

from __future__ import annotations

import threading
import weakref
from queue import SimpleQueue
from typing import Any

from treadle.backends.gpu.commands import Run, Stopped
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.executable import GpuExecutable
from treadle.ir.interrupts import Write, collector_paused, handlers_postponed
from treadle.runtime.backend import Queue
from treadle.runtime.job import INTERRUPTED, Job
from treadle.runtime.memory import Block


class _Record:
    def __init__(self, run: Run) -> None:
        self.run = run
        #: Set once all the job's work is queued, and it is settled which of its outputs fail.
        self.issued = threading.Event()
        #: The device's event for the end of that work.
        self.end: Any = None
        #: Whether the device has failed, so that there is no end to wait for.
        self.is_lost = False


class _Worker:
    """A queue's thread and commands. They are apart from the queue, so that the thread does not keep it alive."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.commands = driver, driver.new_commands()
        self.jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.thread: threading.Thread | None = None

    def start(self) -> None:
        if self.thread is None:
            with handlers_postponed():
                thread = threading.Thread(target=self._serve, name="treadle-gpu-stream", daemon=True)
                thread.start()
                self.thread = thread

    def stop(self) -> None:
        if self.thread is not None:
            self.jobs.put(None)
            self.thread.join()
            self.thread = None

    def _serve(self) -> None:
        while job := self.jobs.get():
            with collector_paused():  # a finaliser that computed would wait for this very thread
                self._attend(job, job.record)
            del job

    def _attend(self, job: Job, record: _Record) -> None:
        try:
            try:
                self._issue(job, record.run)
            except Exception as error:  # from a host step, or from the driver
                job.abandon(error, record.run.kernels_begun)
            record.end = self.commands.mark()
        except Exception as error:  # the device is lost, and all that was on it
            job.lose(error)
            record.is_lost = True
        record.run.memories.clear()
        record.issued.set()

    def _issue(self, job: Job, run: Run) -> None:
        for _, source, _ in job.sources:
            if isinstance(source.record, _Record) and source.stream is not job.stream:
                source.record.issued.wait()
                if not source.record.is_lost:
                    self.commands.follow(source.record.end)
        causes = job.failed_inputs().values()
        interrupted = INTERRUPTED in causes
        if not (interrupted or (causes and run.executable.options.atomic)):
            try:
                run.executable.issue(run)
            except Stopped:
                interrupted = not (run.faults and run.executable.options.atomic)
        job.settle(run.faults, run.kernels_begun, interrupted)
        if (profiler := run.executable.options.profiler) and run.timings:
            self.driver.wait_for(run.timings[-1][-1])
            for meter, start, before, after in run.timings:
                profiler.note(meter, start, self.driver.nanoseconds_between(before, after))


class GpuQueue(Queue):
    def __init__(self, driver: Driver) -> None:
        driver.require_usable()
        self._driver, self.worker = driver, _Worker(driver)
        weakref.finalize(self, self.worker.jobs.put, None).atexit = False

    def prepare(self, job: Job) -> Write:
        assert isinstance(job.executable, GpuExecutable)
        self._driver.require_usable()
        job.record = _Record(Run(job.executable, self.worker.commands, job.blocks))
        self.worker.start()
        return self.worker.jobs.put, job

    def start(self) -> None:
        """Do nothing: a job starts when it is pushed."""

    def is_done(self, job: Job) -> bool:
        record: _Record = job.record
        return record.issued.is_set() and (record.is_lost or self._driver.has_happened(record.end))

    def wait(self, job: Job) -> None:
        record: _Record = job.record
        if threading.current_thread() is self.worker.thread and not record.issued.is_set():
            raise RuntimeError("A callback cannot wait for work behind it on the GPU. Evaluate its arrays beforehand.")
        record.issued.wait()
        if not record.is_lost:
            try:
                self._driver.wait_for(record.end)
            except self._driver.error as error:
                job.lose(error)
                record.is_lost = True

    def cancel(self, job: Job) -> None:
        job.record.run.is_cancelled = True

    def copy(self, target: Block, source: Block, nbytes: int) -> None:
        if nbytes:
            self.worker.commands.copy(target.owner, source.owner, nbytes)
