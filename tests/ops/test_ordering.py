"""Sorting, running totals and scatters, where the op table's small, distinct operands do not reach."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same

DTYPES = "bool int8 uint8 int16 int32 uint32 int64 uint64 float16 float32 float64".split()


def with_ties(dtype, *shape):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    pool = np.frombuffer(rng.bytes(8 * 300), dtype)
    if "float" in dtype:
        pool = np.concatenate([pool, np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] * 20, dtype)])
    return rng.choice(pool, shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0,), (3, 0), (2, 1), (5, 160), (3, 161), (70_000,), (300, 200)])
def test_sorting_is_stable_with_nan_last(dtype, shape):
    x = with_ties(dtype, *shape)
    ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
    same(td.argsort(x), np.argsort(ranks, stable=True))
    same(td.argsort(x, descending=True), np.argsort(-ranks, stable=True))
    same(td.sort(x, axis=0), np.take_along_axis(x, np.argsort(ranks, 0, stable=True), 0))


@pytest.mark.parametrize("length", [161, 169, 500])
def test_sorting_rows_that_are_in_order_or_nearly(length):
    steps = np.arange(length, dtype=np.int32)
    rising = np.array([steps, steps // 3, 0 * steps, steps % (length - 1), np.roll(steps, 1), steps == length - 1])
    x = np.concatenate([rising, -rising])
    same(td.argsort(x), np.argsort(x, stable=True))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
@pytest.mark.parametrize("length", [0, 1, 2, 6, 7, 100])
def test_searchsorted(dtype, length):
    table, queries = with_ties(dtype, length), with_ties(dtype, 4, 50)
    sorter = np.argsort(table)
    for side in ("left", "right"):
        same(td.searchsorted(table, queries, side=side, sorter=sorter), np.searchsorted(table[sorter], queries, side))


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (700, 300), (3, 50_000), (20, 30, 33)])
def test_running_totals_along_each_axis(shape, mode):
    x = normal(*shape)
    for axis in range(len(shape)):
        close(mode(lambda x, axis=axis: td.cumsum(x * 2, axis) + 1)(x), np.cumsum(x * 2, axis, float) + 1, 1e-6)
        same(mode(lambda x, axis=axis: td.cummax(x, axis))(x), np.maximum.accumulate(x, axis))


def test_running_totals_keep_their_precision_and_nans():
    assert td.cumsum(td.ones(2**24 + 8))[-1].item() == 2**24 + 8
    same(td.cumsum(np.full(3, 200, np.uint8)), np.array([200, 400, 600], np.uint32))
    same(td.cummin([2.0, 1.0, np.nan, 0.0]), np.array([2, 1, np.nan, np.nan], np.float32))
    same(td.cumprod(np.array([1j, 2j, 3])), np.array([1j, -2, -6]))


@pytest.mark.parametrize(
    "product", [lambda u: td.cumprod(u)[-1], lambda u: td.ones(2).at[[1, 1, 1, 1]].multiply(u)[1], td.prod]
)
@pytest.mark.parametrize("u", [[2, 0, 5, 3], [0, 0, 5, 3], [2, 3, 0, 0], [0, 0, 0, 7]])
def test_derivatives_of_products_at_zeros(product, u):
    u = np.array(u, np.float32)
    assert td.grad(product)(u).tolist() == [np.delete(u, i).prod() for i in range(4)]
    expected = [[np.delete(u, [i, j]).prod() * (i != j) for i in range(4)] for j in range(4)]
    assert td.hessian(product)(u).tolist() == expected


def test_ties_share_the_derivative_of_a_scattered_maximum():
    gradients = td.grad(lambda x, u: x.at[[0, 0, 1, 1]].max(u).sum(), (0, 1))(td.ones(2), td.asarray([1.0, 0, 3, 3]))
    assert [g.tolist() for g in gradients] == [[0.5, 0], [0.5, 0, 0.5, 0.5]]


def test_modes(mode):
    x, strays = td.asarray([5, 6, 7]), td.asarray([-4, 3, 2**31 - 1])
    assert mode(lambda i: x.at[i].set(0, mode="drop"))(strays).tolist() == [5, 6, 7]
    assert mode(lambda i: x.at[i].get(mode="clip"))(strays).tolist() == [5, 7, 7]
    assert mode(lambda i: x.at[i].get(mode="fill"))(strays).tolist() == [-(2**31)] * 3
    assert np.isnan(td.zeros(0).at[10**30].get(mode="fill").item())
    assert x.at[td.ds(2, 3)].add(1, mode="drop").tolist() == [5, 6, 8]
    assert x.at[td.ds(2, 3)].add(1, mode="clip").tolist() == [5, 6, 10]
    assert td.segment_sum([1, 2, 4], [1, -1, 2], 2, mode="drop").tolist() == [0, 1]
    assert td.segment_sum([1, 2, 4], [1, 1, 2]).tolist() == [0, 3, 4]
    for ids in ([1, -1, 0], [1, 2, 0]):
        with pytest.raises(IndexError, match="2 segments"):
            mode(lambda ids: td.segment_sum([1, 2, 4], ids, 2))(td.asarray(ids)).tolist()
    with pytest.raises(td.TraceError, match="num_segments"):
        td.jit(td.segment_sum)(x, x)
    with pytest.raises(ValueError, match="mode"):
        x.at[0].set(1, mode="fill")


@pytest.mark.parametrize("update", ["multiply", "min", "max"])
def test_an_update_in_a_branch_touches_only_the_lanes_that_take_it(update):
    def f(taken, x):
        return td.cond(taken, lambda x: getattr(x.at[[0, 0]], update)(td.asarray([2.0, 5.0])), lambda x: x, x)

    changed = {"multiply": 30, "min": 2, "max": 5}[update]
    assert td.vmap(f)(td.asarray([True, False]), td.full((2, 2), 3.0)).tolist() == [[changed, 3], [3, 3]]
