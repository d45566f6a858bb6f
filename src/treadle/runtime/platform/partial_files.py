"""Writing a file under another name until it is whole, and removing those that killed processes left.

A writer holds its partial file by a lock, which the system drops however the process ends. So one that is not held
is abandoned. Some network file systems keep locks to one host, so another host's must be old as well.
"""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from treadle.ir.memo import Memo
from treadle.runtime.platform.host import create_held, host_name, remove_unless_held, rename

_PARTIAL = re.compile(r"\.treadle-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.tmp")
_OLD_SECONDS = 24 * 60 * 60

#: The (process, folder) pairs already swept. Once is enough, or writing many files to one folder would take quadratic
#: time.
_swept: Memo[tuple[int, str], None] = Memo(1024)


@contextmanager
def replacing(target: str, mode: int) -> Iterator[IO[bytes]]:
    """A new file with these permissions, less the umask, which is renamed to `target` if the block ends normally."""
    folder, host = os.path.dirname(target), f"{zlib.crc32(os.fsencode(host_name())):08x}"
    if (os.getpid(), folder) not in _swept:
        _sweep(folder, host)
        _swept.store((os.getpid(), folder), None)
    while True:
        partial = os.path.join(folder, f".treadle-{host}-{os.urandom(8).hex()}.tmp")
        try:
            with create_held(partial, mode) as file:
                if not os.path.exists(partial):  # another process swept it up before it was held
                    continue
                yield file
                file.flush()
                rename(partial, target)
                return
        except BaseException as error:
            with suppress(OSError):
                os.unlink(partial)
            if isinstance(error, OSError) and error.filename == partial:
                raise OSError(error.errno, error.strerror, target) from None
            raise


def _sweep(folder: str, host: str) -> None:
    with suppress(OSError):
        for found in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            with suppress(OSError):
                path = os.path.join(folder, found[0])
                if found["host"] == host or time.time() - os.lstat(path).st_mtime > _OLD_SECONDS:
                    remove_unless_held(path)
