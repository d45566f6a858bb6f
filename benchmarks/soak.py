"""Whether a process's memory and mappings level off over long work. Each soak runs in a process of its own."""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import treadle as td
from treadle.demo.model import GPT, Config
from treadle.demo.training import make_step

REPORTS = 10

Step = Callable[[int], None]


def compiled_training(count: int) -> Step:
    """The demo's step on a tiny GPT, whose loss is read only now and then."""
    step, rng = make_step(GPT(Config(11, 8, 16, 2, 2)), count), np.random.default_rng(0)

    def run(number: int) -> None:
        loss = step(rng.integers(11, size=(4, 9), dtype=np.int32))
        assert number % 100 or np.isfinite(loss.item())

    return run


def lazy_training(count: int) -> Step:
    """With no `jit`, and with dropout."""
    model = td.nn.Sequential(td.nn.Linear(8, 16), td.nn.ReLU(), td.nn.Dropout(0.1), td.nn.Linear(16, 1))
    optimizer = td.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def run(number: int) -> None:
        x = td.random.normal((4, 8))
        loss, grads = td.nn.value_and_grad(model, lambda: td.nn.mse_loss(model(x), x[:, :1]))()
        optimizer.step(grads)
        td.eval(loss, model.parameters())

    return run


def _on_shapes(transform: Callable[[Callable], Callable]) -> Callable[[int], Step]:
    """Every shape is new. They are shuffled, so that they do not grow as the soak goes on."""

    def soak(count: int) -> Step:
        function = transform(lambda x: td.nn.softmax(x * 2, -1).sum())
        order = np.random.default_rng(0).permutation(count)

        def run(number: int) -> None:
            rows, columns = (int(size) + 1 for size in divmod(order[number], 200))
            assert abs(function(np.ones((rows, columns), np.float32)).item() - rows) < 1e-4 * rows

        return run

    return soak


def replaced_weights(count: int) -> Step:
    """A served model, at a new length each time. Every tenth call finds new weights, which must be packed again."""
    model = td.nn.Sequential(td.nn.Linear(128, 256), td.nn.ReLU(), td.nn.Linear(256, 128))
    td.nn.quantize(model, predicate=lambda name, _: name == "2")
    serving, rng = td.jit(model, dynamic={0: (0,)}), np.random.default_rng(0)

    def run(number: int) -> None:
        if number % 10 == 0:
            model[0].weight[...] = rng.standard_normal((256, 128), np.float32) / 16
        x = td.asarray(rng.standard_normal((rng.integers(1, 200), 128), np.float32))
        y = serving(x).numpy()
        assert number % 10 or np.allclose(y, model(x), atol=1e-4)

    return run


def cached_programs(count: int) -> Step:
    """Functions that are jitted anew and dropped. All but the first of each kind come from the cache on disk."""

    def run(number: int) -> None:
        size = number % 300 + 1
        assert td.jit(lambda x: (x @ x.T).sum())(np.ones((size, 8), np.float32)).item() == 8 * size**2

    return run


SOAKS = {
    "compiled training": (compiled_training, 100_000),
    "lazy training": (lazy_training, 100_000),
    "lazy shapes": (_on_shapes(lambda function: lambda x: function(td.asarray(x))), 20_000),
    "dynamic shapes": (_on_shapes(lambda function: td.jit(function, dynamic=True)), 20_000),
    "static shapes": (_on_shapes(td.jit), 20_000),
    "packed weights": (replaced_weights, 100_000),
    "cached programs": (cached_programs, 30_000),
}


def footprint() -> tuple[float, int, int]:
    """Resident MiB, mappings and Python objects."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return (
        pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        Path("/proc/self/maps").read_text().count("\n"),
        len(gc.get_objects()),
    )


def soak(name: str, share: float) -> None:
    warnings.simplefilter("ignore", td.RetraceWarning)
    make, count = SOAKS[name]
    each = int(count * share) // REPORTS
    step, start, readings = make(each * REPORTS), time.perf_counter(), []
    print(name)
    for report in range(REPORTS):
        for number in range(report * each, (report + 1) * each):
            step(number)
        readings.append(footprint())
        shown = "{:7.1f} MiB {:6,} mappings {:9,} objects".format(*readings[-1])
        print(f"{(report + 1) * each:9,} {shown} {time.perf_counter() - start:6.0f} s", flush=True)
    growth = np.max(readings[REPORTS // 2 :], 0) / np.max(readings[: REPORTS // 2], 0) - 1
    print("  The second half adds {:.1%} memory, {:.1%} mappings and {:.1%} objects.".format(*growth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=SOAKS, help="run only this one")
    parser.add_argument("--share", type=float, default=1, help="of the usual length")
    arguments = parser.parse_args()
    if arguments.name:
        soak(arguments.name, arguments.share)
        return
    for name in SOAKS:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, name, f"--share={arguments.share}"]
            subprocess.run(command, env=os.environ | {"TREADLE_CACHE_DIR": cache}, check=True)
            print(f"  The cache on disk holds {sum(x.stat().st_size for x in Path(cache).iterdir()) / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
