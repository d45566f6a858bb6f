"""`associative_scan`, `map` and unrolled scans, and the smaller of JAX's conventions."""

import itertools
import pickle

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same

pytestmark = pytest.mark.any_device


def affine(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


@pytest.mark.parametrize("shape", [(0,), (1,), (7, 20), (4095,), (4096,), (5003,), (70_001, 1), (1500, 3)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_linear_recurrence(shape, reverse):
    a, b = np.tanh(normal(*shape, dtype=np.float64)), normal(*shape, dtype=np.float64, seed=1)
    order = slice(None, None, -1 if reverse else 1)
    wanted = np.reshape([h for _, h in itertools.accumulate(zip(a[order], b[order]), affine)], shape)[order]
    close(td.associative_scan(affine, (a, b), reverse)[1], wanted, 1e-12)


@pytest.mark.parametrize("length", [5, 1100])
def test_it_keeps_the_order_and_the_axis_and_composes(length, mode):
    matrices = np.eye(2) + normal(2, length, 2, 2, dtype=np.float64) / 100
    wanted = [list(itertools.accumulate(own, np.matmul)) for own in matrices]
    close(mode(lambda x: td.associative_scan(td.matmul, x, axis=1))(matrices), wanted, 1e-12)
    close(mode(td.vmap(lambda x: td.associative_scan(td.matmul, x)))(matrices), wanted, 1e-12)
    x = normal(4 * length, dtype=np.float64)
    found = mode(td.grad(lambda x: (td.associative_scan(td.add, x) ** 2).sum()))(x)
    close(found, 2 * np.cumsum(np.cumsum(x)[::-1])[::-1], 1e-12)


def test_it_takes_dynamic_sizes_and_names_mistakes():
    f = td.jit(lambda x: td.associative_scan(td.maximum, x, axis=-1), dynamic=True)
    for x in (normal(3, 5), normal(2, 9)):
        same(f(x), np.maximum.accumulate(x, -1))
    assert f.cache_info().traces == 1
    with pytest.raises(td.ShapeError, match="one length"):
        td.associative_scan(affine, (td.ones(3), td.ones(4)))
    with pytest.raises(td.ShapeError, match="must give int32"):
        td.associative_scan(td.divide, td.arange(3))


@pytest.mark.parametrize("batch_size", [None, 1, 3, 7, 8])
def test_map(batch_size, mode):
    xs = {"a": normal(7, 3), "b": normal(7)}

    def f(xs):
        return td.map(lambda x: (x["a"].sum() * x["b"], x["a"][:2]), xs, batch_size)

    products, parts = mode(f)(xs)
    close(products, xs["a"].sum(1) * xs["b"])
    same(parts, xs["a"][:, :2])
    close(mode(td.grad(lambda xs: f(xs)[0].sum()))(xs)["b"], xs["a"].sum(1))


@pytest.mark.parametrize("unroll", [False, 2, 3, 6, 9, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_an_unrolled_scan(unroll, reverse, mode):
    x, steps, order = normal(7, 2), td.Ref(0), slice(None, None, -1 if reverse else 1)

    def step(h, row):
        steps[...] += 1
        return h / 2 + row, h

    def f(x):
        return td.scan(step, td.zeros(2), x, reverse=reverse, unroll=unroll)

    states = list(itertools.accumulate(x[order], lambda h, row: h / 2 + row, initial=np.zeros(2)))
    last, earlier = mode(f)(x)
    close(last, states[-1])
    close(earlier, states[:-1][order])
    close(mode(td.grad(lambda x: f(x)[0][0]))(x)[:, 0], 0.5 ** np.arange(7)[::-1][order])
    assert steps.item() == 14


def test_counts_below_one_are_refused():
    with pytest.raises(ValueError, match="unroll"):
        td.scan(lambda c, x: (c, x), 0, td.ones(3), unroll=0)
    with pytest.raises(ValueError, match="batch_size"):
        td.map(td.sin, td.ones(3), 0)


def test_linearize_runs_the_function_once(mode):
    calls, x, v = [], normal(3), normal(3, seed=1)

    def f(x, v):
        y, push, aux = td.linearize(lambda x, s: calls.append(0) or ({"y": td.sin(x) * s}, 5), x, 2.0, has_aux=True)
        return y["y"], push(v, 0.0)["y"], td.vmap(push)(td.stack([v, -v]), td.ones(2))["y"], aux

    y, along, both, aux = mode(f)(x, v)
    close([y, along], [2 * np.sin(x), 2 * np.cos(x) * v])
    close(both, [np.sin(x) + 2 * np.cos(x) * v, np.sin(x) - 2 * np.cos(x) * v])
    assert (len(calls), int(aux)) == (1, 5)
    with pytest.raises(td.ShapeError, match="like its value"):
        td.linearize(td.sin, x)[1](v[1:])


def test_eval_shape_computes_nothing():
    ref, huge = td.Ref(0), td.ShapeDtype((10**6, 10**6), td.float16)

    def f(x, *, n):
        ref[...] += 1
        return {"sums": x.sum(0), "rest": (x > n,)}

    found = td.eval_shape(f, huge, n=1)
    assert found == {"sums": td.ShapeDtype((10**6,), td.float16), "rest": (td.ShapeDtype(huge.shape, td.bool),)}
    assert (ref.item(), huge.ndim, huge.size) == (0, 2, 10**12)
    assert td.eval_shape(td.transpose, td.ShapeDtype(("n", 3), td.int8)) == td.ShapeDtype((3, "n"), td.int8)
    inside = td.jit(lambda x: td.zeros(td.eval_shape(lambda y: y[1:], x).shape), dynamic=True)
    assert [inside(td.ones(n)).shape for n in (4, 6)] == [(3,), (5,)]


def test_vjp_gives_an_integer_zeros(mode):
    found = mode(lambda x, i: td.vjp(lambda x, i: x[i] * i, x, i)[1](1.0))(td.ones(3), td.asarray(2))
    assert [x.tolist() for x in found] == [[0, 0, 2], 0] and found[1].dtype == td.int32


def test_checkpoint_leaves_static_arguments_as_they_are():
    f = td.checkpoint(lambda x, n: x ** int(n), static_argnums=-1)
    assert td.grad(f)(td.asarray(2.0), td.asarray(3)).item() == 12
    assert pickle.loads(pickle.dumps(td.checkpoint(td.add, 1)))(1, 2).item() == 3
    with pytest.raises(ValueError, match="static_argnums"):
        td.checkpoint(td.sin, 1)(1.0)
