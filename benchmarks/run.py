"""Run each workload on each framework, in a process of its own, and check that the answers agree."""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

WARM_UP_SECONDS = 0.5


def measure(name: str, framework: str, seconds: float, report: Path) -> None:
    """In the child. The answer is that of the third call, so that it shows a training step's updates."""
    workload = WORKLOADS[name]
    module = importlib.import_module(f"on_{framework.split('.')[0]}")
    run = getattr(module, workload.kind)(*workload.inputs())
    start = time.perf_counter()
    run()
    first = time.perf_counter() - start
    run()
    answer = np.asarray(run()).copy()
    for duration in (WARM_UP_SECONDS, seconds):
        times, deadline = [], time.perf_counter() + duration
        while (start := time.perf_counter()) < deadline or len(times) < 5:
            run()
            times.append(time.perf_counter() - start)
    np.savez(report, first=first, steady=statistics.median(times) / workload.ops, answer=answer)


def in_new_process(name: str, framework: str, arguments: argparse.Namespace) -> dict[str, np.ndarray] | None:
    with tempfile.TemporaryDirectory() as scratch:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        environment |= dict.fromkeys(("TREADLE_NUM_THREADS", "OMP_NUM_THREADS"), str(arguments.threads))
        environment |= dict.fromkeys(("TREADLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), scratch)  # start cold
        environment |= {"BENCHMARK_FRAMEWORK": framework, "JAX_PLATFORMS": "cpu"}
        # Without these, the peers return large buffers to the system and fault them in again on each call.
        environment |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
        report = Path(scratch, "report.npz")
        command = [
            sys.executable,
            __file__,
            name,
            "--seconds",
            str(arguments.seconds),
            "--child",
            framework,
            report,
        ]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            print(f"  {framework:14} failed: {(done.stderr.strip().splitlines() or [done.returncode])[-1]}")
            return None
        return dict(np.load(report))


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def compare(name: str, arguments: argparse.Namespace) -> bool:
    """Print one workload's table. Returns whether every framework ran, and agreed with Treadle."""
    workload = WORKLOADS[name]
    print(name, flush=True)
    frameworks = [f for f in workload.frameworks if f in (arguments.frameworks or workload.frameworks)]
    results = {framework: in_new_process(name, framework, arguments) for framework in frameworks}
    is_sound = all(results.values())
    results = {framework: result for framework, result in results.items() if result}
    for framework, result in results.items():
        ours = results.get("treadle", result)["answer"]
        agrees = np.allclose(result["answer"], ours, rtol=0, atol=1e-4 * np.abs(ours).max())
        is_sound &= agrees
        speed = f"{workload.flops / result['steady'] / 1e9:6.0f} GFLOP/s" if workload.flops else ""
        times = f"steady {duration(result['steady']):>9}   first call {duration(result['first']):>9}"
        print(f"  {framework:14} {times} {speed}{'' if agrees else '   THE ANSWER DIFFERS'}")
    peers = {framework: result["steady"] for framework, result in results.items() if framework != "treadle"}
    if peers and "treadle" in results:
        fastest = min(peers, key=peers.get)
        print(
            f"  Treadle is {peers[fastest] / results['treadle']['steady']:.2f}x as fast as {fastest}, the fastest peer"
        )
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the workloads whose names contain one of these")
    parser.add_argument("--frameworks", nargs="+", help="run only these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each for")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        measure(arguments.patterns[0], arguments.child[0], arguments.seconds, Path(arguments.child[1]))
        return
    if hasattr(os, "sched_setaffinity"):  # the only way to limit JAX's threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    names = [name for name in WORKLOADS if any(pattern in name for pattern in arguments.patterns or [""])]
    if not names:
        parser.error(f"no workload matches; there are: {', '.join(WORKLOADS)}")
    sys.exit(not all([compare(name, arguments) for name in names]))  # noqa: C419 (all must run)


if __name__ == "__main__":
    main()
