"""Components as scalars, register tiles, fused borders and time tiling, against NumPy, and that each takes place."""

import numpy as np
import pytest

import treadle as td
from tests.fuzz import machines
from tests.support.helpers import close, normal, on_threads, same

TINY = machines.MACHINES[2]


def stages(function, *arguments):
    lines = td.jit(function).trace(*arguments).explain().splitlines()
    return [line.strip().split(":")[0] for line in lines if "]" in line.split(":")[0]]


def runge_kutta(xp, y):
    def slope(y):
        return xp.stack([y[..., 1] - y[..., 0], y[..., 0] * (2 - y[..., 2]), y[..., 0] * y[..., 1]], -1)

    first = slope(y)
    return y + (first + slope(y + first / 8)) / 16 / (1 + (y * y).sum(-1, keepdims=True))


@pytest.mark.parametrize("count", [7, 8, 9, 37, 5000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_batch_of_small_systems(count, dtype):
    y = normal(count, 3, dtype=dtype)
    for options in ({}, {"dynamic": {0: (0,)}}):
        same(td.jit(lambda y: runge_kutta(td, y), **options)(y), runge_kutta(np, y))
    assert count < 8 or stages(lambda y: runge_kutta(td, y), y) == [f"map [{count}]"]


def test_one_small_system_is_one_nest_in_its_loop():
    def solve(y):
        return td.fori_loop(0, 9, lambda _, y: runge_kutta(td, y), y)

    y = expected = normal(3)
    for _ in range(9):
        expected = runge_kutta(np, expected)
    same(td.jit(solve)(y), expected)
    assert stages(solve, y)[-2:] == ["loop []", "map []"]


def test_small_products_fuse_with_their_neighbours():
    def strain(xp, f):
        return (f.mT @ f - xp.eye(3, dtype=f.dtype)) @ f

    f = normal(101, 3, 3, dtype=np.float64)
    close(td.jit(lambda f: strain(td, f))(f), strain(np, f), 1e-14)
    assert not any(stage.startswith("matmul") for stage in stages(lambda f: strain(td, f), f))


def test_a_scatter_of_a_long_formula_adds_in_order():
    x, ids = normal(1003, dtype=np.float64), np.arange(1003) // 3 % 7
    terms = td.jit(lambda x: td.exp(td.sin(x)))(x).numpy()
    same(td.jit(lambda x, ids: td.segment_sum(td.exp(td.sin(x)), ids, 7))(x, ids), np.bincount(ids, terms))


@pytest.mark.parametrize("rows", [63, 64, 67])
def test_register_tiles(rows):
    def distances(x, y):
        return abs(x[:, None] - y).sum(-1)

    x, y = normal(rows, 50), normal(130, 50, seed=1)
    close(td.jit(distances)(x, y), distances(x, y))
    assert any(stage.startswith("reduce [16, ") for stage in stages(distances, x, y)) == (rows >= 64)


@pytest.mark.parametrize("shape", [(15, 15), (16, 16), (40, 131), (33, 20, 70)], ids=str)
def test_rolls_are_read_where_they_lie(shape):
    def around(xp, u):
        return sum(xp.roll(u, shift, axis) for shift in (1, -1) for axis in range(u.ndim))

    u = normal(*shape)
    same(td.jit(lambda u: around(td, u))(u), around(np, u))
    assert (len(stages(lambda u: around(td, u), u)) == 1) == (shape[0] >= 16)


def heat(xp, u, before):
    inside = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    if xp is np:
        (u := u.copy())[1:-1, 1:-1] = inside
    return u if xp is np else u.at[1:-1, 1:-1].set(inside), before


def wave(xp, u, before):
    wide = xp.pad(u, 2)
    return (wide[4:, 2:-2] + wide[1:-3, 2:-2] + wide[2:-2, :-4]) / 2 - before, u


@pytest.mark.parametrize("step", [heat, wave])
@pytest.mark.parametrize(("rows", "steps"), [(2003, 8), (1500, 11), (700, 3)])
def test_time_tiling_changes_no_bit(step, rows, steps):
    start = expected = normal(rows, 13), normal(rows, 13, seed=1)
    for _ in range(steps):
        expected = step(np, *expected)
    machines.reached.clear()
    with on_threads(3), machines.compiled_for(TINY):
        found = td.jit(lambda start: td.fori_loop(0, steps, lambda _, state: step(td, *state), start))(start)
        td.tree.map(same, found, expected)
    assert ("time tiling on several threads" in machines.reached) == (steps > 3)


def test_a_carry_that_becomes_another_is_not_copied():
    def leap(start):
        return td.fori_loop(0, 6, lambda _, state: (td.sin(state[0]) - state[1], state[0]), start)

    listed = stages(leap, (normal(300, 300), normal(300, 300)))
    assert not any(stage.startswith("copy [90000]") for stage in listed[listed.index("loop []") :])
