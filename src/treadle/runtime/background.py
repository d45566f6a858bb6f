"""Starting a thread that the caller can do without."""

from __future__ import annotations

import threading
from collections.abc import Callable

from treadle.ir.interrupts import handlers_postponed
from treadle.runtime.state import runtime


def started(work: Callable[[], None], name: str) -> threading.Thread | None:
    """A new thread, unless the process is ending or the system will give no more."""
    if runtime.is_exiting:
        return None
    thread = threading.Thread(target=work, name=name, daemon=True)
    with handlers_postponed():
        try:
            thread.start()
        except RuntimeError:
            return None
    return thread
