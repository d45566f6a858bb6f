"""Ending the whole job when one rank cannot go on, since the others would wait for it for ever."""

from __future__ import annotations

import atexit
import os
import sys
from types import TracebackType

from treadle.core import evaluation
from treadle.distributed import ordering
from treadle.distributed.world import Intent, World
from treadle.runtime import stream as streams


def guard(world: World) -> None:
    """From now on this process ends only together with the others. A forked child is none of the job's."""
    process, show = os.getpid(), sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            show(kind, error, traceback)
        finally:
            if os.getpid() == process:
                world.abort(f"rank {world.rank} raised {kind.__name__}, so the job ends.")

    def on_exit() -> None:
        if os.getpid() == process and not world.is_finalized:
            _leave(world)

    sys.excepthook = on_exception
    atexit.register(on_exit)  # mpi4py finalises MPI only after every such function
    ordering.watch_calls()


def require_in_step(world: World) -> None:
    """A rank that has left out a collective would pair its next one with the wrong one of the others'."""
    if reason := ordering.skipped():
        world.abort(f"a call with collectives failed on rank {world.rank}, so the job ends. {reason}")


def _leave(world: World) -> None:
    """Exiting is the last collective, so a rank that waits in another one hears of it."""
    try:
        evaluation.compute([])
        for job in streams.queued_jobs():
            if job.executable.options.updates:
                streams.wait(job)
        require_in_step(world)
        world.agree(Intent("the end of its program"), is_urgent=False)
    except BaseException as error:
        world.abort(f"rank {world.rank} raised {error!r} as it was finishing, so the job ends.")
