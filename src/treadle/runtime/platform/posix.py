"""Linux and macOS."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import resource
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

assert sys.platform != "win32"

_HUGE_PAGE_BYTES = 2 << 20
_NO_ACCESS = 0

_libc = ctypes.CDLL(None)


def zeroed_pages(nbytes: int, *, prefers_huge: bool = False) -> Any:
    """A writable buffer that takes no room until it is touched. A forked child gets its own copy."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if prefers_huge and nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def forbid_page(address: int) -> bool:
    """Make any access to a page end the process. Returns whether the system agreed."""
    return not _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), _NO_ACCESS)


def around_fork(before: Callable[[], None], after: Callable[[bool], None]) -> None:
    """Call these on the thread that forks. `after` runs in both processes, and is told whether it is in the child."""
    os.register_at_fork(before=before, after_in_parent=partial(after, False), after_in_child=partial(after, True))


def host_name() -> str:
    return os.uname().nodename


def create_held(path: str, mode: int) -> IO[bytes]:
    """A new file with these permissions, less the umask. It is held until it is closed, or the process ends."""
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    with suppress(OSError):  # where there are no locks, no file is removed either
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def remove_unless_held(path: str) -> None:
    """Raises OSError if it is held."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.unlink(path)
    finally:
        os.close(descriptor)


def rename(source: str, target: str) -> None:
    """Put a held file in the place of another, all at once."""
    os.replace(source, target)


def sync_folder(folder: str) -> None:
    """Make a rename in this folder survive a power cut. Not every file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def inherit_access(file: IO[bytes], path: str, old: os.stat_result) -> None:
    """Take the group, owner and permissions of the old file at this path, as far as this user and file system allow."""
    with suppress(OSError):
        os.fchown(file.fileno(), -1, old.st_gid)
        os.fchown(file.fileno(), old.st_uid, -1)
    with suppress(OSError):
        os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def process_limits() -> str:
    """For an error message, the limits on this process's memory that its shell or its scheduler has set."""
    kinds = {resource.RLIMIT_AS: "address space (ulimit -v)", resource.RLIMIT_DATA: "data (ulimit -d)"}
    limits = {name: resource.getrlimit(kind)[0] for kind, name in kinds.items()}
    return " ".join(
        f"The limit on this process's {name} is {limit:,} bytes."
        for name, limit in limits.items()
        if limit != resource.RLIM_INFINITY
    )


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def fast_cores() -> int:
    """How many of those are worth a thread. Apple's efficiency cores would hold up every launch."""
    return _sysctl("hw.perflevel0.logicalcpu") or len(allowed_cores())


@cache
def cache_sizes(root: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> list[int]:
    """The bytes of a fast core's L1 and L2 data caches, or nothing if the system does not say."""
    l1, l2, sharers = (_sysctl(f"hw.perflevel0.{name}") for name in ("l1dcachesize", "l2cachesize", "cpusperl2"))
    if l1 and l2 and sharers:
        return [l1, l2 // sharers]
    try:
        caches = [
            [(folder / name).read_text().strip() for name in ("level", "type", "size")]
            for folder in root.glob("index*")
        ]
        sizes = {level: int(size.removesuffix("K")) << 10 for level, kind, size in caches if kind != "Instruction"}
        return [sizes["1"], sizes["2"]] if sizes["1"] and sizes["2"] else []
    except (OSError, ValueError, KeyError):
        return []


def _sysctl(name: str) -> int:
    """A number of macOS's, which has 4 or 8 bytes. It is 0 if there is none, and on any other system."""
    value, nbytes = ctypes.c_int64(), ctypes.c_size_t(8)
    if hasattr(_libc, "sysctlbyname"):
        _libc.sysctlbyname(name.encode(), ctypes.pointer(value), ctypes.pointer(nbytes), None, ctypes.c_size_t(0))
    return value.value
