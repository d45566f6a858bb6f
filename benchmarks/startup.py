"""From the start of a process to the result of a dumped ResNet-18, with a warm code cache.

Run it as `python benchmarks/startup.py`. It prints the median of each phase over fresh processes.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import treadle as td

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from resnet import ResNet18

SHAPE = (1, 3, 224, 224)
RUNS = 7
SCRIPT = f"""
import sys, time
marks = [time.monotonic()]
import numpy as np
marks.append(time.monotonic())
import treadle as td
marks.append(time.monotonic())
program = td.load_program(sys.argv[1])
marks.append(time.monotonic())
td.ones(1).numpy()
marks.append(time.monotonic())
program.peak_memory
marks.append(time.monotonic())
program(np.ones({SHAPE}, np.float32)).numpy()
print([*marks, time.monotonic()])
"""
PHASES = ["start Python", "import NumPy", "import Treadle", "load_program", "start the backend", "plan and link", "run"]


def phases(path: Path, environment: dict[str, str]) -> list[float]:
    """The seconds of each phase, and their total. Processes share the monotonic clock."""
    start = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, path], env=environment)
    marks = [start, *json.loads(output)]
    return [*(after - before for before, after in pairwise(marks)), marks[-1] - start]


def main() -> None:
    program, columns = td.jit(ResNet18(1000).eval()).trace(td.ShapeDtype(SHAPE, td.float32)), []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "resnet.safetensors")
        # Python's own cache of bytecode is warm too, as it is after an installation.
        environment = os.environ | {"TREADLE_CACHE_DIR": directory, "PYTHONPYCACHEPREFIX": directory}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        for optimize in (False, True):
            program.dump(path, optimize_for_inference=optimize)
            phases(path, environment)  # fills the cache
            columns.append([statistics.median(x) for x in zip(*(phases(path, environment) for _ in range(RUNS)))])
    print("| phase | as traced, ms | for inference, ms |\n|---|--:|--:|")
    for name, plain, optimized in zip([*PHASES, "total"], *columns):
        print(f"| {name} | {plain * 1e3:.0f} | {optimized * 1e3:.0f} |")


if __name__ == "__main__":
    main()
