"""Calls that have been seen before take shorter ways, which must change nothing."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, compiled_modules, normal
from treadle.ops import recipes

EXPRESSIONS = """x[1:, ::-2]; x[..., None, 1]; x[:, 1:][1]; x.sum(); x.sum(0, keepdims=True); xp.mean(x, axis=(0, 1))
x.max(1); x.argmin(); xp.var(x, ddof=1); xp.pad(x, 1); xp.pad(x, ((0, 1), (2, 0)), 'wrap'); xp.roll(x, -1, 1); x.T
x.reshape(2, -1); xp.concatenate([x, y[None], x]); xp.stack((y, y + 1), 1); x @ y; xp.vdot(y, y); xp.outer(y, y); x * y
y.sum() * x; 2 / x[0, :1] - y; xp.where(x > 0, y, -0.5); xp.clip(x, -0.25, 0.5); xp.einsum('ij,j->i', x, y); xp.diff(x)
xp.cumsum(x, 1); xp.linalg.norm(x); xp.flip(x, 0); (x > 0) & (y < 0); x ** 2; xp.roll(x, y.argmax(), 1)"""


@pytest.mark.parametrize("source", EXPRESSIONS.replace("\n", "; ").split("; "))
def test_a_recipe_gives_what_numpy_does(source):
    for seed, dtype in enumerate([np.float32] * 4 + [np.float64] * 4):
        x, y = normal(3, 4, seed=seed, dtype=dtype), normal(4, seed=seed, dtype=dtype)
        found, wanted = (eval(source, {"xp": xp, "x": xp.asarray(x), "y": xp.asarray(y)}) for xp in (td, np))
        assert found.dtype == wanted.dtype or wanted.dtype.kind == "i"
        close(found, wanted, 1e-5)


def test_a_recipe_spares_the_parsing_and_names_the_present_line(monkeypatch):
    x = td.asarray(normal(7, 11))
    for _ in range(2):
        x[2:5, 3:]
    monkeypatch.setattr("treadle.ops.indexing.parse_index", None)
    with td.named_scope("later"):
        node = eval(compile("x[2:5, 3:]", "here.py", "eval"))._node
    assert (node.source, node.op_name, node.shape) == ("here.py:1", "later/slice", (3, 8))


def test_options_that_are_equal_but_unlike_have_their_own_recipes():
    x = td.asarray(np.int32([1]))
    for value in (1, 1.0, True, 0.0, -0.0) * 3:
        assert td.signbit(td.where(x < 0, x, value)).item() == np.signbit(value)
        assert td.where(x < 0, x, value).dtype == (td.float32 if type(value) is float else td.int32)
    for dtype in (td.float32, td.float64) * 3:
        with td.default_dtype(dtype):
            assert x.mean().dtype == dtype


def test_warnings_errors_and_values_are_met_on_every_call():
    x = td.ones((2, 3))
    for count in range(4):
        with pytest.warns(UserWarning, match="boolean"):
            x.sum(True)
        with pytest.raises(IndexError):
            x[:, 3]
        assert x[0][td.arange(3) < count].shape == (count,)


def test_a_long_list_is_not_kept():
    x, count = td.arange(500), len(recipes._recipes)
    assert x[list(range(300))].sum(None, initial=np.int32(0)).item() == 44850 and len(recipes._recipes) == count


def warmed(f, *arguments):
    for _ in range(5):
        td.eval(f(*arguments))
    assert f._shortcut[0]
    return f


def test_a_shortcut_takes_only_the_calls_that_it_was_made_for():
    x = td.asarray(normal(5))
    f = warmed(td.jit(lambda x, scale=2: {"half": x / scale, "ones": td.ones(2)}), x)
    for other in (x, x + 1, td.asarray(normal(6)), td.asarray(np.float64(x)), np.asarray(x), td.Ref(x)):
        close(f(other)["half"], np.asarray(other) / 2)
    close(f(x, 4)["half"], x.numpy() / 4)
    close(f(x, scale=4)["half"], x.numpy() / 4)
    assert td.grad(lambda x: f(x)["half"].sum())(x).tolist() == [0.5] * 5
    with td.default_dtype(td.float64):
        assert f(x)["ones"].dtype == td.float64
    td.set_default_dtype(td.float64)
    try:
        assert f(x)["ones"].dtype == td.float64
    finally:
        td.set_default_dtype(td.float32)
    results = [f(td.asarray(np.full(5, n, np.float32)))["half"] for n in range(4)]
    assert [y[0].item() for y in results] == [0, 0.5, 1, 1.5]


def test_a_check_that_fails_on_a_shortcut_is_reported():
    x = td.asarray(normal(5))
    f = warmed(td.jit(lambda x, i: x[i]), x, td.asarray(np.int32([4])))
    with pytest.raises(IndexError, match="5 is out of range"):
        f(x, td.asarray(np.int32([5]))).item()


def test_control_flow_outside_jit_compiles_once_and_sees_what_has_changed():
    settings, xs = {"rate": 0.5, "shift": td.asarray(np.float32(0))}, normal(20)

    def run():
        total, _ = td.scan(lambda total, x: (total * settings["rate"] + x + settings["shift"], None), 0.0, xs)
        return td.cond(total > 1e9, lambda: total, lambda: total + settings["shift"]).item()

    counts = []
    for rate, shift in ((0.5, 0), (0.5, 0), (0.5, 3), (0.25, 3)):
        settings.update(rate=rate, shift=td.asarray(np.float32(shift)))
        close(run(), np.polyval(xs + shift, rate) + shift, 1e-5)
        counts.append(compiled_modules())
    assert counts[0] == counts[2]
