"""Compiled code on disk, shared between processes.

An entry is named by the hash of its key, and holds a checksum followed by the payload. It appears by
an atomic rename, so no reader waits. The cache only ever saves time: any trouble counts as a miss. Signal
handlers are postponed meanwhile, since a `TimeoutError` from one is an `OSError` too.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from treadle.ir.interrupts import handlers_postponed
from treadle.runtime.platform.partial_files import replacing

DEFAULT_LIMIT = 256 << 20

_DIGEST_BYTES = 32
#: Eviction touches these names only, since the directory may be one that the user keeps other things in.
_OURS = re.compile(r"[0-9a-f]{64}\.code")
#: A file with a byte for each block that any process has written since the directory was last measured.
_TALLY, _BLOCK = "treadle.tally", 4096


def default_directory() -> Path | None:
    if chosen := os.environ.get("TREADLE_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    try:
        import platformdirs

        directory = platformdirs.user_cache_path("treadle")
    except (ImportError, OSError, RuntimeError, KeyError):
        return None
    return directory if directory.is_absolute() else None


class CodeCache:
    def __init__(self, directory: Path | None, limit: int = DEFAULT_LIMIT) -> None:
        self.directory = directory
        self.limit = limit

    def load(self, key: str) -> bytes | None:
        if self.directory is None:
            return None
        path = self.directory / _name(key)
        entry = b""
        with handlers_postponed(), suppress(OSError):
            entry = path.read_bytes()
        payload = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _checksum(path.name, payload):
            return None
        with handlers_postponed(), suppress(OSError):
            os.utime(path)
        return payload

    def store(self, key: str, payload: bytes) -> None:
        if self.directory is None or sys.is_finalizing():  # by when even `open` may be gone
            return
        name = _name(key)
        with handlers_postponed(), suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(str(self.directory / name), 0o600) as file:
                file.write(_checksum(name, payload) + payload)
            with open(self.directory / _TALLY, "ab", buffering=0) as tally:
                is_due = not tally.tell()
                tally.write(bytes(_on_disk(_DIGEST_BYTES + len(payload)) // _BLOCK))
                if is_due or tally.tell() * _BLOCK > self.limit // 8:
                    tally.truncate(1)
                    self._evict(self.directory)

    def _evict(self, directory: Path) -> None:
        """Remove the least recently used entries, leaving room for an eighth of the limit."""
        entries = []
        for entry in os.scandir(directory):
            if _OURS.fullmatch(entry.name):
                with suppress(OSError):
                    status = entry.stat()
                    entries.append((status.st_mtime, _on_disk(status.st_size), entry.path))
        excess = sum(size for _, size, _ in entries) + self.limit // 8 - self.limit
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            with suppress(OSError):
                os.unlink(path)
            excess -= size


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _BLOCK) * _BLOCK


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest() + ".code"


def _checksum(name: str, payload: bytes) -> bytes:
    """An entry's checksum. It covers the name too, so that one entry copied over another is refused."""
    return hashlib.sha256(name.encode() + payload).digest()
