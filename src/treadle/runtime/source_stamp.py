"""The compiler's own version, which in a checkout changes with every edit."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from treadle.ir.scope import IMPORTED_AT, PACKAGE


def source_stamp() -> str | None:
    """A digest of the size and the time of each file. None if this process may be running an older one."""
    return _stamp(len(sys.modules))


@lru_cache(1)
def _stamp(modules: int) -> str | None:
    """It is taken again after any import, which may have read a file that has changed since."""
    try:
        files = sorted(_files(PACKAGE))
    except OSError:
        return None
    if not files or max(changed for *_, changed in files) >= IMPORTED_AT:
        return None
    return hashlib.sha256(ascii((sys.version, np.__version__, files)).encode()).hexdigest()


def _files(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py"):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files(entry.path)
