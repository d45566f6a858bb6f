"""Windows. `posix.py` describes each function."""

from __future__ import annotations

import ctypes
import mmap
import msvcrt
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import IO, Any

assert sys.platform == "win32"

_GENERIC_WRITE, _DELETE = 0x40000000, 0x10000
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING = 1, 3
_FLAG_DELETE_ON_CLOSE, _FLAG_OPEN_REPARSE_POINT = 0x4000000, 0x200000
_PAGE_NOACCESS = 1
_DACL_SECURITY_INFORMATION = 4
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1
#: A file that is open cannot be replaced, and a virus scanner or an indexer opens each new one for a moment.
_RENAME_PAUSES = (0.001, 0.01, 0.1, 0.3, 0.6)

_kernel32, _advapi32 = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("advapi32")
_kernel32.CreateFileW.restype = _kernel32.GetCurrentProcess.restype = ctypes.c_ssize_t


class _ProcessorInformation(ctypes.Structure):
    """`SYSTEM_LOGICAL_PROCESSOR_INFORMATION`, as that of a cache."""

    _fields_ = (
        ("cores", c_uint64),
        ("relation", c_uint32),
        ("padding", c_uint32),
        ("level", c_uint8),
        ("ways", c_uint8),
        ("line_bytes", c_uint16),
        ("nbytes", c_uint32),
        ("kind", c_uint32),
    )


def zeroed_pages(nbytes: int, *, prefers_huge: bool = False) -> Any:
    return mmap.mmap(-1, nbytes)


def forbid_page(address: int) -> bool:
    return bool(_kernel32.VirtualProtect(c_void_p(address), c_size_t(1), _PAGE_NOACCESS, byref(c_uint32())))


def around_fork(before: Callable[[], None], after: Callable[[bool], None]) -> None:
    """Do nothing: no process forks."""


def host_name() -> str:
    return os.environ.get("COMPUTERNAME", "")


def _opened(path: str, access: int, sharing: int, disposition: int, flags: int = 0) -> int:
    handle = _kernel32.CreateFileW(path, access, sharing, None, disposition, flags, None)
    if handle == -1:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code), path, code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def create_held(path: str, mode: int) -> IO[bytes]:
    """Being open holds it. Python's own `open` would not let it be renamed meanwhile."""
    return open(path, "xb", opener=lambda name, flags: _opened(name, _GENERIC_WRITE, _SHARE_ALL, _CREATE_NEW))


def remove_unless_held(path: str) -> None:
    os.close(_opened(path, _DELETE, 0, _OPEN_EXISTING, _FLAG_DELETE_ON_CLOSE | _FLAG_OPEN_REPARSE_POINT))


def rename(source: str, target: str) -> None:
    for seconds in _RENAME_PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    return os.replace(source, target)


def sync_folder(folder: str) -> None:
    """Do nothing: a folder cannot be flushed, and NTFS keeps a journal of renames."""


def inherit_access(file: IO[bytes], path: str, old: os.stat_result) -> None:
    nbytes = c_uint32()
    _advapi32.GetFileSecurityW(path, _DACL_SECURITY_INFORMATION, None, 0, byref(nbytes))
    descriptor = ctypes.create_string_buffer(nbytes.value)
    if _advapi32.GetFileSecurityW(path, _DACL_SECURITY_INFORMATION, descriptor, nbytes, byref(nbytes)):
        _advapi32.SetFileSecurityW(file.name, _DACL_SECURITY_INFORMATION, descriptor)


def physical_memory() -> int:
    status = (c_uint64 * 8)(64)  # `MEMORYSTATUSEX`, which starts with its own size
    _kernel32.GlobalMemoryStatusEx(status)
    return status[1]


def process_limits() -> str:
    return ""


def allowed_cores() -> set[int]:
    """A mask tells of at most 64, so one that leaves none of those out stands for all."""
    own, system = c_uint64(), c_uint64()
    _kernel32.GetProcessAffinityMask(c_void_p(_kernel32.GetCurrentProcess()), byref(own), byref(system))
    return {n for n in range(os.cpu_count() or 1) if own.value == system.value or own.value >> n & 1}


def fast_cores() -> int:
    return len(allowed_cores())


@cache
def cache_sizes() -> list[int]:
    nbytes = c_uint32()
    _kernel32.GetLogicalProcessorInformation(None, byref(nbytes))
    records = (_ProcessorInformation * (nbytes.value // ctypes.sizeof(_ProcessorInformation)))()
    _kernel32.GetLogicalProcessorInformation(records, byref(nbytes))
    caches = (x for x in records if x.relation == _RELATION_CACHE and x.kind != _INSTRUCTION_CACHE and x.cores & 1)
    sizes = {x.level: x.nbytes for x in caches}
    return [sizes[1], sizes[2]] if sizes.get(1) and sizes.get(2) else []
