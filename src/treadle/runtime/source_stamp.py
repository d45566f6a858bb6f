"""The compiler's own version, which in a checkout changes with every edit."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np

from treadle.ir.interrupts import handlers_postponed
from treadle.ir.scope import IMPORTED_AT, PACKAGE

_first: dict[str, str] = {}


def source_stamp() -> str | None:
    """A digest of the size and the time of each file. None if this process may be running an older one."""
    return _stamp(len(sys.modules))


@lru_cache(1)
def _stamp(modules: int) -> str | None:
    """It is taken again after any import, which may have read a file that has changed since."""
    files = []
    with handlers_postponed(), suppress(OSError):
        files = sorted(_files(PACKAGE))
    now = time.time_ns()  # a later time is that of another clock
    if not files or any(IMPORTED_AT <= changed <= now for _, status in files for changed in _times(status)):
        return None
    described = [(path, status.st_size, status.st_mtime_ns) for path, status in files]
    stamp = hashlib.sha256(ascii((sys.version, np.__version__, described)).encode()).hexdigest()
    return stamp if _first.setdefault("stamp", stamp) == stamp else None


def _times(status: os.stat_result) -> tuple[int, int]:
    """An installer may put a file in place with its old time of modification."""
    return status.st_mtime_ns, status.st_ctime_ns


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py"):
            yield entry.path, entry.stat()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files(entry.path)
