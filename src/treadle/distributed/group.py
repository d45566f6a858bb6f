"""Joining the processes that a launcher has started."""

from __future__ import annotations

import os
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cache

from treadle.core.requests import set_num_threads
from treadle.distributed import ending
from treadle.distributed.world import World
from treadle.ir.graph.node import edges_lock
from treadle.ir.scope import here
from treadle.runtime.platform.host import allowed_cores
from treadle.runtime.platform.resources import usable_cores

#: Where launchers say how many processes they started: MPICH's and Intel's, Open MPI's, MVAPICH's and Slurm's.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
#: What other launchers set, which leave the count to MPI.
_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK")


@dataclass(frozen=True)
class Group:
    """The processes of a job. There are `size` of them, and this is number `rank`, counting from 0."""

    rank: int
    size: int


def init() -> Group:
    """Join the other processes of the job, the first time that it is called, and say which one this is."""
    world = joined()
    return Group(world.rank, world.size) if world else Group(0, 1)


def joined() -> World | None:
    """The connection to the other processes, if there are any."""
    with edges_lock:
        return _join()


def _launched() -> int | None:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()), None)


@cache
def _join() -> World | None:
    launched = _launched()
    if launched == 1 or not (launched or any(name in os.environ for name in _RANK_VARIABLES)):
        return None
    world = World()
    if launched and world.size != launched:
        raise RuntimeError(
            f"The launcher started {launched} processes, but MPI connects {world.size}. Use the launcher that "
            f"belongs to the library that mpi4py has loaded, which is {world.library}.{here()}"
        )
    if world.size == 1:
        return None
    ending.guard(world)
    threads = share_of_cores(*world.on_this_host(allowed_cores()), usable_cores())
    if threads and not os.environ.get("TREADLE_NUM_THREADS", "").strip():
        set_num_threads(threads)
    return world


def share_of_cores(affinities: Sequence[Set[int]], position: int, usable: int) -> int | None:
    """The threads for one of a host's processes, given the cores that each may run on. None if it has its own."""
    sharers = sum(not cores.isdisjoint(affinities[position]) for cores in affinities)
    return max(usable // sharers, 1) if sharers > 1 else None


if (_launched() or 1) > 1:
    ending.end_job_on_exception()
