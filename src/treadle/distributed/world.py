"""All that is asked of MPI: moving bytes, agreeing on what comes next, and ending the job."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from treadle.ir.graph.node import NDArray
from treadle.ir.scope import here

T = TypeVar("T")

#: A launcher drops the output that it has not passed on when the job is aborted.
_SECONDS_FOR_OUTPUT = 0.2
_SECONDS_BETWEEN_POLLS = 0.005


class Intent(NamedTuple):
    """What a rank is about to do. Ranks must agree on all of it but the `place`."""

    action: str
    operands: tuple[str, ...] = ()
    place: str = ""


class World:
    """The MPI communicator. The arrays that it moves must be contiguous, and under 2 GiB for each rank."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # the second is for a missing MPI library
            raise ImportError(
                "This process was started by an MPI launcher, so td.distributed needs mpi4py and an MPI library. "
                f"Install the extra `mpi`: pip install 'treadle[mpi]'{here()}"
            ) from error
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise RuntimeError(
                "td.distributed calls MPI from the threads of streams, but MPI was started for one thread alone. "
                f'Leave mpi4py.rc.thread_level at "multiple".{here()}'
            )
        self._mpi = MPI
        self._all = MPI.COMM_WORLD.Dup()  # so that the user's own messages cannot mix with these
        self.rank, self.size = self._all.Get_rank(), self._all.Get_size()
        self.library = " ".join(MPI.Get_library_version().splitlines()[0].split())

    @property
    def is_finalized(self) -> bool:
        return self._mpi.Is_finalized()

    def on_this_host(self, value: T) -> tuple[list[T], int]:
        """The value of each rank that shares this one's memory, and the position of its own."""
        local: Any = self._all.Split_type(self._mpi.COMM_TYPE_SHARED)
        found = local.allgather(value), local.Get_rank()
        local.Free()
        return found

    def gather(self, own: NDArray, rows: NDArray) -> None:
        """All-gather: fill row `r` with the `own` of rank `r`."""
        self._all.Allgather(_bytes(own), _bytes(rows))

    def transpose(self, given: NDArray, rows: NDArray) -> None:
        """All-to-all: fill row `r` with the row that rank `r` gives for this rank."""
        self._all.Alltoall(_bytes(given), _bytes(rows))

    def spread(self, array: NDArray, root: int) -> None:
        """Broadcast: fill the array with the root's."""
        self._all.Bcast(_bytes(array), root)

    def agree(self, intent: Intent, *, is_urgent: bool = True) -> None:
        """Wait for every rank, and end the job unless they intend the same. MPI's own waiting keeps a core busy."""
        own = hashlib.blake2b("\n".join((intent.action, *intent.operands)).encode(), digest_size=16).digest()
        digests = bytearray(len(own) * self.size)
        request = self._all.Iallgather(own, digests)
        while not (is_urgent or request.Test()):
            time.sleep(_SECONDS_BETWEEN_POLLS)
        request.Wait()
        if digests != own * self.size:
            intents = self._all.allgather(intent)
            if self.rank:
                self._all.Barrier()  # which rank 0 never reaches, so that it is sure to be heard
            self.abort(disagreement(intents))

    def abort(self, message: str) -> NoReturn:
        """End every process of the job."""
        with suppress(AttributeError, OSError, ValueError):  # the output may be closed
            sys.stdout.flush()
        with suppress(AttributeError, OSError, ValueError):
            print(f"Treadle: {message}\n", end="", file=sys.stderr, flush=True)
        time.sleep(_SECONDS_FOR_OUTPUT)
        if not self.is_finalized:
            self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)


def _bytes(array: NDArray) -> NDArray:
    """The array as bytes, so that MPI need know no dtype, such as bfloat16."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def disagreement(intents: list[Intent]) -> str:
    """A message that lists what each rank intends. For a tree, it shows the first array on which they differ."""
    longest = max(len(intent.operands) for intent in intents)
    first = next((n for n in range(longest) if len({x.operands[n : n + 1] for x in intents if x.operands}) > 1), 0)
    ranks: dict[str, list[str]] = {}
    for rank, (action, operands, place) in enumerate(intents):
        shown = list(operands[first : first + 1])
        if operands and longest > 1:
            shown.append(f"a tree of {len(operands)} array{'s' * (len(operands) > 1)}")
        ranks.setdefault(f"{action}{' of ' * bool(shown)}{' in '.join(shown)}{place}", []).append(str(rank))
    views = "".join(f"\n  rank{'s' * (len(own) > 1)} {', '.join(own)}: {view}" for view, own in ranks.items())
    return (
        "the ranks disagree, so the job ends. Each must call the same collectives in the same order, "
        f"with the same shapes, dtypes and root.{views}"
    )
