"""What the steps of a loop save for the backward pass."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference


def step(h, x, w):
    gate, new = td.split(h @ w + x, 2, -1)
    h = td.sigmoid(gate) * td.tanh(new) + td.sin(h) * td.exp(-(x[:, : h.shape[1]] ** 2))
    return h, h * td.stop_gradient(h)


def scanned(w, h, xs):
    h, ys = td.scan(lambda h, x: step(h, x, w), h, xs)
    return h.sum() + ys.sum()


def unrolled(w, h, xs):
    total = 0
    for x in xs:
        h, y = step(h, x, w)
        total += y.sum()
    return h.sum() + total


def operands(length, batch, width=16):
    shapes = (width, 2 * width), (batch, width), (length, batch, 2 * width)
    return [td.asarray(normal(*shape, dtype=np.float64) / 4) for shape in shapes]


@pytest.mark.parametrize("batch", [1, 3, 4, 9])
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_are_those_of_the_unrolled_loop(batch, order):
    def derivatives(loss):
        inner = loss if order == 1 else lambda *arrays: (td.grad(loss)(*arrays) ** 2).sum()
        return td.grad(inner, (0, 1, 2))

    arrays = operands(5, batch)
    with reference():
        expected = derivatives(unrolled)(*arrays)
        td.eval(expected)
    for found, wanted in zip(td.jit(derivatives(scanned))(*arrays), expected, strict=True):
        close(found, wanted, 1e-12)


def test_a_step_saves_its_gates_and_its_state_alone():
    w, h, xs = operands(500, 8)
    gradient = td.jit(td.grad(lambda h: td.scan(lambda h, x: step(h, x, w), h, xs)[0].sum())).trace(h)
    assert gradient.peak_memory < 1.1 * (xs.nbytes + len(xs) * h.nbytes)
