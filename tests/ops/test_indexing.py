"""Sequences of arrays in an index, and `x.at`."""

import itertools

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import normal, same

X = normal(4, 3)

SEQUENCES = [
    lambda i, j: np.s_[(i, j), :],
    lambda i, j: np.s_[:, (i, 0, j)],
    lambda i, j: np.s_[(i, j), [j, 1]],
    lambda i, j: np.s_[[[i], [j]], :],
    lambda i, j: np.s_[([0, 1], (j, i)), ...],
    lambda i, j: np.s_[(np.array([0, 1]), [j, i]), 1],
]


@pytest.mark.parametrize("index", SEQUENCES)
@pytest.mark.parametrize("kinds", [(int, int), (np.uint64, np.int8)])
def test_sequences_of_traced_integers(mode, index, kinds):
    def function(x, i, j):
        at, ref = index(i, j), td.Ref(x)
        ref[at] = 7
        return x[at], x.at[at].set(7), ref[...]

    read, updated, written = mode(function)(td.asarray(X), *map(td.asarray, (kinds[0](2), kinds[1](-1))))
    expected = X.copy()
    expected[index(2, -1)] = 7
    same(read, X[index(2, -1)])
    same(updated, expected)
    same(written, expected)


def test_sequences_of_python_ints_under_transforms():
    same(td.jit(lambda x, i, j: x[(i, j), :])(X, 2, -1), X[(2, -1), :])
    same(td.vmap(lambda i: td.asarray(X)[(i, 0), :])(td.arange(2)), X[[[0, 0], [1, 0]]])
    same(td.jit(lambda x: x[(0, x.shape[0] - 1), :], dynamic=True)(X), X[(0, 3), :])
    same(td.arange(300)[[td.asarray(1, td.int8), 299]], np.array([1, 299], np.int32))
    with pytest.raises(IndexError, match="must be integers"):
        td.jit(lambda x, i: x[(i, 0.5), :])(X, 1)


def test_a_second_index_selects_from_the_first():
    assert td.zeros((2, 2)).at[0][1].set(5.0).tolist() == [[0, 5], [0, 0]]
    firsts = [1, np.s_[:], np.s_[::-1, 1:], np.s_[:, 2], None, ...]
    for first, second in itertools.product(firsts, [0, np.s_[:1], [0], np.s_[..., -1]]):
        expected = X.copy()
        expected[first][second] = 5
        same(td.asarray(X).at[first][second].set(5), expected)
        same(td.asarray(X).at[first][second].get(), X[first][second])


def test_a_second_index_with_duplicates_and_modes(mode):
    x = td.zeros((2, 2))
    assert mode(lambda x, i: x.at[[1, 1]][:, i].add(1))(x, 0).tolist() == [[0, 0], [2, 0]]
    assert td.grad(lambda v: x.at[[1, 1]][:, 0].add(v).sum())(1.0).item() == 2
    assert x.at[0][[1, 2]].set(5, mode="drop").tolist() == x.at[0][2].set(5, mode="clip").tolist() == [[0, 5], [0, 0]]
    assert x.at[[0, 2]][:, 1].get(mode="fill", fill_value=9).tolist() == [0, 9]
    with pytest.raises(IndexError, match="Index 2 is out of range"):
        x.at[0][2].set(5)
    with pytest.raises(TypeError, match="not iterable"):
        list(x.at)


@pytest.mark.parametrize("kind", [td.Ref, td.nn.Parameter, td.asarray])
def test_an_update_that_nothing_uses_warns(mode, kind):
    def function():
        x.at[1].set(9.0)
        x.at[1].add(9.0)
        x.at[1].multiply(9.0)
        x.at[1].min(-9.0)
        x.at[1].max(9.0, mode="clip")
        return x.at[0].set(2.0)

    x = kind(td.ones(2))
    with pytest.warns(UserWarning, match="This update is lost") as caught:
        assert mode(function)().tolist() == [2, 1]
    assert len(caught) == 5


def test_an_update_that_is_used_or_kept_is_quiet(mode):
    def function(x):
        ref, shape = td.Ref(x), x.at[0].set(1.0).shape
        ref[...] = ref.at[0].add(1.0)
        total = x.at[1].set(5.0).at[0].add(1.0).sum() + ref.at[1].set(0.0).sum()
        for position in range(2):
            _latest = x.at[position].set(3.0)
        for position in range(2):
            x = x.at[position].set(total)  # the last is never needed
        return td.broadcast_to(total, shape)

    assert mode(function)(td.ones(2)).tolist() == [9, 9]


def test_a_lost_update_names_its_line_and_in_a_trace_can_be_an_error():
    def function(x):
        x.at[0].set(
            1.0,
        )
        return x

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(UserWarning, match=rf"update is lost.*test_indexing.py:{line}, in jit"):
        td.jit(function)(td.ones(2))
    with pytest.warns(UserWarning, match="update is lost") as caught:
        function(td.ones(2))
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


def test_a_lost_write_in_a_kernel_warns():
    def body(x_ref, o_ref):
        o_ref[...] = x_ref.at[0].set(2.0)
        o_ref.at[1].set(9.0)
        td.kernel.when(x_ref[0] > 0)(lambda: o_ref.at[1].add(9.0))

    with pytest.warns(UserWarning, match=r"x\[index\] = value") as caught:
        assert td.kernel.call(body, td.ShapeDtype((2,), td.float32))(td.ones(2)).tolist() == [2, 1]
    assert len(caught) == 2
