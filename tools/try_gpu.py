"""Run the GPU's tests and then its benchmark within eight minutes, and write a report. It installs nothing.

It needs NumPy, llvmlite, ml_dtypes, pytest, and CuPy or pyopencl. Tests whose oracle is missing are skipped, as are
those that the time does not reach, and the report counts both.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from treadle.runtime.platform.resources import usable_cores  # noqa: E402

#: The shares of the time after which no test begins, the tests are stopped, and the benchmark is.
LAST_TEST, TESTS_END, BENCHMARK_END = 0.55, 0.7, 0.98
MAX_PROCESSES = 8
MARKED = ("mark.gpu", "mark.any_device")
OUTCOME = re.compile(r" ((?:PASSED|FAILED|ERROR|SKIPPED).*?)\[ *\d+%\]")
DESCRIBE = """
import sys, llvmlite, numpy
from treadle.backends import load_backend
print(load_backend("gpu").driver.description, end=", with ")
print(f"Python {sys.version.split()[0]}, NumPy {numpy.__version__} and llvmlite {llvmlite.__version__}.")
"""


class Process:
    """A Python in the checkout, whose output goes to a file."""

    def __init__(self, log: Path, *arguments: str | Path) -> None:
        paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": paths, "TREADLE_CACHE_DIR": str(log.parent / "cache"), "PYTHONUTF8": "1"}
        settings |= {"COLUMNS": "400", "PY_COLORS": "0"}  # so that pytest gives each reason whole, and plain
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *arguments], cwd=ROOT, env=os.environ | settings, stdout=output, stderr=output
            )

    def finish(self, deadline: float) -> tuple[bool, str]:
        """Whether it succeeded, and what it wrote."""
        try:
            return self.process.wait(max(deadline - time.time(), 0)) == 0, self.log.read_text("utf-8", "replace")
        except subprocess.TimeoutExpired:
            self.process.kill()
            return False, self.log.read_text("utf-8", "replace") + "\nIt ran out of time."


def run_tests(folder: Path, last_test: float, deadline: float) -> tuple[bool, list[str]]:
    files = sorted(x for x in ROOT.glob("tests/**/test_*.py") if any(mark in x.read_text("utf-8") for mark in MARKED))
    count = min(usable_cores(), MAX_PROCESSES)
    options = ["-m", "gpu or any_device", "--device", "gpu", "--bare", f"--until={last_test}", "--tb=short", "-v"]

    def part(n: int) -> Process:
        own = [f"--part={n}/{count}", f"--basetemp={folder / str(n)}"]
        return Process(folder / f"{n}.log", "-m", "pytest", "-p", "no:cacheprovider", *options, *own, *files)

    ended = [process.finish(deadline) for process in [*map(part, range(count))]]
    outcomes = Counter(outcome.strip() for _, output in ended for outcome in OUTCOME.findall(output))
    lines = [f"- {number:,} {outcome}" for outcome, number in outcomes.most_common()]
    for output in (output for succeeded, output in ended if not succeeded):
        told = "\n".join(line for line in output.splitlines() if not re.search("PASSED|SKIPPED", line))
        lines.append(f"\n```\n{told[-20_000:]}\n```")
    return all(succeeded for succeeded, _ in ended), lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=8)
    options, start = parser.parse_args(), time.time()
    last_test, tests_end, end = (start + 60 * options.minutes * x for x in (LAST_TEST, TESTS_END, BENCHMARK_END))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, options.report.open("w", -1, "utf-8") as file:

        def say(*lines: str) -> None:
            for stream in (file, sys.stdout):
                print(*lines, sep="\n", file=stream, flush=True)

        folder = Path(name)
        is_there, device = Process(folder / "device.log", "-c", DESCRIBE).finish(tests_end)
        say("# Treadle on a GPU\n", device)
        if not is_there:
            return 1
        passed, lines = run_tests(folder, last_test, tests_end)
        say("## Tests\n", *lines)
        measured, table = Process(folder / "benchmark.log", "benchmarks/gpu.py").finish(end)
        say("\n## Benchmark\n", table)
    return 0 if passed and measured else 1


if __name__ == "__main__":
    sys.exit(main())
