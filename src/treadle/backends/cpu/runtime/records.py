"""The records that Python and the native runtime share. Each is an array of int64, indexed by these."""

from __future__ import annotations

from enum import IntEnum

from treadle.compiler.steps.steps import SCRATCH

#: Room for a mutex or a condition variable on any platform, and a whole number of cache lines.
SYNC_WORDS = 16
MAX_THREADS = 1024
MAX_OPERANDS = 512


class Job(IntEnum):
    """A job's fields. The slots follow, then two words for each check (flag and culprit), then the dependencies."""

    STATE = 0
    NEXT = 1
    NEEDS_PYTHON = 2
    IS_CANCELLED = 3
    HAS_FAULT = 4
    STEP = 5
    DEPENDENCY_COUNT = 6
    IS_SHORT = 7  # a waiting thread may run it, instead of the worker
    DEPENDENCIES_AT = 8
    PROGRAM = 9
    STEPS_BEGUN = 10  # one more than the furthest step that has run at all
    SLOTS = 11


class State(IntEnum):
    PENDING = 0
    CLEAN = 1
    SPOILED = 2  # some output failed


class Program(IntEnum):
    STEP_COUNT = 0
    COMMIT = 1  # from this step on, the program runs to its end
    STEPS = 2


class Kind(IntEnum):
    """The first word of a step's record."""

    LAUNCH = 0
    JUMP = 1
    HOST = 2  # Python does it


class Launch(IntEnum):
    ROWS = 1
    BLOCK = 2  # rows in one task
    IS_PARALLEL = 3
    METER = 4  # the address of a profiler's counters, or 0
    STAGE_COUNT = 5
    STAGES = 6


class Jump(IntEnum):
    """Go to the target, unless the word or the byte at `slots[slot] + offset` has the value."""

    TARGET = 1
    SLOT = 2
    OFFSET = 3
    IS_BYTE = 4
    VALUE = 5


class Stage(IntEnum):
    """Each operand is (slot, offset, drift), at `slots[slot] + offset - drift * first row of the task`."""

    FUNCTION = 0
    SCALE = 1  # its own rows for each of the launch's
    SIZES = 2
    OPERAND_COUNT = 3
    OPERANDS = 4


#: Slots that stand for the running thread's scratch memory, and for the job's own record.
SCRATCH_SLOT, JOB_SLOT = SCRATCH, -4


class Queue(IntEnum):
    HEAD = 0
    TAIL = 1
    IS_BUSY = 2  # some thread is running the head
    IS_STARTED = 3  # the worker is to run what is queued
    IS_CLOSED = 4
    SCRATCH = 5
    SHARED = 6
    WAKE = 8  # a condition variable
    WORDS = 8 + SYNC_WORDS


class Shared(IntEnum):
    """The process's one lock, and its thread pool."""

    MUTEX = 0
    PROGRESS = SYNC_WORDS  # a condition variable: some job is done
    POOL_WAKE = 2 * SYNC_WORDS  # a condition variable: there is work for the helpers
    OPEN = 3 * SYNC_WORDS  # the number of the launch that helpers may join, or 0
    IS_CLOSED = OPEN + 1
    LAUNCH = OPEN + 2
    JOB = OPEN + 3
    CANCEL = OPEN + 4
    TASKS = OPEN + 5
    THREADS = OPEN + 6
    JOINED = 4 * SYNC_WORDS  # helpers inside the launch
    IS_TAKEN = 5 * SYNC_WORDS
    LAUNCHES = IS_TAKEN + 1
    SLEEPERS = IS_TAKEN + 2
    NEVER = IS_TAKEN + 3  # a cancel flag that stays 0
    CURSORS = 6 * SYNC_WORDS  # the next task of each thread's share, `SYNC_WORDS` apart
    WORDS = CURSORS + MAX_THREADS * SYNC_WORDS


class Waited(IntEnum):
    DONE = 0
    NOT_YET = 1
    NEEDS_WORKER = 2
    NEEDS_PYTHON = 3  # the first job needs Python, and the caller must `finish` it


#: The runtime's exported functions, and how many arguments each takes.
ENTRY_POINTS = {
    "fill": 2,
    "run": 3,
    "help": 3,
    "initialize": 2,
    "push": 2,
    "signal": 3,
    "finish": 2,
    "serve": 1,
    "await": 3,
}


#: The name of the function that runs a stage.
ENTRY = "stage"


def faults_at(blocks: int) -> int:
    """The word of a job's record at which the checks report, after those of these blocks and the workspace."""
    return Job.SLOTS + blocks + 1
