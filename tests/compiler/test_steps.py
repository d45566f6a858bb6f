"""The step IR, and the size program that gives its numbers for each call's sizes."""

import itertools
import random
from array import array

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, compiled_modules, normal
from treadle.backends import load_backend
from treadle.backends.cpu.runtime.table import Table
from treadle.compiler.memory.arena import arrange
from treadle.compiler.stages.counts import OPERATIONS, SizeProgram
from treadle.compiler.stages.stage import Stage, Tensor
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Node


def natively(size_program, numbers, sizes):
    table = Table(size_program)
    table.record(numbers)
    image = table.finished()
    words, instructions = array("q", image.words), array("q", image.instructions)
    words[image.names_at : image.names_at + len(sizes)] = array("q", sizes)
    overflows = load_backend("cpu").runtime.fill(words.buffer_info()[0], instructions.buffer_info()[0])
    return None if overflows else list(words[: len(numbers)])


@pytest.mark.parametrize("name", OPERATIONS)
def test_native_code_computes_as_python_does(name):
    size_program = SizeProgram({"a": 1, "b": 1})
    count = size_program.apply(name, *size_program.names.values())
    for pair in itertools.product((-7, -1, 0, 1, 2, 7, 2**31), repeat=2):
        assert natively(size_program, [count], pair) == [OPERATIONS[name](*pair)]


def test_an_overflow_is_refused():
    size_program = SizeProgram({"n": 1})
    assert natively(size_program, [size_program.names["n"] * size_program.names["n"]], [2**32]) is None
    cube = td.jit(lambda x: td.broadcast_to(x[0, :0].sum(), (x.shape[0],) * 3), dynamic={0: 0})
    assert cube(td.zeros((40, 1))).shape == (40,) * 3
    with pytest.raises(MemoryError, match="64 bits"):
        td.eval(cube(td.zeros((1 << 21, 1))))


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_are_alive_together_overlap_at_no_size(seed):
    rng, size_program = random.Random(seed), SizeProgram({"a": 40, "b": 3})
    a, b = size_program.names.values()
    spans = [sorted(rng.choices(range(12), k=2)) for _ in range(30)]
    sizes = [rng.choice([a, b, a * b, a * a, 100]) * rng.randint(1, 9) for _ in spans]
    offsets, total = arrange([(n, size, *span) for n, (size, span) in enumerate(zip(sizes, spans))])
    for values in ((40, 3), (1, 1), (2, 5000), (777, 1)):
        *found, end = natively(size_program, [*(offsets[n] for n in range(30)), total], values)
        buffers = list(zip(found, natively(size_program, sizes, values), spans))
        assert all(start % 64 == 0 and start + size <= end for start, size, _ in buffers)
        for (start, size, (first, last)), (other, length, (born, dies)) in itertools.combinations(buffers, 2):
            assert last < born or dies < first or start + size <= other or other + length <= start


def recurrence(xs, w):
    def step(h, x):
        h = td.cond(x.sum() > 0, lambda: td.tanh(h @ w + x), lambda: td.sort(h, -1))
        return h, h.sum()

    return td.scan(step, xs[0], xs)[1]


def in_numpy(xs, w):
    h, sums = xs[0], []
    for x in xs:
        h = np.tanh(h @ w + x) if x.sum() > 0 else np.sort(h, -1)
        sums.append(h.sum())
    return sums


def test_steps_hold_nothing_of_the_graph():
    def parts(value):
        yield value
        for part in (
            value if isinstance(value, tuple | list) else vars(value).values() if hasattr(value, "dtypes") else ()
        ):
            yield from parts(part)

    steps = td.jit(recurrence, dynamic=True).trace(normal(5, 6, 7), normal(7, 7))._executable.plan().steps
    assert not [part for part in parts(steps) if isinstance(part, Node | Graph | Stage | Tensor)]


def test_a_fused_loop_serves_every_size():
    function, counts = td.jit(recurrence, dynamic=True), set()
    for steps, rows, width in [(5, 6, 7), (9, 20, 5), (2, 7, 33)]:
        xs, w = normal(steps, rows, width), normal(width, width) / width
        close(function(xs, w), in_numpy(xs, w), 1e-4)
        counts.add(compiled_modules())
    assert len(counts) == 1
