"""Measurements of Treadle against itself."""

import time
from collections.abc import Callable

import numpy as np
import on_treadle
from workloads import normal

import treadle as td
from treadle.backends import load_backend


def medians(*functions: Callable[[], object], rounds: int = 9) -> np.ndarray:
    """The seconds that each takes, timed in turn."""

    def timed(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return np.median([[timed(function) for function in functions] for _ in range(rounds + 1)][1:], axis=0)


def new_shapes() -> None:
    linker, start = load_backend("cpu").linker, time.perf_counter()
    before = linker.linked
    for size in range(1, 1001):
        x = td.asarray(np.ones((size, size % 37 + 1), np.float32))
        td.eval((td.exp(x * (1 / size)) + x).sum(-1))
    each = (time.perf_counter() - start) / 1000
    print(
        f"1,000 new shapes through one lazy expression: {linker.linked - before} kernels, {each * 1e3:.2f} ms a shape"
    )


def overlap() -> None:
    """With one thread for the native code, which leaves a core for Python."""
    td.set_num_threads(1)
    (w,) = (td.asarray(x / 25) for x in normal((700, 700))())
    step = td.jit(lambda x: td.tanh(x @ w))

    def loop(evaluate: Callable[..., None]) -> None:
        x = w
        for _ in range(20):
            x = step(x)
            evaluate(x)
            sum(range(300_000))  # stands for loading the next batch
        td.eval(x)

    waiting, overlapped = medians(lambda: loop(td.eval), lambda: loop(td.async_eval))
    print(f"20 steps with Python work between: eval {waiting * 1e3:.0f} ms, async_eval {overlapped * 1e3:.0f} ms")


def loop_length() -> None:
    short, long = medians(*(on_treadle.scan_oscillators(*normal((32,), (n, 32))()) for n in (4000, 40_000)), rounds=99)
    print(
        f"Gradient of a scan: 4,000 steps {short * 1e3:.2f} ms, 40,000 steps {long * 1e3:.2f} ms ({long / short:.1f}x)"
    )


if __name__ == "__main__":
    new_shapes()
    loop_length()
    overlap()
