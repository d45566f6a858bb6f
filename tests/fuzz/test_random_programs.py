import os
import subprocess
import sys

import pytest

from tests.fuzz import machines, random_programs
from treadle.backends.cpu.llvm.target import host_target


@pytest.mark.slow
def test_backends_agree_in_a_run_that_reaches_every_routine_and_every_path():
    machines.reached.clear()
    paths = (machines.PATHS | machines.ALGORITHMS).keys()
    for seed in range(1000):
        random_programs.check(seed)
        if seed >= 250 and paths <= machines.reached:
            break
    assert paths - machines.reached == set()


@pytest.mark.parametrize(
    ("side", "processor", "first"), [("after", "", 1000), ("before", "", 1040), ("after", "avx2", 1080)]
)
@pytest.mark.slow
def test_backends_agree_between_guard_pages(side, processor, first):
    if processor and host_target().vector_bytes <= 32:
        pytest.skip("the other tests are already no wider than AVX2")
    environment = os.environ | {"TREADLE_GUARD_PAGES": side, "TREADLE_CPU": processor}
    command = [sys.executable, "-m", random_programs.__name__, str(first), str(first + 40)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
