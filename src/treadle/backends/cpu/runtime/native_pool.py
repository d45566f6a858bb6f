"""The native code that runs a program's steps, and shares each launch among a pool of threads.

Each thread starts on its own share of the tasks, so that from one launch to the next it tends to meet
the same rows, and then takes what is left of the others'. The launching thread never waits for a
helper to arrive, only for those that came to leave.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.runtime.records import (
    JOB_SLOT,
    MAX_OPERANDS,
    SCRATCH_SLOT,
    SYNC_WORDS,
    Job,
    Jump,
    Kind,
    Launch,
    Program,
    Shared,
    Stage,
)
from treadle.ir.dtypes import int64, uint8
from treadle.runtime.profiler import LOG_ENTRIES, Meter

#: A helper looks for work this many times (a few tenths of a millisecond) before it sleeps.
_SPINS = 8192
#: A spinning thread offers its core to others this often.
_SPINS_PER_YIELD = 256


def locked(f: Function, shared: Pointer) -> AbstractContextManager[None]:
    return f.system.holding(f, shared + Shared.MUTEX)


def _base(job: Pointer, slot: Value, scratch: Value) -> Value:
    return slot.eq(SCRATCH_SLOT).select(scratch, slot.eq(JOB_SLOT).select(job.address(), job[slot + Job.SLOTS]))


def _tested(f: Function, jump: Pointer, address: Value) -> Value:
    found = Variable(address.pointer(uint8).load().cast(int64))
    with f.when(jump[Jump.IS_BYTE].eq(0)):
        found.set(address.pointer(int64).load())
    return found.get()


class PoolEmitter:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.task = self.emit_task()
        self.share = self.emit_share()
        self.launch = self.emit_launch()
        self.run = self.emit_run()
        self.emit_help()

    def emit_task(self) -> Function:
        """Run one block of rows through every stage."""
        f = self.module.function("task", 4, exported=False)
        launch, job = (parameter.pointer(int64) for parameter in f.parameters[:2])
        number, scratch = f.parameters[2:]
        first = number * launch[Launch.BLOCK]
        last = (first + launch[Launch.BLOCK]).at_most(launch[Launch.ROWS])
        addresses = f.array(int64, MAX_OPERANDS)
        with f.loop(0, launch[Launch.STAGE_COUNT]) as position:
            stage = launch[position + Launch.STAGES].pointer(int64)
            with f.loop(0, stage[Stage.OPERAND_COUNT]) as index:
                operand = stage + (index * 3 + Stage.OPERANDS)
                addresses[index] = _base(job, operand[0], scratch) + operand[1] - operand[2] * first
            scale = stage[Stage.SCALE]
            failed = f.call(stage[Stage.FUNCTION], addresses, stage[Stage.SIZES], first * scale, last * scale, scratch)
            with f.when(failed.ne(0), rarely=True):
                (job + Job.HAS_FAULT).atomic_store(1)
        return f

    def emit_share(self) -> Function:
        """Take tasks of the open launch until none is left."""
        f = self.module.function("share", 3, exported=False)
        shared, thread, scratch = f.parameters[0].pointer(int64), *f.parameters[1:]
        threads, cancel = shared[Shared.THREADS], shared[Shared.CANCEL].pointer(int64)
        with f.loop(0, threads) as turn:
            owner = (thread + turn) % threads
            cursor = shared + (owner * SYNC_WORDS + Shared.CURSORS)
            end = shared[Shared.TASKS] * (owner + 1) // threads
            with f.repeat(lambda: (cursor.atomic_load() < end) & cancel.atomic_load().eq(0)):
                number = cursor.atomic("add", 1)
                with f.when(number < end):
                    f.call(self.task, shared[Shared.LAUNCH], shared[Shared.JOB], number, scratch)
        return f

    def emit_launch(self) -> Function:
        f = self.module.function("launch", 5, exported=False)
        shared, launch, job, cancel = (parameter.pointer(int64) for parameter in f.parameters[:4])
        scratch = f.parameters[4]
        tasks = (launch[Launch.ROWS] + launch[Launch.BLOCK] - 1) // launch[Launch.BLOCK]
        wants_pool = launch[Launch.IS_PARALLEL].ne(0) & (shared[Shared.THREADS] > 1)
        # While another stream has the pool, this one works alone.
        with f.when(wants_pool), f.when((shared + Shared.IS_TAKEN).atomic("xchg", 1).eq(0)):
            for field, record in ((Shared.LAUNCH, launch), (Shared.JOB, job), (Shared.CANCEL, cancel)):
                shared[field] = record.address()
            shared[Shared.TASKS] = tasks
            with f.loop(0, shared[Shared.THREADS]) as thread:
                shared[thread * SYNC_WORDS + Shared.CURSORS] = tasks * thread // shared[Shared.THREADS]
            shared[Shared.LAUNCHES] += 1
            (shared + Shared.OPEN).atomic_store(shared[Shared.LAUNCHES])
            with f.when((shared + Shared.SLEEPERS).atomic_load().ne(0)), locked(f, shared):
                f.system.wake_all(f, shared + Shared.POOL_WAKE)
            f.call(self.share, shared, 0, scratch)
            (shared + Shared.OPEN).atomic_store(0)
            spins = Variable(f.constant(0))
            with f.repeat(lambda: (shared + Shared.JOINED).atomic_load().ne(0)):
                self.spin(f, spins)
            (shared + Shared.IS_TAKEN).atomic_store(0)
            f.ret()
        with f.loop(0, tasks) as number, f.when(cancel.atomic_load().eq(0)):
            f.call(self.task, launch, job, number, scratch)
        return f

    def emit_run(self) -> Function:
        """Run a job from its current step. Returns 1 at a fault, a cancellation or a host step."""
        f = self.module.function("run", 3)
        shared, job = (parameter.pointer(int64) for parameter in f.parameters[:2])
        program = job[Job.PROGRAM].pointer(int64)
        with f.repeat(lambda: (job[Job.STEP] < program[Program.STEP_COUNT]) & job[Job.HAS_FAULT].eq(0)):
            step = job[Job.STEP]
            may_stop = step < program[Program.COMMIT]
            cancel = may_stop.select((job + Job.IS_CANCELLED).address(), (shared + Shared.NEVER).address())
            record, scratch = program[step + Program.STEPS].pointer(int64), f.parameters[2]
            with f.when(cancel.pointer(int64).atomic_load().ne(0) | record[0].eq(Kind.HOST)):
                f.ret(1)
            job[Job.STEPS_BEGUN] = job[Job.STEPS_BEGUN].at_least(step + 1)
            following = Variable(step + 1)
            with f.when(record[0].eq(Kind.JUMP)):
                found = _tested(f, record, _base(job, record[Jump.SLOT], scratch) + record[Jump.OFFSET])
                following.set(found.eq(record[Jump.VALUE]).select(step + 1, record[Jump.TARGET]))
            with f.when(record[0].eq(Kind.LAUNCH)):
                meter, start = record[Launch.METER], Variable(f.constant(0))
                with f.when(meter.ne(0), rarely=True):
                    start.set(f.system.now(f))
                f.call(self.launch, shared, record, job, cancel, scratch)
                with f.when(meter.ne(0), rarely=True):
                    _note(meter.pointer(int64), start.get(), f.system.now(f) - start.get())
                with f.when(cancel.pointer(int64).atomic_load().ne(0)):
                    f.ret(1)
            job[Job.STEP] = following.get()
        f.ret(job[Job.HAS_FAULT])
        return f

    def emit_help(self) -> None:
        """Emit a helper thread's main loop."""
        f = self.module.function("help", 3)
        shared, thread, scratch = f.parameters[0].pointer(int64), *f.parameters[1:]
        served, spins = Variable(f.constant(0)), Variable(f.constant(0))

        def is_open() -> Value:
            return (shared + Shared.IS_CLOSED).atomic_load().eq(0)

        def is_idle() -> Value:
            return ((shared + Shared.OPEN).atomic_load() <= served.get()) & is_open()

        with f.repeat(is_open):
            spins.set(0)
            with f.repeat(lambda: is_idle() & (spins.get() < _SPINS)):
                self.spin(f, spins)
            with f.when(is_idle()), locked(f, shared):
                (shared + Shared.SLEEPERS).atomic("add", 1)
                with f.when(is_idle()):
                    f.system.wait(f, shared + Shared.POOL_WAKE, shared + Shared.MUTEX)
                (shared + Shared.SLEEPERS).atomic("add", -1)
            # Join first and look second: a launch that is seen open then cannot end without this thread.
            (shared + Shared.JOINED).atomic("add", 1)
            launch = (shared + Shared.OPEN).atomic_load()
            with f.when(launch > served.get()):
                served.set(launch)
                f.call(self.share, shared, thread, scratch)
            (shared + Shared.JOINED).atomic("add", -1)

    def spin(self, f: Function, spins: Variable) -> None:
        spins.set(spins.get() + 1)
        if self.module.target.family == "x86_64":
            f.external("llvm.x86.sse2.pause", "void", [])
        elif self.module.target.family == "aarch64":  # whose `yield` takes no time on most cores
            f.external("llvm.aarch64.isb", "void", ["i32 15"])
        with f.when((spins.get() % _SPINS_PER_YIELD).eq(0)):
            f.system.yield_core(f)


def _note(meter: Pointer, start: Value, duration: Value) -> None:
    (meter + Meter.CALLS).atomic("add", 1)
    (meter + Meter.NANOSECONDS).atomic("add", duration)
    log = meter[Meter.LOG].pointer(int64)
    entry = log + ((log.atomic("add", 1) & (LOG_ENTRIES - 1)) * 3 + 1)
    entry[0], entry[1], entry[2] = meter[Meter.NUMBER], start, duration
