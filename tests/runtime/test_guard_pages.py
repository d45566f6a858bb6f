import os
import signal
import subprocess

import pytest

from tests.support.helpers import python_command, run_python

START = """
import ctypes
from treadle.runtime.memory import allocator
block = allocator.allocate(100)
address = block.address
print(ctypes.string_at(address, 100) == bytes([255]) * 100, flush=True)
"""


@pytest.mark.parametrize(
    ("side", "stray"),
    [
        ("after", "ctypes.string_at(address + 99, 2)"),
        ("before", "ctypes.memset(address - 1, 0, 1)"),
        ("after", "del block; allocator.collect(); ctypes.string_at(address, 2)"),
    ],
)
@pytest.mark.posix
def test_a_stray_access_ends_the_process(side, stray, tmp_path):
    environment = os.environ | {"TREADLE_GUARD_PAGES": side}
    done = subprocess.run(python_command(START + stray), env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGSEGV, "True\n")


def test_a_loop_reads_only_the_one_byte_of_its_condition():
    code = """
    x, n = td.while_loop(lambda c: c[1] < 3, lambda c: (c[0] @ c[0], c[1] + 1), (td.eye(200), 0))
    print(x.sum().item(), n.item(), td.get_cache_memory())
    """
    assert run_python(code, TREADLE_GUARD_PAGES="after") == "200.0 3 0"


def test_a_wrong_setting_is_refused():
    done = subprocess.run(python_command(""), env=os.environ | {"TREADLE_GUARD_PAGES": "1"}, capture_output=True)
    assert b'TREADLE_GUARD_PAGES must be "before" or "after", but it is "1"' in done.stderr
