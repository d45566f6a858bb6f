"""The demo's training throughput on two ranks of one thread each, against one such rank.

Run it as `python benchmarks/ranks.py`, with the extra `mpi`. Each rank has a batch of its own.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from contest import publish
from report import table

TRAINING = """
import sys, numpy as np, treadle as td
from treadle.demo import training
from treadle.demo.model import GPT, Config
tokens = np.random.default_rng(0).integers(100, size=100_000, dtype=np.int32)
speed = training.train(GPT(Config(100, training.CONTEXT)), tokens, int(sys.argv[1]), seed=0)
if td.distributed.init().rank == 0:
    print(speed)
"""


def tokens_per_second(mpiexec: str, ranks: int, steps: int) -> float:
    """On this host alone, through shared memory."""
    launcher = ["timeout", "600", mpiexec, "-launcher", "fork", "-iface", "lo", "-n", str(ranks)]
    done = subprocess.run(
        [*launcher, sys.executable, "-c", TRAINING, str(steps)],
        env=os.environ | {"TREADLE_NUM_THREADS": "1", "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if mpiexec is None:
        sys.exit("There is no mpiexec beside this Python: pip install 'treadle[mpi]'")
    rounds = [[tokens_per_second(mpiexec, n, arguments.steps) for n in (1, 2)] for _ in range(arguments.rounds)]
    one, two = map(statistics.median, zip(*rounds))
    row = ["tokens a second", f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}"]
    publish(__file__, table(["the demo's training", "one rank", "two ranks", "ratio"], [row]), not sys.argv[1:])


if __name__ == "__main__":
    main()
