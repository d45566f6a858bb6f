"""Work that a fork must not cut in two, since it takes locks that the child would never see released."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from treadle.ir.interrupts import collector_paused, handlers_postponed


class ForkBarrier:
    """Any number of threads may be `holding` it at once, so none waits for another."""

    def __init__(self) -> None:
        self._gate = threading.RLock()
        self._holders: set[Any] = set()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """It does not nest. Code that ran in here and waited for the edges lock would deadlock with a fork."""
        own = threading.RLock()
        with handlers_postponed(), collector_paused(), own:
            try:
                with self._gate:
                    self._holders.add(own)
                yield
            finally:
                self._holders.discard(own)

    def close(self) -> None:
        """Wait for the holders, and admit no more. Ctrl-C cannot stop the fork, and so must not end the wait."""
        self._gate.acquire()
        for holder in list(self._holders):
            while holder in self._holders and not holder._is_owned():
                with suppress(KeyboardInterrupt), holder:
                    self._holders.discard(holder)

    def open(self) -> None:
        self._gate.release()
