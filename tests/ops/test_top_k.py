"""`top_k`, on each of its algorithms, gives the start of a stable sort."""

import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.ops.test_ordering import DTYPES, with_ties
from tests.support.helpers import normal, on_threads, run_python, same
from treadle.backends import load_backend

#: The length of a row and `k`, for the sort, the selection with and without a shortlist, and the blocks.
SIZES = [(16, 2), (17, 1), (100, 99), (1000, 5), (1000, 41), (1000, 300), (4099, 3)]


def first_positions(x, k, axis=-1, largest=True):
    ranks = np.unique(x.astype(np.float32) if x.dtype == td.bfloat16 else x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, stable=True).take(range(k), axis)


def check(found, x, k, axis=-1, largest=True):
    expected = first_positions(x, k, axis, largest)
    same(found.indices, expected)
    assert found.values.numpy().tobytes() == np.take_along_axis(x, expected, axis).tobytes()


def awkward_rows(length, dtype=np.float32):
    """Rows that are in order, constant, periodic, of every magnitude, or best at one end."""
    steps, noise = np.arange(length), normal(length)
    rows = [steps, -steps, steps // 7, -steps // 7, 0 * steps, noise, noise.round(), noise + 9 * (steps % 16 == 3)]
    rows += [1.5 ** (steps % 200), steps == length - 1, steps == 0, steps * np.nan, np.full(length, -np.inf)]
    return np.array(rows, dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
def test_ties_nan_and_signed_zeros_in_every_dtype(dtype):
    for number, (length, k) in enumerate([(1000, 5), (1000, 300), (4099, 3)]):
        with np.errstate(invalid="ignore"):
            x = with_ties(dtype.replace("bfloat16", "float32"), 3, length).astype(getattr(td, dtype))
        largest = (number + len(dtype)) % 2 == 0
        check(td.top_k(x, k, largest=largest), x, k, largest=largest)


@pytest.mark.any_device
@pytest.mark.parametrize(("length", "k"), SIZES)
@pytest.mark.parametrize("largest", [True, False])
def test_awkward_rows(length, k, largest):
    x = awkward_rows(length)
    check(td.top_k(x, k, largest=largest), x, k, largest=largest)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_the_least_and_the_greatest_keys(dtype):
    x = np.array([[0], [1], [np.iinfo(dtype).max]], dtype) * (np.arange(2051) % 1025 == 0)
    for length in (40, 2051):
        check(td.top_k(x[:, :length], 5), x[:, :length], 5)


@pytest.mark.parametrize(("length", "k"), [(0, 0), (5, 0), (3000, 0), (1, 1), (50, 3), (3000, 3)])
def test_a_middle_axis(length, k):
    for x in (normal(2, length, 3).round(1), normal(0, length, 3)):
        check(td.top_k(x, k, 1), x, k, 1)


@pytest.mark.parametrize("machine", MACHINES[2:], ids=lambda machine: f"{machine.vector_bytes} bytes")
def test_tiny_machines_and_threads(machine):
    with on_threads(3), compiled_for(machine):
        for x, k in [(awkward_rows(331, np.float64), 2), (normal(20_001), 20)]:
            check(td.top_k(x, k), x, k)


@pytest.mark.parametrize("first", [40, 9000])
@pytest.mark.parametrize("k_of", [lambda n: 4, lambda n: n // 3, lambda n: n // 100 + 1], ids=["4", "third", "1%"])
def test_the_code_for_one_size_serves_every_other(first, k_of):
    dynamic = td.jit(lambda x: td.top_k(x, k_of(x.shape[1])), dynamic=True)
    for length in (first, 5, 16, 17, 96, 97, 129, 700):
        x = awkward_rows(length)
        check(dynamic(x), x, k_of(length))
    assert dynamic.cache_info().traces == 1


def test_derivatives_go_to_the_values_that_were_taken():
    x, weights = normal(3, 5000).round(), normal(3, 7)
    expected, positions = np.zeros_like(x), first_positions(x, 7)
    np.put_along_axis(expected, positions, weights, 1)
    same(td.vmap(td.grad(lambda row, w: td.top_k(row, 7).values @ w))(x, weights), expected)
    same(td.jvp(lambda x: td.top_k(x, 7).values, [x], [expected])[1], weights)


def sorted_lengths(function, x):
    """The length of the rows of each sort that runs."""
    lines = td.jit(function).trace(x).explain().splitlines()
    return [int(line.split("]")[0].split()[-1]) for line in lines if line.startswith(("  sort [", "  quicksort ["))]


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda xp, x: xp.sort(x)[..., :5], [5]),
        (lambda xp, x: xp.argsort(-x, stable=True)[1:, 2:8:3], [8]),
        (lambda xp, x: xp.sort(x, 0)[3], [4]),
        (lambda xp, x: xp.sort(x, None)[:9], [9]),
        (lambda xp, x: xp.sort(x)[:2], [300]),
        (lambda xp, x: xp.sort(x)[:, 5::-1], [300]),
        (lambda xp, x: (y := xp.sort(x))[:, :5] + y[:, -5:], [300, 300]),
        (lambda xp, x: x[xp.argsort(x[:, 0], stable=True)][:, :3], [70]),
        (lambda xp, x: x[xp.arange(70), xp.argsort(x[:, 0], stable=True)][:3], [70]),
    ],
)
def test_the_start_of_a_sort_is_a_selection(function, lengths):
    x = normal(70, 300).round(1)
    same(function(td, td.asarray(x)), function(np, x))
    if td.default_device() == td.cpu:
        assert sorted_lengths(lambda x: function(td, x), x) == lengths


def test_a_long_row_is_never_copied():
    x = td.ShapeDtype((4_000_000,), td.float32)
    assert td.jit(lambda x: td.top_k(x, 10)).trace(x).peak_memory < 400_000


@pytest.mark.parametrize(("side", "processor"), [("after", ""), ("before", "avx2")])
def test_between_guard_pages(side, processor):
    code = """
        from tests.ops.test_top_k import awkward_rows, check
        for length, k, dtype in [(17, 1, "f8"), (1000, 5, "f4"), (1001, 30, "f8"), (4099, 3, "f4")]:
            check(td.top_k(x := awkward_rows(length, dtype), k), x, k)
    """
    is_wide = load_backend("cpu").machine.vector_bytes > 32
    run_python(code, TREADLE_GUARD_PAGES=side, TREADLE_CPU=processor * is_wide)


def test_bad_counts():
    for k in (-1, 4):
        with pytest.raises(td.ShapeError, match=rf"(?s)cannot take {k} values.*test_top_k\.py"):
            td.top_k(td.ones(3), k)
