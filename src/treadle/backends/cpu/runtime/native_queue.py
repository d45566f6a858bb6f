"""The native code of a stream's queue, which goes from one job to the next without the GIL.

A job stays at the head of its queue until it is done. Whatever is out of the ordinary (a fault, a
cancellation, a failed dependency, a host step) is handed to Python, on the worker's thread.
"""

from __future__ import annotations

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.runtime.native_pool import PoolEmitter, locked
from treadle.backends.cpu.runtime.native_table import emit_fill
from treadle.backends.cpu.runtime.records import ENTRY_POINTS, Job, Queue, Shared, State, Waited
from treadle.ir.dtypes import int64

#: How long a wait lasts before Python gets to look for signals.
_PATIENCE_NANOSECONDS = 50_000_000


def runtime_module(target: Target) -> Module:
    return _QueueEmitter(target).module


class _QueueEmitter:
    def __init__(self, target: Target) -> None:
        self.module = Module(target)
        emit_fill(self.module)
        self.run = PoolEmitter(self.module).run
        self.attempt = self.emit_attempt()
        self.finish = self.emit_finish()
        for emit in (
            self.emit_initialize,
            self.emit_push,
            self.emit_signal,
            self.emit_serve,
            self.emit_await,
        ):
            emit()

    def on_queue(self, name: str) -> tuple[Function, Pointer, Pointer]:
        """A function whose first argument is a queue, with that queue and the shared record."""
        f = self.module.function(name, ENTRY_POINTS.get(name, 1), exported=name in ENTRY_POINTS)
        queue = f.parameters[0].pointer(int64)
        return f, queue, queue[Queue.SHARED].pointer(int64)

    def emit_initialize(self) -> None:
        """`initialize(address, is_mutex)`."""
        f = self.module.function("initialize", 2)
        address = f.parameters[0].pointer(int64)
        f.either(
            f.parameters[1].ne(0),
            lambda: f.system.initialize_mutex(f, address),
            lambda: f.system.initialize_condition(f, address),
        )

    def emit_signal(self) -> None:
        """`signal(shared, flag, condition)`: set a flag, and wake whoever sleeps on it."""
        f = self.module.function("signal", 3)
        shared, flag, condition = (parameter.pointer(int64) for parameter in f.parameters)
        with locked(f, shared):
            flag.atomic_store(1)
        f.system.wake_all(f, condition)

    def emit_push(self) -> None:
        f, queue, shared = self.on_queue("push")
        job = f.parameters[1].pointer(int64)
        with locked(f, shared):
            last_link = (queue[Queue.TAIL].pointer(int64) + Job.NEXT).address()
            link = queue[Queue.HEAD].eq(0).select((queue + Queue.HEAD).address(), last_link)
            link.pointer(int64)[0] = job.address()
            queue[Queue.TAIL] = job.address()

    def emit_attempt(self) -> Function:
        """Run the queue's first job, once its dependencies are done. Returns 1 if it needs Python."""
        f, queue, shared = self.on_queue("attempt")
        job = queue[Queue.HEAD].pointer(int64)
        with f.loop(0, job[Job.DEPENDENCY_COUNT]) as position:
            state = job[job[Job.DEPENDENCIES_AT] + position].pointer(int64) + Job.STATE
            with locked(f, shared), f.repeat(lambda: state.atomic_load().eq(State.PENDING)):
                f.system.wait(f, shared + Shared.PROGRESS, shared + Shared.MUTEX)
            with f.when(state.atomic_load().ne(State.CLEAN)):
                job[Job.NEEDS_PYTHON] = 1
        with f.when(job[Job.NEEDS_PYTHON].eq(0)):
            job[Job.NEEDS_PYTHON] = f.call(self.run, shared, job, queue[Queue.SCRATCH])
        f.ret(job[Job.NEEDS_PYTHON])
        return f

    def emit_finish(self) -> Function:
        """`finish(queue, state)`: stop running the head, and remove it unless it is still pending."""
        f, queue, shared = self.on_queue("finish")
        state = f.parameters[1]
        with locked(f, shared):
            job = queue[Queue.HEAD].pointer(int64)
            queue[Queue.IS_BUSY] = 0
            with f.when(state.ne(State.PENDING)):
                queue[Queue.HEAD] = job[Job.NEXT]
                (job + Job.STATE).atomic_store(state)  # from here on, Python may free the job
            with f.when(queue[Queue.HEAD].eq(0)):
                queue[Queue.IS_STARTED] = 0
            with f.when(queue[Queue.IS_STARTED].ne(0)):
                f.system.wake_all(f, queue + Queue.WAKE)
            f.system.wake_all(f, shared + Shared.PROGRESS)
        return f

    def emit_serve(self) -> None:
        """The worker's loop. Returns a job that needs Python, which must `finish` it, or 0 when closed."""
        f, queue, shared = self.on_queue("serve")

        def has_nothing_to_do() -> Value:
            idle = queue[Queue.HEAD].eq(0) | queue[Queue.IS_STARTED].eq(0) | queue[Queue.IS_BUSY].ne(0)
            return idle & queue[Queue.IS_CLOSED].eq(0)

        with f.repeat():
            with locked(f, shared):
                with f.repeat(has_nothing_to_do):
                    f.system.wait(f, queue + Queue.WAKE, shared + Shared.MUTEX)
                closed = queue[Queue.IS_CLOSED]
                with f.when(closed.eq(0)):
                    queue[Queue.IS_BUSY] = 1
            with f.when(closed.ne(0)):
                f.ret(0)
            with f.when(f.call(self.attempt, queue).ne(0)):
                f.ret(queue[Queue.HEAD])
            f.call(self.finish, queue, State.CLEAN)

    def emit_await(self) -> None:
        """`await(queue, job, is_alone)`: wait a while for a job, and run the short ones before it on this thread.

        With `is_alone` there is no worker to leave the others to, so it runs them all.
        """
        f, queue, shared = self.on_queue("await")
        state = f.parameters[1].pointer(int64) + Job.STATE
        is_alone = f.parameters[2].ne(0)
        may_run, outcome = Variable(f.constant(0)), Variable(f.constant(Waited.DONE))

        def look() -> None:
            head = queue[Queue.HEAD].pointer(int64)
            is_plain = head[Job.IS_SHORT].ne(0) & head[Job.NEEDS_PYTHON].eq(0)
            runnable = queue[Queue.IS_BUSY].eq(0) & (is_plain | is_alone)
            f.either(runnable, claim, lambda: f.either(queue[Queue.IS_STARTED].ne(0) | is_alone, sleep, give_up))

        def claim() -> None:
            queue[Queue.IS_BUSY] = 1
            may_run.set(1)

        def give_up() -> None:
            outcome.set(Waited.NEEDS_WORKER)

        def sleep() -> None:
            with f.when(queue[Queue.IS_BUSY].eq(0)):
                f.system.wake_all(f, queue + Queue.WAKE)
            f.system.wait(f, shared + Shared.PROGRESS, shared + Shared.MUTEX, _PATIENCE_NANOSECONDS)
            outcome.set(Waited.NOT_YET)

        with f.repeat(lambda: state.atomic_load().eq(State.PENDING)):
            with f.when(outcome.get().ne(Waited.DONE)):
                f.ret(outcome.get())
            may_run.set(0)
            with locked(f, shared), f.when(state.atomic_load().eq(State.PENDING)):
                f.either(queue[Queue.HEAD].eq(0), give_up, look)
            with f.when(may_run.get().ne(0)):
                troubled = f.call(self.attempt, queue).ne(0)
                with f.when(troubled & is_alone):
                    f.ret(Waited.NEEDS_PYTHON)
                f.call(self.finish, queue, troubled.select(f.constant(State.PENDING), State.CLEAN))
