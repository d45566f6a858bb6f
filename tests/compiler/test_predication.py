"""A choice between an array and an update of it costs only the update."""

import re

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, same

N = 500


def assert_steps_are_small(function, *args):
    """No stage inside a loop has an extent as long as the arrays."""
    text = td.jit(function).trace(*args).explain()
    extents = re.findall(r"^ {6,}\w+ \[([\d, ]*)\]", text, re.MULTILINE)
    assert extents
    assert all(int(size) < N for shape in extents for size in shape.split(",") if size), text


def looped(step):
    return lambda b, limit: td.fori_loop(0, N - 3, lambda i, b: step(i < limit, b, i), b)


def chained(b, i):
    b = b.at[i + 1].add(b[i])
    return b.at[i + 2].set(b[i + 1] * 0.5)


def numpy_chained(b, i):
    b[i + 1] += b[i]
    b[i + 2] = b[i + 1] * 0.5


UPDATES = {
    "set": (lambda b, i: b.at[i + 1].set(b[i] + 1), lambda b, i: b.__setitem__(i + 1, b[i] + 1)),
    "add": (lambda b, i: b.at[i // 2].add(b[i]), lambda b, i: np.add.at(b, i // 2, b[i].copy())),
    "multiply": (lambda b, i: b.at[i].multiply(2), lambda b, i: np.multiply.at(b, i, 2)),
    "max": (lambda b, i: b.at[i + 1].max(b[i]), lambda b, i: np.maximum.at(b, i + 1, b[i].copy())),
    "duplicates": (lambda b, i: b.at[i + td.arange(3) // 2].add(1), lambda b, i: np.add.at(b, [i, i, i + 1], 1)),
    "slice": (lambda b, i: b.at[td.ds(i, 3)].min(0.5), lambda b, i: np.minimum.at(b, [i, i + 1, i + 2], 0.5)),
    "chain": (chained, numpy_chained),
}


def expected(update, b, steps):
    b = b.copy()
    for i in steps:
        update(b, i)
    return b


@pytest.mark.parametrize("shape", [(N,), (N, 3)])
@pytest.mark.parametrize("name", UPDATES)
def test_a_loop_of_conditional_updates_is_linear(name, shape):
    (update, oracle), b = UPDATES[name], normal(*shape)
    for step in (lambda c, b, i: td.where(c, update(b, i), b), lambda c, b, i: td.where(~c, b, update(b, i))):
        assert_steps_are_small(looped(step), b, 40)
        same(td.jit(looped(step))(b, 40), expected(oracle, b, range(40)))


@pytest.mark.parametrize("name", ["set", "duplicates", "chain"])
@pytest.mark.parametrize("choose", [td.where, lambda c, new, old: td.cond(c, lambda: new(), lambda: old)])
def test_each_lane_may_have_its_own_condition(name, choose):
    (update, oracle), b, limits = UPDATES[name], normal(3, N), np.array([0, 7, 40], np.int32)

    def step(c, b, i):
        return choose(c, update(b, i) if choose is td.where else lambda: update(b, i), b)

    function = td.vmap(looped(step))
    assert_steps_are_small(function, b, limits)
    same(td.jit(function)(b, limits), np.stack([expected(oracle, row, range(k)) for row, k in zip(b, limits)]))


def test_both_arms_may_be_updates_and_choices_may_nest():
    def step(c, b, i):
        return td.where(c, b.at[i].add(1), td.where(i % 2 == 0, b.at[i + 1].multiply(3), b))

    def oracle(b, i):
        b[i] += i < 40
        b[i + 1] *= 3 if i >= 40 and i % 2 == 0 else 1

    assert_steps_are_small(looped(step), normal(N), 40)
    same(td.jit(looped(step))(normal(N), 40), expected(oracle, normal(N), range(N - 3)))


def test_trees_of_carries_and_refs():
    update, oracle = UPDATES["set"]

    def function(b, limit):
        ref = td.Ref(b)

        def step(c, old, i):
            ref[...] = td.where(c, update(ref[...], i), ref[...])
            return td.tree.map(lambda x: td.where(c, update(x, i), x), old)

        return *looped(step)((b, -b), limit), ref[...]

    b = normal(N)
    assert_steps_are_small(function, b, 40)
    for actual, start in zip(td.jit(function)(b, 40), (b, -b, b)):
        same(actual, expected(oracle, start, range(40)))


@pytest.mark.parametrize("name", ["set", "add", "chain"])
def test_derivatives_are_linear_too(name):
    (update, oracle), b, weights = UPDATES[name], normal(N, dtype=np.float64), normal(N, dtype=np.float64, seed=1)
    function = looped(lambda c, b, i: td.where(c, update(b, i), b))
    jacobian = expected(oracle, np.eye(N), range(9)) - expected(oracle, np.zeros((N, N)), range(9))  # as it is affine
    for derivative, wanted in [
        (td.grad(lambda b: function(b, 9) @ weights), weights @ jacobian),
        (lambda b: td.jvp(lambda b: function(b, 9), (b,), (weights,))[1], jacobian @ weights),
    ]:
        assert_steps_are_small(derivative, b)
        close(td.jit(derivative)(b), wanted, 1e-12)


def test_the_gradient_of_a_branch_under_vmap_is_linear():
    (update, oracle), limits = UPDATES["set"], np.array([0, 9], np.int32)
    function = td.vmap(looped(lambda c, b, i: td.cond(c, lambda: update(b, i), lambda: b)))
    gradient = td.grad(lambda b: function(b, limits).sum())
    jacobians = [expected(oracle, np.eye(N), range(k)) - expected(oracle, np.zeros((N, N)), range(k)) for k in limits]
    assert_steps_are_small(gradient, normal(2, N))
    close(td.jit(gradient)(normal(2, N)), np.sum(jacobians, axis=1))


def test_an_update_that_is_not_chosen_is_still_checked():
    def function(b, c, i):
        b1 = b.at[0].set(i)
        return td.where(c, b1.at[b1[0]].set(1), b)

    with pytest.raises(IndexError, match="Index 77 is out of range"):
        np.asarray(td.jit(function)(np.zeros(50, np.int32), np.False_, np.int32(77)))


@pytest.mark.parametrize("seed", range(40))
def test_random_choices_keep_every_bit(seed):
    rng, shape = np.random.default_rng(seed), (40, 6)
    dtype = [np.float32, np.float64, np.float16, np.complex64][seed % 4]
    # Products make 0.0 of -0.0, and NumPy leaves it open which of the two is the larger.
    methods = ["set", "add", *([] if dtype is np.complex64 else ["multiply"] if seed % 3 else ["min", "max"])]
    b = rng.choice([-0.0, -0.0, np.nan, np.inf, 1.5, -2.0], shape).astype(dtype)
    condition = rng.random([(), (), (6,), (40, 1), shape][rng.integers(5)]) < 0.5

    def function(b, condition, k):
        rng = np.random.default_rng(seed)

        def updated(x, count):
            for _ in range(count):
                index = [k[0], (k, 2), (k, k), k[:2], (td.ds(k[1], 4), k[2]), (k * 30, 1)][kind := rng.integers(6)]
                mode = "drop" if kind == 5 else None
                x = getattr(x.at[index], rng.choice(methods))([x[k[0], 2], 3.0][rng.integers(2)], mode=mode)
            return x

        base = updated(b, rng.integers(2))
        x, y = updated(base, rng.integers(4)), updated(base, rng.integers(3))
        return td.where(condition, x, y), x[k[0]]

    args = (b, condition, np.array([1, 1, 4], np.int32))
    actual = td.jit(function)(*args)
    with reference():
        for found, wanted in zip(actual, td.jit(function)(*args)):
            assert np.asarray(found).tobytes() == np.asarray(wanted).tobytes()


def test_a_lane_that_skips_a_complex_update_keeps_its_negative_zeros():
    b = np.full((2, 8), complex(-0.0, -0.0), np.complex64)
    function = td.vmap(lambda c, b: td.cond(c, lambda: b.at[1].add(1j), lambda: b))
    assert np.asarray(td.jit(function)(np.array([False, True]), b))[0].tobytes() == b[0].tobytes()
