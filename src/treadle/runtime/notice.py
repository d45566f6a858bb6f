"""Telling a person at a terminal why the program is standing still."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from treadle.runtime.background import started

PATIENCE_SECONDS = 3.0

_unsaid = ["Treadle is compiling. It keeps the code, so the next run will start sooner."]


@contextmanager
def notice_if_slow() -> Iterator[None]:
    """It is given once in a process."""
    ended = threading.Event()
    try:
        if _unsaid and _is_watched():
            started(partial(_say_unless, ended), "treadle-notice")
        yield
    finally:
        ended.set()


def _is_watched() -> bool:
    with suppress(AttributeError, ValueError):  # there may be no such stream, or it may be closed
        return sys.stderr.isatty()
    return False


def _say_unless(ended: threading.Event) -> None:
    if not ended.wait(PATIENCE_SECONDS):
        with suppress(IndexError, OSError, ValueError):
            print(_unsaid.pop(), file=sys.stderr, flush=True)
