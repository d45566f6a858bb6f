"""Memory that is mapped straight from the system, a page at a time."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from typing import Any

PAGE_BYTES = mmap.PAGESIZE
_HUGE_PAGE_BYTES = 2 << 20
_NO_ACCESS = 0

_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


def zeroed_pages(nbytes: int, *, prefers_huge: bool = False) -> Any:
    """A writable buffer that takes no room until it is touched. A forked child gets its own copy."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if prefers_huge and nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def forbid_page(address: int) -> bool:
    """Make any access to a page end the process. Returns whether the system agreed."""
    return not _mprotect(address, PAGE_BYTES, _NO_ACCESS)
