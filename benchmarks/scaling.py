"""Measurements of Treadle against itself."""

import time
from collections.abc import Callable

import numpy as np
import on_treadle
from contest import publish, timed
from report import duration, table
from workloads import normal

import treadle as td
from treadle.backends import load_backend


def medians(*functions: Callable[[], object], rounds: int = 9) -> np.ndarray:
    """The seconds that each takes, timed in turn."""
    return np.median([[timed(function) for function in functions] for _ in range(rounds + 1)][1:], axis=0)


def new_shapes() -> list[str]:
    linker, start = load_backend("cpu").linker, time.perf_counter()
    before = linker.linked
    for size in range(1, 1001):
        x = td.asarray(np.ones((size, size % 37 + 1), np.float32))
        td.eval((td.exp(x * (1 / size)) + x).sum(-1))
    each = (time.perf_counter() - start) / 1000
    return [
        "1,000 new shapes through one lazy expression",
        f"{linker.linked - before} kernels, and {duration(each)} a shape",
    ]


def overlap() -> list[str]:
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
    return [
        "20 steps with Python work between them, with `eval` and with `async_eval`",
        f"{duration(waiting)} and {duration(overlapped)}",
    ]


def loop_length() -> list[str]:
    short, long = medians(*(on_treadle.scan_oscillators(*normal((32,), (n, 32))()) for n in (4000, 40_000)), rounds=99)
    return ["the gradient of a `scan`, of 4,000 and of 40,000 steps", f"{duration(short)} and {duration(long)}"]


if __name__ == "__main__":
    publish(__file__, table(["measurement", "figure"], [new_shapes(), loop_length(), overlap()]))
