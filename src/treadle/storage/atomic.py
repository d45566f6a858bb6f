"""Replacing a file all at once, or not at all."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeAlias

from treadle.runtime.platform.partial_files import replacing

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, or of what that links to, if the block ends normally."""
    target = os.path.realpath(path)
    try:
        old = _replaceable(target)
        with replacing(target, 0o666 if old is None else 0o600) as file:
            if old is not None:
                _inherit(file.fileno(), old)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno and error.filename in (None, target):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    _sync_folder(os.path.dirname(target))


def _replaceable(target: str) -> os.stat_result | None:
    """The status of the old file, if any. A rename alone would replace a device, or a read-only file."""
    try:
        status = os.stat(target)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Take the old file's group, owner and permissions, as far as this user and file system allow."""
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    """Make the rename survive a power cut. Not every file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
