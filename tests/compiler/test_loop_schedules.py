"""How nests are walked: short axes, tuple reductions, peeled borders and checks inside accesses, against NumPy."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from treadle.compiler.stages.nest import Nest


def nests(function, *arguments):
    schedule = td.jit(function).trace(*arguments)._executable.plan().schedule
    return [stage for stage in schedule.stages if isinstance(stage, Nest)]


@pytest.mark.parametrize("rows", [8, 17, 100, 5000])
@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.complex64])
def test_a_short_axis_becomes_scalars(rows, width, dtype, mode):
    x, scale = (4 * normal(rows, width)).round().astype(dtype), (2 * normal(rows, 1)).round().astype(dtype)

    def function(x, scale):
        return x * scale + x[:, ::-1]

    same(mode(function)(td.asarray(x), td.asarray(scale)), function(x, scale))
    (nest,) = nests(function, x, scale)
    assert (nest.extents, nest.written) == ((rows,), width)


def test_a_short_axis_is_updated_in_place():
    x = normal(30_000, 3)
    ref = td.Ref(x)
    td.jit(lambda: ref.__setitem__(..., td.flip(ref[...], 1) * 2))()
    same(ref, x[:, ::-1] * 2)


@pytest.mark.parametrize("rows", [16, 301, 40_000])
def test_the_sums_of_a_short_axis_are_one_reduction(rows, mode):
    x = normal(rows, 3)
    close(mode(lambda x: (x * x).sum(0))(td.asarray(x)), np.square(x, dtype=float).sum(0))
    assert {nest.written for nest in nests(lambda x: (x * x).sum(0), x)} == {3}


def test_the_components_of_a_stack_are_stored_together():
    x = normal(1001)

    def function(x, stack=td.stack):
        return stack([x, 2 * x, x * x], -1)

    same(td.jit(function)(x), function(x, np.stack))
    assert [nest.written for nest in nests(function, x)] == [3]


def test_sibling_reductions_share_a_pass():
    x = normal(100, 333)

    def function(x):
        return x.min(-1), x.max(-1), (x > 0).sum(-1)

    for found, expected in zip(td.jit(function)(x), function(x), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert [nest.written for nest in nests(function, x)] == [3]


def test_a_reduction_does_not_join_one_that_it_needs():
    x = normal(100, 333)

    def function(x):
        return (x - x.max(-1, keepdims=True)).min(-1)

    same(td.jit(function)(x), function(x))
    assert [nest.written for nest in nests(function, x)] == [1, 1]


@pytest.mark.parametrize("length", [128, 129, 191, 1000, 70_001])
@pytest.mark.parametrize("widths", [(1, 0), (0, 1), (3, 5)])
def test_borders_are_peeled(length, widths):
    x = normal(3, length)

    def function(x, pad=td.pad):
        return pad(x, ((1, 0), widths)) + pad(x[:, ::-1], ((0, 1), widths[::-1]))[:, ::-1]

    same(td.jit(function)(x), function(x, np.pad))
    same(td.jit(lambda x: function(x).max(-1))(x), function(x, np.pad).max(-1))
    assert all(nest.walk.peeled for nest in nests(function, x))


def test_checks_join_their_accesses():
    table, first, second = normal(50), np.arange(3000) % 100 - 50, np.arange(3000) % 7
    difference = td.jit(lambda table, first, second: table[first] - table[second])
    same(difference(table, first, second), table[first] - table[second])
    assert [len(nest.checks) for nest in nests(difference, table, first, second)] == [2]
    for indices in (first, second):
        good, indices[2999] = indices[2999], 77
        with pytest.raises(IndexError, match="Index 77"):
            difference(table, first, second).tolist()
        indices[2999] = good


def test_an_index_is_checked_even_where_its_element_is_not_used():
    with pytest.raises(IndexError, match="Index 9"):
        td.jit(lambda table, indices: table[indices][:50] * 2)(td.ones(3), np.array([0] * 99 + [9])).tolist()


def test_an_update_in_place_waits_for_its_checks():
    ref, indices = td.Ref(td.zeros(100_000)), np.array([*range(999), 5000])
    with pytest.raises(IndexError, match="Index 5000"):
        td.jit(lambda table: ref.__setitem__(slice(1000), table[indices]))(td.ones(1000))
        td.synchronize()
    assert not ref.any()
