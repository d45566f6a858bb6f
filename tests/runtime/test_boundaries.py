"""What ties Treadle to one operating system, or to one interpreter, stays in one place."""

import re
from pathlib import Path

import treadle

PACKAGE = Path(treadle.__file__).parent

POSIX = r"""
    \b(import|from)\ (fcntl|resource|mmap|posix|pwd|grp|termios)\b | \b(fcntl|mmap)\. | \b(RLIMIT|MAP|MADV)_[A-Z]
    | \b(sysconf|register_at_fork|uname|fchown|fchmod|mprotect|O_NOFOLLOW|O_NONBLOCK|clock_gettime)\b
    | \b(pthread|sched)_ | \bCLOCK_ | CDLL\(None\) | "/(proc|sys)/
"""


def files_that_name(pattern):
    found = (path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text(), re.VERBOSE))
    return {path.relative_to(PACKAGE).as_posix() for path in found}


def test_only_the_platform_package_names_the_operating_system():
    assert {name.rpartition("/")[0] for name in files_that_name(POSIX)} == {"runtime/platform"}


def test_one_module_reads_reference_counts():
    assert files_that_name("getrefcount") == {"runtime/references.py"}


def test_no_module_reads_bytecode():
    assert files_that_name(r"\b(import|from)\ (dis|opcode)\b | \bco_code\b") == set()
