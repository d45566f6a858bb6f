"""Memory for debugging, in which a stray access ends the process and a stray read of fresh memory gives NaN."""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import Any

_NO_ACCESS = 0
#: As a float of any width this is NaN, and as a signed integer -1.
_POISON = 0xFF


def chosen_side() -> str | None:
    """The end of each buffer that `TREADLE_GUARD_PAGES` wants a guard page to touch."""
    side = os.environ.get("TREADLE_GUARD_PAGES", "").strip()
    if side not in ("", "before", "after"):
        raise ValueError(f'TREADLE_GUARD_PAGES must be "before" or "after", but it is "{side}".')
    return side or None


def guarded(nbytes: int, side: str) -> tuple[Any, int]:
    """A mapping of its own, and the address in it of so many bytes. They are aligned only as their count is."""
    page = mmap.PAGESIZE
    room = -(-nbytes // page) * page
    try:
        mapping = mmap.mmap(-1, page + room + page, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot map {nbytes:,} bytes between guard pages: {error.strerror}.") from None
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + page
    ctypes.memset(start, _POISON, room)
    for guard in (start - page, start + room):
        if _mprotect(guard, page, _NO_ACCESS):
            raise MemoryError("Cannot make a guard page. The process has too many mappings (see vm.max_map_count).")
    return mapping, start if side == "before" else start + room - nbytes


_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)
