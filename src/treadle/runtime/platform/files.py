"""File ownership, and making a rename durable."""

from __future__ import annotations

import os
import stat
from contextlib import suppress


def inherit_access(descriptor: int, old: os.stat_result) -> None:
    """Take the old file's group, owner and permissions, as far as this user and file system allow."""
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def sync_folder(folder: str) -> None:
    """Make a rename in this folder survive a power cut. Not every file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
