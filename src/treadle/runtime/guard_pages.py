"""Memory for debugging, in which a stray access ends the process and a stray read of fresh memory gives NaN."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from treadle.runtime.platform.host import PAGE_BYTES, forbid_page, zeroed_pages

#: As a float of any width this is NaN, and as a signed integer -1.
_POISON = 0xFF


def chosen_side() -> str | None:
    """The end of each buffer that `TREADLE_GUARD_PAGES` wants a guard page to touch."""
    side = os.environ.get("TREADLE_GUARD_PAGES", "").strip()
    if side not in ("", "before", "after"):
        raise ValueError(f'TREADLE_GUARD_PAGES must be "before" or "after", but it is "{side}".')
    return side or None


def guarded(nbytes: int, side: str) -> tuple[Any, int]:
    """Map `nbytes` between guard pages. Returns the mapping and their address, aligned only as `nbytes` is."""
    page = PAGE_BYTES
    room = -(-nbytes // page) * page
    try:
        mapping = zeroed_pages(page + room + page)
    except OSError as error:
        raise MemoryError(f"Cannot map {nbytes:,} bytes between guard pages: {error.strerror}.") from None
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + page
    ctypes.memset(start, _POISON, room)
    for guard in (start - page, start + room):
        if not forbid_page(guard):
            raise MemoryError("Cannot make a guard page. The process has too many mappings (see vm.max_map_count).")
    return mapping, start if side == "before" else start + room - nbytes
