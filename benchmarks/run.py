"""Run each workload on each framework, in a process of its own, and check that the answers agree.

The processes take short turns, each stopped while another runs, so that a machine whose speed drifts
treats them all alike.
"""

import argparse
import importlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

TURN_SECONDS = 0.3


def serve(name: str, framework: str, answer_file: str) -> None:
    """In the child: report the first call, and then the times of a turn for each line of input."""
    workload = WORKLOADS[name]
    report, sys.stdout = sys.stdout, sys.stderr
    run = getattr(importlib.import_module(f"on_{framework.split('.')[0]}"), workload.kind)(*workload.inputs())

    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    first, _ = timed(), timed()
    np.save(answer_file, np.asarray(run()))  # of the third call, so that it shows a training step's updates
    print(first, file=report, flush=True)
    for _ in sys.stdin:
        timed()  # which refills the caches
        times, deadline = [timed()], time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < deadline:
            times.append(timed())
        print(statistics.median(times) / workload.ops, file=report, flush=True)


class Contestant:
    def __init__(self, name: str, framework: str, threads: int, cleanup: ExitStack) -> None:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        environment |= dict.fromkeys(("TREADLE_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
        environment |= dict.fromkeys(("TREADLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(scratch))  # start cold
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
        self.first, self.turns = self.report(), []
        self.answer = np.load(scratch / "answer.npy")

    def report(self) -> float:
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError((self.log.read_text().strip().splitlines() or ["it crashed"])[-1])
        self.process.send_signal(signal.SIGSTOP)
        return float(line)

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        self.turns.append(self.report())

    @property
    def steady(self) -> float:
        return statistics.median(self.turns)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def compare(name: str, arguments: argparse.Namespace) -> bool:
    """Print one workload's table. Returns whether every framework ran, and agreed with Treadle."""
    print(name, flush=True)
    workload, results, is_sound = WORKLOADS[name], {}, True
    with ExitStack() as cleanup:
        for framework in workload.frameworks:
            try:
                if framework in (arguments.frameworks or workload.frameworks):
                    results[framework] = Contestant(name, framework, arguments.threads, cleanup)
            except RuntimeError as error:
                print(f"  {framework:14} failed: {error}")
                is_sound = False
        for _ in range(arguments.turns):
            for result in results.values():
                result.take_turn()

    for framework, result in results.items():
        ours = results.get("treadle", result).answer
        agrees = np.allclose(result.answer, ours, rtol=0, atol=1e-4 * np.abs(ours).max())
        is_sound &= agrees
        speed = f"{workload.flops / result.steady / 1e9:6.0f} GFLOP/s" if workload.flops else ""
        times = f"steady {duration(result.steady):>9}   first call {duration(result.first):>9}"
        print(f"  {framework:14} {times} {speed}{'' if agrees else '   THE ANSWER DIFFERS'}")
    peers = {framework: result.steady for framework, result in results.items() if framework != "treadle"}
    if peers and "treadle" in results:
        fastest = min(peers, key=peers.get)
        print(f"  Treadle is {peers[fastest] / results['treadle'].steady:.2f}x as fast as {fastest}, the fastest peer")
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the workloads whose names contain one of these")
    parser.add_argument("--frameworks", nargs="+", help="run only these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9, help="how many turns each framework gets")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        serve(arguments.patterns[0], *arguments.child)
        return
    if hasattr(os, "sched_setaffinity"):  # the only way to limit JAX's threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    names = [name for name in WORKLOADS if any(pattern in name for pattern in arguments.patterns or [""])]
    if not names:
        parser.error(f"no workload matches; there are: {', '.join(WORKLOADS)}")
    outcomes = [compare(name, arguments) for name in names]
    if not arguments.patterns:
        outcomes.append(subprocess.run([sys.executable, Path(__file__).with_name("scaling.py")]).returncode == 0)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
