"""Run each workload on each framework, in a process of its own, and check that the answers agree.

The processes take short turns, each stopped while another runs, so that a machine whose speed drifts
treats them all alike. Each row that was run in full replaces its namesake in benchmarks/results/, from
which report.py rewrites the manual.
"""

import argparse
import importlib
import json
import os
import platform
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from report import RESULTS, Figures, Row, duration, load, save, tables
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


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def turn(run: Callable[[], object]) -> float:
    """The median time of a call."""
    timed(run)  # which refills the caches
    times, deadline = [timed(run)], time.perf_counter() + TURN_SECONDS
    while time.perf_counter() < deadline:
        times.append(timed(run))
    return statistics.median(times)


def serve(name: str, framework: str, answer_file: str) -> None:
    """In the child: report the first call and the fastest idiom, and then a turn of it for each line of input."""
    workload = WORKLOADS[name]
    report, sys.stdout = sys.stdout, sys.stderr
    if framework == "roofline":
        idioms, count = importlib.import_module("roofline").ceiling(workload)
    else:
        module = importlib.import_module(f"on_{framework.split('.')[0]}")
        idioms, count = getattr(module, workload.kind)(*workload.inputs()), workload.ops
    idioms = idioms if isinstance(idioms, dict) else {"": idioms}

    starts, answers = [], []
    for run in idioms.values():
        first, _ = timed(run), timed(run)
        answers.append(np.asarray(run()))  # of the third call, so that it shows a training step's updates
        starts.append((first, peak_resident()))
    np.save(answer_file, answers)
    fastest = min(idioms, key=lambda idiom: turn(idioms[idiom]) if len(idioms) > 1 else 0)
    print(json.dumps([*starts[0], fastest]), file=report, flush=True)
    for _ in sys.stdin:
        print(turn(idioms[fastest]) / count, file=report, flush=True)


class Contestant:
    def __init__(
        self,
        name: str,
        framework: str,
        threads: int,
        cleanup: ExitStack,
        scratch: Path | None = None,
        checkout: Path | None = None,
    ) -> None:
        """Its compilation cache is in `scratch`, and so empty unless that is another's. Treadle is `checkout`'s."""
        self.scratch = scratch = scratch or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        environment |= dict.fromkeys(("TREADLE_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
        environment |= dict.fromkeys(("TREADLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(scratch))
        if not WORKLOADS[name].trains:  # whose first calls go unreported, and need not probe the C++ compiler anew
            environment["TORCHINDUCTOR_CACHE_DIR"] = SHARED_CACHE.name
        environment |= {"BENCHMARK_FRAMEWORK": framework, "JAX_PLATFORMS": "cpu"}
        if checkout:
            environment["PYTHONPATH"] = str(checkout / "src")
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
        (self.first, self.resident, self.idiom), self.turns = self.report(), []
        self.answers = None if framework == "roofline" else np.load(scratch / "answer.npy")

    def report(self) -> Any:
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError((self.log.read_text().strip().splitlines() or ["it crashed"])[-1])
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        self.turns.append(self.report())

    @property
    def figures(self) -> Figures:
        return Figures(self.turns, self.first, self.resident, self.idiom)


def compare(name: str, processor: str, arguments: argparse.Namespace) -> tuple[Row, bool]:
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
        if arguments.against:
            entered["other checkout"] = Contestant(
                name, "treadle", arguments.threads, cleanup, checkout=arguments.against
            )
        if name in SUITE and "treadle" in entered and arguments.threads > 1 and arguments.extras:
            entered["alone"] = Contestant(name, "treadle", 1, cleanup)
        for _ in range(arguments.turns):
            for contestant in entered.values():
                contestant.take_turn()
        if workload.trains and "treadle" in entered and arguments.extras:
            entered["warm"] = Contestant(name, "treadle", arguments.threads, cleanup, entered["treadle"].scratch)
            entered["warm"].take_turn()

    row = Row.measured(processor, {framework: contestant.figures for framework, contestant in entered.items()})
    for framework, figures in row.figures.items():
        answers, ours = entered[framework].answers, entered.get("treadle", entered[framework]).answers
        agrees = answers is None or all(
            1 - np.mean(abs(answer - ours[0]) <= 1e-4 * abs(ours[0]).max()) <= workload.flips for answer in answers
        )
        is_sound &= agrees
        speed = f"{workload.flops / figures.steady / 1e9:6.0f} GFLOP/s" if workload.flops else ""
        times = f"steady {duration(figures.steady):>9}   first call {duration(figures.first):>9}"
        print(f"  {framework:14} {times} {speed}   {figures.idiom}{'' if agrees else '   THE ANSWER DIFFERS'}")
    if row.ratio:
        print(f"  Treadle is {row.ratio:.2f}x as fast as {row.rival}")
    return row, is_sound


def machine(held_to_avx2: bool) -> tuple[str, str]:
    """The instruction set, which names the file of results, and the processor."""
    from llvmlite import binding  # here, so that it adds to no child's memory

    features, processor = binding.get_host_cpu_features(), binding.get_host_cpu_name()
    processor = processor.replace("znver", "Zen ")
    if features.get("avx512f"):
        return ("avx2", f"{processor} held to AVX2") if held_to_avx2 else ("avx512", processor)
    return "avx2" if features.get("avx2") else platform.machine(), processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the workloads whose names contain one of these")
    parser.add_argument("--frameworks", nargs="+", help="run only these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7, help="how many turns each framework gets")
    parser.add_argument("--avx2", action="store_true", help="keep every framework to AVX2")
    parser.add_argument(
        "--no-extras", dest="extras", action="store_false", help="skip Treadle on one thread and with a warm cache"
    )
    parser.add_argument("--against", type=Path, help="another checkout of Treadle, to run in place of the peers")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of results to update")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        serve(arguments.patterns[0], *arguments.child)
        return
    if arguments.against:
        if not (arguments.against / "src" / "treadle").is_dir():
            parser.error(f"{arguments.against} is not a checkout of Treadle")
        arguments.frameworks, arguments.extras = ["treadle"], False
    if arguments.avx2:
        os.environ.update(AVX2)
    if hasattr(os, "sched_setaffinity"):  # the only way to limit JAX's threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    names = [name for name in WORKLOADS if any(pattern in name for pattern in arguments.patterns or [""])]
    if not names:
        parser.error(f"no workload matches; there are: {', '.join(WORKLOADS)}")
    instruction_set, processor = machine(arguments.avx2)
    path, results, failed = arguments.results / f"{instruction_set}.json", {}, False
    for name in names:
        results[name], is_sound = compare(name, processor, arguments)
        failed |= not is_sound
        if is_sound and not arguments.frameworks and arguments.threads == parser.get_default("threads"):
            save(load(path) | {name: results[name]}, path)
    print(f"\n{tables(results)}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
