import re

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, reference

WIDTH = 20
CELLS = {
    "plain": lambda h, x, w: h @ w + x,
    "transposed": lambda h, x, w: h @ w.T + x,
    "on the left": lambda h, x, w: (w @ h.mT).mT + x,
    "used twice": lambda h, x, w: td.sin(h @ w) @ w.T + x @ w,
    "in slices": lambda h, x, w: td.concatenate([h @ w[:, :7], x @ w[:, 7:]], -1),
    "a vector": lambda h, x, w: (h[0] @ w) + x,
    "batched": lambda h, x, w: (h[:, None] @ td.stack([w, w.T]))[:, 0] + x,
    "used otherwise too": lambda h, x, w: h @ w + x * w[0],
    "by its own cotangent": lambda h, x, w: (h + x) @ w,
}


def loss_of(cell, reverse=False, unrolled=False):
    def loss(w, h, xs):
        def step(h, x):
            h = td.tanh(cell(h, x, w))
            return h, h * h

        if not unrolled:
            h, ys = td.scan(step, h, xs, reverse=reverse)
            return h.sum() + ys.sum()
        total = 0
        for number in range(len(xs))[:: -1 if reverse else 1]:
            h, y = step(h, xs[number])
            total += y.sum()
        return h.sum() + total

    return loss


def operands(length, batch=2):
    rng = np.random.default_rng(length)
    return [rng.normal(size=shape) / 3 for shape in ((WIDTH, WIDTH), (batch, WIDTH), (length, batch, WIDTH))]


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
@pytest.mark.parametrize(("length", "reverse"), [(0, False), (1, False), (5, False), (5, True)])
def test_gradients_are_those_of_the_unrolled_loop(cell, length, reverse):
    arrays = operands(length)
    with reference():
        expected = [np.asarray(x) for x in td.grad(loss_of(cell, reverse, True), (0, 1, 2))(*map(td.asarray, arrays))]
    for ours, theirs in zip(td.jit(td.grad(loss_of(cell, reverse), (0, 1, 2)))(*arrays), expected, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: td.grad(lambda w, h, xs: (td.grad(f)(w, h, xs) ** 2).sum()),
        lambda f: lambda w, h, xs: td.vmap(lambda h: td.grad(f)(w, h, xs))(td.stack([h, -h, 2 * h])),
        lambda f: lambda w, h, xs: td.jvp(lambda w: td.grad(f)(w, h, xs), (w,), (w.T,))[1],
    ],
    ids=["grad", "vmap", "jvp"],
)
def test_the_gradient_can_be_transformed(transform):
    arrays, cell = list(map(td.asarray, operands(4))), CELLS["used twice"]
    with reference():
        expected = np.asarray(transform(loss_of(cell, unrolled=True))(*arrays))
    close(td.jit(transform(loss_of(cell)))(*arrays), expected)


def test_one_trace_serves_any_length_and_batch():
    gradient = td.jit(td.grad(loss_of(CELLS["transposed"])), dynamic=True)
    for length, batch in (5, 2), (3, 4), (9, 40):
        arrays = operands(length, batch)
        with reference():
            expected = np.asarray(td.grad(loss_of(CELLS["transposed"], unrolled=True))(*map(td.asarray, arrays)))
        close(gradient(*arrays), expected)


def depths_of(function, *arrays):
    """The inner sizes of the compiled products."""
    plan = td.jit(function).trace(*arrays).explain()
    return {int(depth) for depth in re.findall(r"matmul \[[\d, ]*?(\d+)\]", plan)}


@pytest.mark.parametrize(("batch", "depths"), [(2, {WIDTH, 5 * 2}), (11, {WIDTH, 11})])
def test_only_thin_products_wait_for_the_end_of_the_loop(batch, depths):
    assert depths_of(td.grad(loss_of(CELLS["plain"])), *operands(5, batch)) == depths


def test_a_sum_of_outer_products_waits_unless_its_factors_would_take_much_memory():
    start, _, xs = operands(5)

    def of_rows(start, xs):
        return td.scan(lambda total, x: (x.T @ x + total, None), start, xs)[0]

    def of_scalars(start, xs):
        return td.scan(lambda total, t: (total + (xs[0] * t).T @ xs[0], None), start, xs[:, 0, 0])[0]

    close(td.jit(of_rows)(start, xs), start + np.einsum("tki,tkj->ij", xs, xs))
    close(td.jit(of_scalars)(start, xs), start + xs[:, 0, 0].sum() * xs[0].T @ xs[0])
    assert (depths_of(of_rows, start, xs), depths_of(of_scalars, start, xs)) == ({10}, {2})


def test_a_sum_that_the_steps_read_stays_in_the_loop():
    start, _, xs = operands(5)
    total, seen = td.jit(lambda start, xs: td.scan(lambda total, x: (total + x.T @ x, total), start, xs))(start, xs)
    sums = np.cumsum([start, *np.einsum("tki,tkj->tij", xs, xs)], 0)
    close(total, sums[-1])
    close(seen, sums[:-1])
