import os
import subprocess
import sys

import pytest
import random_programs

from treadle.backends.cpu.target import host_target


@pytest.mark.parametrize("seed", range(300))
def test_backends_agree(seed):
    random_programs.check(seed)


@pytest.mark.skipif(host_target().vector_bytes <= 32, reason="the other test is already no wider than AVX2")
def test_backends_agree_on_avx2_with_three_threads():
    environment = os.environ | {"TREADLE_CPU": "avx2", "TREADLE_NUM_THREADS": "3"}
    command = [sys.executable, random_programs.__file__, "300", "380"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
