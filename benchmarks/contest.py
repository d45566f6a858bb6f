"""How frameworks are compared: each in a process of its own, which is stopped while another runs."""

import argparse
import os
import pickle
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from records import RESULTS, save_printed

THREADS = 2  # with any other number, nothing is saved
#: What keeps each framework and its libraries to AVX2. ONNX Runtime has no such setting.
AVX2 = {
    "TREADLE_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}

Run = Callable[[], Any]
Answer = list[np.ndarray]


def timed(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def turn(run: Run, seconds: float = 0.2) -> float:
    """The median time of a call."""
    deadline = time.perf_counter() + timed(run) + seconds  # the first call refills the caches
    times = [timed(run)]
    while time.perf_counter() < deadline:
        times.append(timed(run))
    return statistics.median(times)


def answer_of(run: Run, to_numpy: Callable[[Any], np.ndarray]) -> Answer:
    result = run()
    return [to_numpy(x) for x in (result if isinstance(result, tuple | list) else [result])]


def disagreement(answer: Answer, expected: Answer, tolerance: float, flips: float = 0) -> str:
    """How two answers differ, or "". Integers must be equal, and floats close beside their array's largest.

    The share `flips` of each array is excused.
    """
    shapes, expected_shapes = ([x.shape for x in side] for side in (answer, expected))
    if shapes != expected_shapes:
        return f"the shapes are {shapes} and {expected_shapes}"
    for number, (x, y) in enumerate(zip(answer, expected)):
        errors, largest = abs(x - y), abs(y).max()
        is_close = errors <= tolerance * largest * (y.dtype.kind in "fc")
        if 1 - is_close.mean() > flips or not np.isfinite(errors).all():
            return f"array {number} differs by {errors.max():.2g}, and its largest value is {largest:.2g}"
    return ""


class Failure(Exception):
    """A child raised an exception, or ended."""


class Child:
    """A script that calls `serve`. It is stopped between calls, so that its idle threads cannot spin."""

    def __init__(self, script: str, framework: str, threads: int, cleanup: ExitStack, **settings: str) -> None:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        environment |= dict.fromkeys(("TREADLE_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
        environment |= {"BENCHMARK_FRAMEWORK": framework, "JAX_PLATFORMS": "cpu", "ORT_DISABLE_TELEMETRY": "1"}
        # Without these, the peers return large buffers to the system and fault them in again on each call.
        environment |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
        self.log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, script, "--child", framework],
            env=environment | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def call(self, method: str, *arguments: Any) -> Any:
        self.process.send_signal(signal.SIGCONT)
        try:
            os.write(self.process.stdin.fileno(), pickle.dumps((method, arguments)))
            error, result = pickle.load(self.process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(0)
            last_words = self.log.read().strip().splitlines()[-1:]
            raise Failure(": ".join([f"it ended with status {status}", *last_words])) from None
        self.process.send_signal(signal.SIGSTOP)
        if error:
            raise Failure(error)
        return result


def serve(server: object) -> None:
    """In the child: call the methods that the parent names."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing is printed among the replies
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = "", getattr(server, method)(*arguments)
        except Exception as error:
            reply = traceback.format_exception_only(error)[0].strip(), None
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=positive, default=THREADS)
    parser.add_argument("--avx2", action="store_true", help="keep every framework to AVX2")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of results to update")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def set_up_machine(threads: int, avx2: bool) -> tuple[str, str]:
    """Limit what children may use. Gives the instruction set, which names the files of results, and the processor."""
    from llvmlite import binding  # here, so that it adds to no child's memory

    if avx2:
        os.environ.update(AVX2)
    if hasattr(os, "sched_setaffinity"):  # the only way to limit JAX's threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    features, processor = binding.get_host_cpu_features(), binding.get_host_cpu_name()
    processor = processor.replace("znver", "Zen ")
    if features.get("avx512f"):
        return ("avx2", f"{processor} held to AVX2") if avx2 else ("avx512", processor)
    return "avx2" if features.get("avx2") else platform.machine(), processor


def publish(script: str, text: str, is_standard: bool = True) -> None:
    """Print a script's tables, and keep them for the manual if it ran with its default settings."""
    print(text)
    if is_standard and not any(os.environ.get(name) for name in ("TREADLE_CPU", "TREADLE_NUM_THREADS")):
        instruction_set, processor = set_up_machine(THREADS, avx2=False)
        save_printed(RESULTS, instruction_set, Path(script).stem, processor, text)


def selected(labels: dict[str, Sequence[str]], patterns: Sequence[str]) -> list[str]:
    """The names that some pattern picks: all that have it as a label, or if none has, all that contain it."""
    picked = set()
    for pattern in patterns or [""]:
        names = [name for name in labels if pattern in labels[name]] or [name for name in labels if pattern in name]
        if not names:
            raise ValueError(f"nothing matches {pattern!r}. There are: {'; '.join(labels)}")
        picked.update(names)
    return [name for name in labels if name in picked]
