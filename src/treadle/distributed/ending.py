"""Ending the whole job when one rank cannot go on, since the others would wait for it for ever."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from collections.abc import Callable
from types import TracebackType

from treadle.core import evaluation
from treadle.distributed import ordering
from treadle.distributed.world import Intent, World
from treadle.runtime import stream as streams

_endings: list[Callable[[str], None]] = []


def end_job_on_exception() -> None:
    """End the job on an uncaught exception before the ranks connect: die of a signal, which the launcher notices."""

    def die(reason: str) -> None:
        print(f"Treadle: a rank {reason} before it joined the others, so the job ends.", file=sys.stderr, flush=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    _on_exception(die)


def guard(world: World) -> None:
    """From now on this process ends only together with the others. A forked child is not part of the job."""
    process = os.getpid()

    def on_exit() -> None:
        if os.getpid() == process and not world.is_finalized:
            _leave(world)

    _on_exception(lambda reason: world.abort(f"rank {world.rank} {reason}, so the job ends."))
    atexit.register(on_exit)  # mpi4py finalises MPI only after every such function
    ordering.watch_calls()


def _on_exception(end: Callable[[str], None]) -> None:
    """Call this after showing an uncaught exception, in place of whatever was given before."""
    process, show = os.getpid(), sys.excepthook
    _endings.append(end)

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            show(kind, error, traceback)
        finally:
            if os.getpid() == process:
                _endings[-1](f"raised {kind.__name__}")

    sys.excepthook = hook


def require_in_step(world: World) -> None:
    """End the job if this rank has skipped a collective, since its next would be paired with the wrong one."""
    if reason := ordering.skipped():
        world.abort(f"a call with collectives failed on rank {world.rank}, so the job ends. {reason}")


def _leave(world: World) -> None:
    """Announce the exit as a last collective, so that a rank which waits in another one finds out."""
    try:
        evaluation.start_all_deferred()
        for job in streams.queued_jobs():
            if job.executable.options.updates:
                streams.wait(job)
        require_in_step(world)
        world.agree(Intent("the end of its program"), is_urgent=False)
    except BaseException as error:
        world.abort(f"rank {world.rank} raised {error!r} as it was finishing, so the job ends.")
