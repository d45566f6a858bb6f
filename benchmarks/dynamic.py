"""What dynamic sizes cost: a new size, many sizes in rotation, and the speed of the code beside fixed sizes."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from contest import publish, timed, turn
from report import duration, table
from workloads import all_pairs, normal

import treadle as td
from treadle import nn

TURNS = 7


def calling(function: Callable[..., Any], *arrays: td.Array) -> Callable[[], None]:
    return lambda: td.eval(function(*arrays))


def row(name: str, ours: float, baseline: float) -> list[str]:
    return [name, duration(ours), duration(baseline), f"{ours / baseline:.2f}"]


def in_turns(name: str, first: Callable[[], object], second: Callable[[], object], calls: int = 1) -> list[str]:
    times = [(turn(first), turn(second)) for _ in range(TURNS)]
    return row(name, *(statistics.median(each) / calls for each in zip(*times)))


def new_sizes(lengths: Sequence[int]) -> list[str]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = td.jit(nn.TransformerEncoder(layer, 6).eval(), dynamic=True)
    inputs = [td.asarray(x) for x in normal(*[(1, length, 128) for length in lengths])()]
    td.eval(inputs, encoder(inputs.pop()))
    times = [[timed(calling(encoder, x)) for _ in range(2)] for x in inputs]
    name = f"6-layer encoder of width 128, lengths {lengths[0]} to {lengths[-1]}: a first call, and a second"
    return row(name, *map(statistics.median, zip(*times)))


def rotation() -> list[str]:
    function = td.jit(lambda x: (x * 2 + 1).sum(), dynamic=True)

    def rotating(sizes: range) -> Callable[[], None]:
        arrays = [td.asarray(np.ones((size % 100 + 2, size // 100 + 2), np.float32)) for size in sizes]
        calls = [calling(function, x) for x in itertools.islice(itertools.cycle(arrays), 10_000)]
        return lambda: [call() for call in calls]

    name = "a small sum: 10,000 sizes in rotation, and 10"
    return in_turns(name, rotating(range(10_000)), rotating(range(495, 10_000, 1001)), calls=10_000)


def beside_fixed(
    name: str, function: Callable[..., Any], shapes: Callable[[int], list], sizes: Sequence[int]
) -> Iterator[list[str]]:
    """One dynamic trace serves all the sizes, in this order."""
    dynamic, fixed = td.jit(function, dynamic=True), td.jit(function)
    for size in sizes:
        arrays = [td.asarray(x) for x in normal(*shapes(size))()]
        yield in_turns(f"{name}, n = {size}: dynamic, and fixed", calling(dynamic, *arrays), calling(fixed, *arrays))


def main() -> None:
    rows = [new_sizes(range(4, 33)), new_sizes(range(33, 200)), rotation()]
    rows += beside_fixed("all pairs on (n, 3)", all_pairs(td), lambda n: [(n, 3), (n,)], (1000, 2048))
    generator = np.random.default_rng(0)
    floats = td.asarray(generator.standard_normal((2048, 2048), np.float32))
    quantized = td.asarray(generator.integers(-127, 128, (2048, 2048), np.int8))
    scales = td.asarray(generator.random(2048, np.float32))
    products = {
        "float32": lambda x: x @ floats.T,
        "int8": lambda x: x @ (quantized.astype(td.float32) * scales[:, None]).T,
    }
    for dtype, product in products.items():
        rows += beside_fixed(f"(n, 2048) by {dtype} weights", product, lambda n: [(n, 2048)], (64, 1))
    publish(__file__, table(["measurement", "first", "second", "ratio"], rows))


if __name__ == "__main__":
    main()
