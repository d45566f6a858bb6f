"""Eight Python threads share compiled functions, streams, arrays and refs, from the very first call on."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, on_threads

THREADS = 8


def together(work):
    """`work(number)` on each thread. They start at once, and Python switches between them as often as it can."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def loss(w, x):
    return td.scan(lambda total, row: (total + td.sin(row @ w).sum(), None), 0.0, x)[0]


def by_rows(function, w, x):
    return td.vmap(function, (None, 0))(w, x[:, None]).sum()


GRADIENTS = {
    "lazy": lambda: td.grad(loss),
    "jit": lambda: td.jit(td.grad(loss)),
    "dynamic": lambda: td.jit(td.grad(loss), dynamic=True),
    "reading values": lambda: td.jit(td.grad(loss), symbolic=False),
    "grad of jit": lambda: td.grad(td.jit(loss)),
    "vmap of jit": lambda: td.grad(partial(by_rows, td.jit(loss))),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_tracing_compiling_and_calling(name):
    gradient, streams = GRADIENTS[name](), [td.cpu, td.new_stream(td.cpu), td.new_stream(td.cpu)]
    w = normal(64, 300) / 8
    pending = td.asarray(w) * 1

    def work(number):
        for turn in range(12):
            x = normal(2 + turn % 3, 64, seed=number)
            with td.stream(streams[(number + turn) % 3]):
                close(gradient(pending, x), x.T @ np.cos(x @ w))

    together(work)


def test_calls_that_write_one_ref_are_atomic():
    total, streams = td.Ref(td.zeros(100_000, td.int32)), [td.new_stream(td.cpu) for _ in range(3)]

    @td.jit
    def count():
        total[...] += 1
        return total.min(), total.max()

    def work(number):
        with td.stream(streams[number % 3]):
            return [[x.item() for x in count()] for _ in range(40)]

    assert sorted(pair for pairs in together(work) for pair in pairs) == [[n + 1] * 2 for n in range(THREADS * 40)]


def test_keyless_draws_never_repeat(mode):
    draw = mode(lambda: td.random.bits((), dtype=td.uint64))
    drawn = together(lambda number: [draw().item() for _ in range(100)])
    assert len({bits for own in drawn for bits in own}) == THREADS * 100


def test_each_thread_hears_only_of_its_own_failures():
    table, stream = td.arange(10), td.new_stream(td.cpu)
    pick = td.jit(lambda index: table[index] * 2)

    def work(number):
        for turn in range(40):
            with td.stream(stream):
                if (number + turn) % 4:
                    td.eval(found := pick(number))
                    assert found.item() == 2 * number
                else:
                    with pytest.raises(IndexError, match=str(100 + number)):
                        pick(100 + number).item()

    together(work)


def test_settings_change_while_others_work():
    w = normal(300, 300)
    product, shared = td.jit(lambda x, scale: (x * scale) @ x), td.asarray(w)

    def work(number):
        for turn in range(10):
            if number:
                close(product(shared, float(turn + 1)), w @ w * (turn + 1))
            else:
                with on_threads(1 + turn % 4):
                    td.clear_cache()
                    td.synchronize()

    together(work)
