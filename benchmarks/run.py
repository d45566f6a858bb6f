"""Run each workload on each framework, in a process of its own, and check that the answers agree.

The processes take short turns, each stopped while another runs, so that a machine whose speed drifts
treats them all alike.
"""

import argparse
import importlib
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from report import Figures, chart, duration, ratio, tables
from workloads import SUITE, WORKLOADS

TURN_SECONDS = 0.2
SHARED_CACHE = tempfile.TemporaryDirectory()
#: What keeps each framework and its libraries to AVX2.
AVX2 = {
    "TREADLE_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def peak_resident() -> int:
    """On Linux, `getrusage` also counts the parent as it was at the fork."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def serve(name: str, framework: str, answer_file: str) -> None:
    """In the child: report the first call, and then the times of a turn for each line of input."""
    workload = WORKLOADS[name]
    report, sys.stdout = sys.stdout, sys.stderr
    if framework == "roofline":
        run, count = importlib.import_module("roofline").ceiling(workload)
    else:
        module = importlib.import_module(f"on_{framework.split('.')[0]}")
        run, count = getattr(module, workload.kind)(*workload.inputs()), workload.ops

    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    first, _ = timed(), timed()
    np.save(answer_file, np.asarray(run()))  # of the third call, so that it shows a training step's updates
    print(first, peak_resident(), file=report, flush=True)
    for _ in sys.stdin:
        timed()  # which refills the caches
        times, deadline = [timed()], time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < deadline:
            times.append(timed())
        print(statistics.median(times) / count, file=report, flush=True)


class Contestant:
    def __init__(
        self, name: str, framework: str, threads: int, cleanup: ExitStack, scratch: Path | None = None
    ) -> None:
        """Its compilation cache is in `scratch`, and so empty unless that is another's."""
        self.scratch = scratch = scratch or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        environment |= dict.fromkeys(("TREADLE_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
        environment |= dict.fromkeys(("TREADLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(scratch))
        if not WORKLOADS[name].trains:  # whose first calls go unreported, and need not probe the C++ compiler anew
            environment["TORCHINDUCTOR_CACHE_DIR"] = SHARED_CACHE.name
        environment |= {"BENCHMARK_FRAMEWORK": framework, "JAX_PLATFORMS": "cpu"}
        # Without these, the peers return large buffers to the system and fault them in again on each call.
        environment |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
        self.log = scratch / "log"
        self.process = subprocess.Popen(
            [sys.executable, __file__, name, "--child", framework, scratch / "answer.npy"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=cleanup.enter_context(self.log.open("w")),
        )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)
        (self.first, self.resident), self.turns = self.report(), []
        self.answer = None if framework == "roofline" else np.load(scratch / "answer.npy")

    def report(self) -> list[float]:
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError((self.log.read_text().strip().splitlines() or ["it crashed"])[-1])
        self.process.send_signal(signal.SIGSTOP)
        return list(map(float, line.split()))

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        self.turns += self.report()

    @property
    def figures(self) -> Figures:
        return Figures(statistics.median(self.turns), self.first, int(self.resident))


def compare(name: str, arguments: argparse.Namespace) -> tuple[dict[str, Figures], bool]:
    """One workload's figures, and whether every framework ran and agreed with Treadle."""
    print(name, flush=True)
    workload, entered, is_sound = WORKLOADS[name], {}, True
    frameworks = [*workload.frameworks, *["roofline"] * bool(workload.flops or workload.traffic)]
    with ExitStack() as cleanup:
        for framework in frameworks:
            try:
                if framework in (arguments.frameworks or frameworks):
                    entered[framework] = Contestant(name, framework, arguments.threads, cleanup)
            except RuntimeError as error:
                print(f"  {framework:14} failed: {error}")
                is_sound = False
        if name in SUITE and "treadle" in entered and arguments.threads > 1:
            entered["alone"] = Contestant(name, "treadle", 1, cleanup)
        for _ in range(arguments.turns):
            for contestant in entered.values():
                contestant.take_turn()
        if workload.trains and "treadle" in entered:
            entered["warm"] = Contestant(name, "treadle", arguments.threads, cleanup, entered["treadle"].scratch)
            entered["warm"].take_turn()

    row = {framework: contestant.figures for framework, contestant in entered.items()}
    for framework, (steady, first, _) in row.items():
        answer, ours = entered[framework].answer, entered.get("treadle", entered[framework]).answer
        agrees = answer is None or 1 - np.mean(abs(answer - ours) <= 1e-4 * abs(ours).max()) <= workload.flips
        is_sound &= agrees
        speed = f"{workload.flops / steady / 1e9:6.0f} GFLOP/s" if workload.flops else ""
        times = f"steady {duration(steady):>9}   first call {duration(first):>9}"
        print(f"  {framework:14} {times} {speed}{'' if agrees else '   THE ANSWER DIFFERS'}")
    if found := ratio(row):
        print("  Treadle is {:.2f}x as fast as {}".format(*found))
    return row, is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the workloads whose names contain one of these")
    parser.add_argument("--frameworks", nargs="+", help="run only these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7, help="how many turns each framework gets")
    parser.add_argument("--avx2", action="store_true", help="keep every framework to AVX2")
    parser.add_argument("--chart", help="where to save a PNG of the ratios")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        serve(arguments.patterns[0], *arguments.child)
        return
    if arguments.avx2:
        os.environ.update(AVX2)
    if hasattr(os, "sched_setaffinity"):  # the only way to limit JAX's threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    names = [name for name in WORKLOADS if any(pattern in name for pattern in arguments.patterns or [""])]
    if not names:
        parser.error(f"no workload matches; there are: {', '.join(WORKLOADS)}")
    outcomes = {name: compare(name, arguments) for name in names}
    results = {name: row for name, (row, _) in outcomes.items()}
    print(f"\n{tables(results)}")
    if arguments.chart:
        chart(results, arguments.chart)
    sys.exit(not all(is_sound for _, is_sound in outcomes.values()))


if __name__ == "__main__":
    main()
