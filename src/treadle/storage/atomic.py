"""Replacing a file all at once, or not at all."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TypeAlias

from treadle.runtime.platform.host import inherit_access, sync_folder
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
                inherit_access(file, target, old)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno and error.filename in (None, target):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    sync_folder(os.path.dirname(target))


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
