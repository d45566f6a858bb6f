import os
import subprocess
import sys

import pytest

from tests.fuzz import machines, random_programs
from treadle.backends.cpu.llvm.target import host_target


def test_backends_agree_in_a_run_that_reaches_every_routine_and_every_path():
    machines.reached.clear()
    for seed in range(250):
        random_programs.check(seed)
    assert (machines.PATHS | machines.ALGORITHMS).keys() - machines.reached == set()


@pytest.mark.parametrize(
    ("side", "processor", "first"), [("after", "", 250), ("before", "", 290), ("after", "avx2", 330)]
)
def test_backends_agree_between_guard_pages(side, processor, first):
    if processor and host_target().vector_bytes <= 32:
        pytest.skip("the other tests are already no wider than AVX2")
    environment = os.environ | {"TREADLE_GUARD_PAGES": side, "TREADLE_CPU": processor}
    command = [sys.executable, "-m", random_programs.__name__, str(first), str(first + 40)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
