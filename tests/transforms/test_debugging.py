"""`debug_nans` and `disable_jit`."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same


def written(source):
    return eval(compile(source, "model.py", "eval"), {"td": td, "np": np})


@pytest.mark.parametrize(
    ("source", "op"),
    [
        ("lambda x: td.exp(\ntd.log(x - 1)).sum() * 2", "log"),
        ("lambda x: td.where(x > 0, td.sqrt(x - 1), 0) + (\nx / x)", "div"),
        ("lambda x: td.scan(lambda c, y: (c +\ntd.sqrt(y - 1), c), 0.0, x)[0]", "sqrt"),
        ("td.vmap(lambda x: td.cond(x < 1, lambda:\ntd.arccosh(x), lambda: x))", "acosh"),
        ("td.grad(lambda x: (0.0 *\ntd.sqrt(x)).sum())", "div"),
        ("td.grad(td.jit(lambda x: (0.0 *\ntd.sqrt(x)).sum()))", "div"),
        ("lambda x: td.concatenate([td.log(x - 1),\ntd.arcsin(x)])[2:]", "asin"),
        ("lambda x: -(\ntd.sum(td.asarray([[np.nan, 1], [np.inf, -np.inf]]) + x, 1))", "reduce_sum"),
        ("lambda x: 1 + (\ntd.full((2, 2), np.inf) @ x)", "matmul"),
    ],
)
def test_it_names_the_op_that_made_the_nan_in_a_result(source, op, mode):
    f, x = mode(written(source)), td.asarray([0.0, 2.0])
    assert np.isnan(f(x).numpy()).any()
    with pytest.raises(FloatingPointError, match=rf"^{op} made a NaN.  \(model.py:2\b"), td.debug_nans():
        td.eval(f(x))
    assert np.isnan(f(x).numpy()).any()


def test_nans_that_are_given_or_dropped_are_let_be(mode):
    x = td.asarray([-4.0, 4.0, np.nan])
    with td.debug_nans():
        same(mode(lambda x: td.where(x < 0, 0, td.sqrt(x)))(x), np.float32([0, 2, np.nan]))
        same(mode(td.grad(lambda x: td.where(x > 0, td.sqrt(x), 0).sum()))(x), np.float32([0, 0.25, 0]))
        with pytest.raises(FloatingPointError, match="sqrt"):
            td.eval(mode(td.sqrt)(x))


def test_a_stored_nan_raises_only_when_it_is_read():
    with td.debug_nans():
        for f in (td.sqrt, td.jit(td.sqrt)):
            value, slope = td.value_and_grad(lambda x, f=f: td.where(x > 0, f(x), 0))(-4.0)
            assert (value.item(), slope.item()) == (0, 0)
        y = td.log(td.asarray([-1.0, 1.0]))
        assert td.where(y == 0, y, 5).tolist() == [5, 0] and y[1:].tolist() == [0]
        for spoiled in (y, y + 1):
            with pytest.raises(FloatingPointError, match="log"):
                spoiled.numpy()


def test_a_step_that_makes_a_nan_leaves_the_weights():
    weight = td.Ref(td.ones(2))
    step = td.jit(lambda x: weight.__setitem__(..., weight * td.log(x)))
    with pytest.raises(FloatingPointError, match="log"), td.debug_nans():
        step(-1.0), td.synchronize()
    assert weight.tolist() == [1, 1]


def program(x, note, name="a"):
    def step(total, row):
        note(row)
        return td.switch(td.argmax(row) - 1, [lambda: total + 1, lambda: total * row[0]]), {"row": row * 2}

    total, rows = td.scan(step, 0, x, reverse=True)
    total = td.fori_loop(0, 2, lambda i, y: note(i) or y + i, total)
    count, total = td.while_loop(lambda s: s[0] < len(name), lambda s: note(s[1]) or (s[0] + 1, s[1] * 2), (0, total))
    return td.checkpoint(lambda y: note(y) or td.cond(count > 1, td.sin, td.cos, y))(total), rows, count


def test_without_jit_python_sees_every_step_and_the_results_are_the_same():
    x, seen = normal(4, 3), []
    f = td.jit(program, static_argnums=(1, 2))
    wanted = f(x, lambda _: None, "ab")
    with td.disable_jit():
        found = f(x, lambda value: seen.append(value.tolist()), "ab")
    assert seen[:6] == [*x[::-1].tolist(), 0, 1] and len(seen) == 9 and f.cache_info().traces == 1
    for pair in zip(*map(td.tree.leaves, (found, wanted)), strict=True):
        assert pair[0].dtype == pair[1].dtype
        close(*pair)


def test_the_other_transforms_work_without_jit():
    f, x = td.jit(lambda x: program(x, lambda _: None)[0]), normal(2, 4, 3)
    wanted = td.vmap(td.grad(f))(x)
    with td.disable_jit():
        close(td.grad(f)(x[0]), wanted[0])
        close(td.vmap(td.grad(f))(x), wanted)
        rows = td.Ref(td.zeros(3))
        td.scan(lambda n, row: (row.__setitem__(..., n) or n + 1, None), 5.0, rows)
        same(td.scan(lambda c, y: (c + y, c), 0, np.float16([1, 2]))[1], np.float16([0, 1]))
        assert rows.tolist() == [5, 6, 7]
        assert td.scan(lambda c, y: (c, y), 0, td.ones((0, 2)))[1].shape == (0, 2)
        with pytest.raises(td.ShapeError, match="must keep the type"):
            td.fori_loop(0, 2, lambda i, y: y[1:], td.ones(3))
