"""Sorts of values alone, selections and partitions, on each of their algorithms, against NumPy's stable sort."""

import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.ops.test_ordering import DTYPES, with_ties
from tests.support.helpers import close, normal, on_threads, run_python, same
from treadle.backends import load_backend
from treadle.backends.cpu.planner import capabilities
from treadle.compiler.passes.algorithms import choose_algorithms

TINY = pytest.mark.parametrize("machine", MACHINES[2:], ids=lambda machine: f"{machine.vector_bytes} bytes")


def stable_positions(x, axis=-1, descending=False):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


def same_bits(found, expected):
    same(found, expected)
    same(found.numpy().view(f"u{expected.itemsize}"), expected.view(f"u{expected.itemsize}"))


def awkward_rows(length, dtype):
    """Rows that are random, in order, periodic, of few keys, of the extreme keys, or of nearly equal keys."""
    steps, noise, width = np.arange(length), normal(length).astype(float), np.dtype(dtype).itemsize
    rows = [noise * 1e6, steps, -steps, 0 * steps, steps // 7, steps % 9, np.minimum(steps, length - steps)]
    rows += [noise.round(), noise > 2, (steps == length // 2) * -1.0, np.roll(steps, 1)]
    top, close_keys = np.iinfo(f"i{width}").max, (noise * 40).astype(int) + (steps % 3 + 1 << 8 * width - 4)
    patterns = [
        np.choose(steps * steps % 5, [top, -top - 1, 0, 0, -1]),
        close_keys,
        0 * steps + top,
        0 * steps - top - 1,
    ]
    return np.concatenate(
        [
            np.array(rows).astype(dtype if "float" in dtype else int).astype(dtype),
            np.array(patterns).astype(f"i{width}").view(dtype),
            with_ties(dtype, 1, length),
        ]
    )


def ranks_in(length):
    return np.array([length // 2, 0, length - 1, length // 2 + 1, length // 2]) % length


def sorts(descending=False, **options):
    """Three programs, since one that reads the positions would sort by them."""
    return [
        td.jit(function, **options)
        for function in (
            lambda x: td.sort(x, descending=descending),
            lambda x: td.argsort(x, descending=descending),
            lambda x, ranks: td.take(td.sort(x, descending=descending), ranks, axis=-1),
        )
    ]


def check(programs, x, descending=False):
    (sort, argsort, select), positions = programs, stable_positions(x, -1, descending)
    expected, ranks = np.take_along_axis(x, positions, -1), ranks_in(x.shape[-1])
    same_bits(sort(x), expected)
    same(argsort(x), positions)
    same_bits(select(x, ranks), expected.take(ranks, -1))


def sweep(dtype, first, lengths, descending=False):
    """Run the code that is chosen for the first length on all of them."""
    programs = sorts(descending, dynamic=True)
    for length in (first, *lengths):
        check(programs, awkward_rows(length, dtype), descending)


@pytest.mark.parametrize(("dtype", "descending"), [("float64", False), ("float32", True), ("int32", False)])
def test_every_short_length(dtype, descending):
    sweep(dtype, 300, [*range(17, 140), 255, 256, 257, 513, 2100], descending)


@pytest.mark.parametrize("dtype", ["float32", "uint64"])
def test_rows_of_less_than_two_vectors(dtype):
    for length in range(1, 18):
        x = np.tile(awkward_rows(length, dtype), (40, 1))
        same_bits(td.sort(x), np.take_along_axis(x, stable_positions(x), -1))


@pytest.mark.parametrize(("dtype", "descending"), [("float64", True), ("float32", False), ("int64", False)])
def test_one_long_row_on_threads(dtype, descending):
    programs = sorts(descending)
    with on_threads(3):
        for x in awkward_rows(40_003, dtype):
            check(programs, x, descending)


@TINY
@pytest.mark.parametrize("dtype", ["float64", "uint32"])
def test_buckets_on_tiny_machines(machine, dtype):
    with on_threads(3), compiled_for(machine):
        programs = sorts(dynamic=True)
        for length in (3001, 2049, 700, 97, 33):
            for x in awkward_rows(length, dtype).reshape(-1, 2, length):
                check(programs, x)


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
def test_every_dtype_descending_on_a_middle_axis(dtype):
    with np.errstate(invalid="ignore"):
        x = with_ties(dtype.replace("bfloat16", "float32"), 2, 300, 3).astype(getattr(td, dtype))
        wide = x.astype(np.float32) if "float16" in dtype else x
        positions = stable_positions(wide, 1, True)
        expected, found = np.take_along_axis(wide, positions, 1), td.sort(x, 1, descending=True).numpy()
        assert found.dtype == x.dtype
        same(found.astype(wide.dtype), expected)
    same(np.signbit(found[expected == 0].astype(float)), np.signbit(expected[expected == 0].astype(float)))
    same(td.argsort(x, 1, descending=True), positions)


@pytest.mark.parametrize(
    "machine", MACHINES[1:], ids=lambda machine: f"{machine.vector_bytes} bytes" if machine else ""
)
def test_bytes_are_counted_in_parts(machine):
    x = with_ties("int8", 50_001)
    with on_threads(3), compiled_for(machine):
        for keys in (x > 0, x, x.view(np.uint8), x % 4 - 2, x % 5, np.sort(x)):
            same(td.argsort(keys), np.argsort(keys, stable=True))


def against_the_pivots(length):
    """Keys on which every pivot is the greatest, found by fixing each key only when a pivot is drawn from it.

    A partition keeps the lesser keys in their order, so it is known where the next pivot will be drawn.
    """
    keys, waiting = np.zeros(length, np.int64), np.arange(length)
    while len(waiting) > 64:
        step = len(waiting) // 9
        drawn = step // 2 + step * np.arange(9)
        keys[waiting[drawn]] = len(waiting) ** 2
        waiting = np.delete(waiting, drawn)
    keys[waiting] = -waiting
    return keys


def test_bad_pivots_neither_exhaust_the_stack_nor_spoil_the_order():
    x = np.tile(against_the_pivots(12_000), (2 * load_backend("cpu").machine.threads, 1))
    check(sorts(), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.sort(x)[:, 150],
        lambda xp, x: xp.sort(x)[1:, 200:100:-25],
        lambda xp, x: xp.sort(x.T, 0)[-1, ::2],
        lambda xp, x: (y := xp.sort(x))[:, 149] + y[:, 150],
        lambda xp, x: (y := xp.sort(x))[:, 149:151].sum() * 0 + y,
        lambda xp, x: xp.sort(x)[np.array([[2], [0]]), np.array([[7, -1, 7], [100, 3, 4]])],
        lambda xp, x: xp.sort(x)[np.array([2, 0])],
        lambda xp, x: xp.take_along_axis(xp.sort(x), xp.argmax(x, -1, keepdims=True), -1),
        lambda xp, x: (y := xp.sort(x))[:, (y[0, 280:282] * 9).astype(xp.int64)],
        lambda xp, x: xp.take_along_axis(x[::-1], xp.argsort(x, stable=True), -1),
        lambda xp, x: x[np.array([[1], [0], [2]]), xp.argsort(x, stable=True)],
        lambda xp, x: xp.take_along_axis(x, order := xp.argsort(x, stable=True), -1) * (order > 9),
        lambda xp, x: xp.sort(-xp.sort(x)[:, :200])[:, 100],
    ],
)
def test_whatever_reads_a_sort_gets_its_values(function):
    x = normal(3, 300).round(1)
    same(td.jit(lambda x: function(td, x))(x), function(np, x))


@pytest.mark.parametrize(
    ("function", "results"),
    [
        (td.sort, [300]),
        (td.vmap(td.sort), [300]),
        (lambda x: td.sort(x)[:, 150], [1]),
        (lambda x: td.median(x, 1), [2]),
        (td.vmap(td.nanmedian), [2]),
        (lambda x: td.quantile(x, [0.1, 0.5, 0.9], 1), [6]),
        (lambda x: td.quantile(x, np.linspace(0, 1, 50), 1), [300]),
    ],
)
def test_no_positions_are_computed_and_few_values(function, results):
    backend = load_backend("cpu")
    graph = choose_algorithms(td.jit(function).trace(normal(70, 300)).optimized_graph, capabilities(backend.machine))
    found = [node.type for node in graph.nodes() if node.op.name in ("sort", "quicksort")]
    assert found == [((70, length), td.float32) for length in results]


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles_by_selection_with_and_without_nan(method):
    x, q = normal(4, 1001).astype(float), np.array([0, 0.3, 0.5, 1])
    x[1, ::3], x[2], x[3, 1:] = np.nan, np.nan, -np.nan
    close(td.quantile(x, q, 1, method=method), np.quantile(x, q, 1, method=method), 1e-14)
    with pytest.warns(RuntimeWarning, match="All-NaN"):
        expected = np.nanquantile(x, q, 1, method=method)
    close(td.nanquantile(x, q, 1, method=method), expected, 1e-14)


def test_a_quantile_that_skips_nan_gives_it_no_gradient():
    x = np.array([[3, np.nan, 1, 8, 5], [np.nan] * 5, [np.nan, np.nan, 2, np.nan, np.nan]], np.float32)
    found = td.grad(lambda x: td.nansum(td.nanmedian(x, 1)))(x)
    assert found.tolist() == [[0.5, 0, 0, 0, 0.5], [0] * 5, [0, 0, 1, 0, 0]]


def check_partition(values, positions, x, kth, axis=-1):
    """Each `kth` is in its place, and so the values between two of them are a sort's, in some order."""
    positions, expected = positions.numpy(), np.sort(x, axis)
    same(np.sort(positions, axis), np.argsort(np.zeros(x.shape), axis, stable=True))
    same_bits(values, np.take_along_axis(x, positions, axis))
    ranks = np.sort(np.ravel(kth) % x.shape[axis])
    parts = np.split(values.numpy(), np.unique([ranks, ranks + 1]), axis)
    same(np.concatenate([np.sort(part, axis) for part in parts], axis), expected)


@pytest.mark.parametrize(
    ("length", "kth", "dtype"),
    [(1, 0, "int8"), (5, -2, "float32"), (90, (70, 3, 70), "uint64"), (600, 300, "float64"), (40, range(12), "int32")],
)
def test_partition(length, kth, dtype):
    x = (with_ties(dtype, 3, length) if dtype == "int8" else awkward_rows(length, dtype)).T
    check_partition(td.partition(x, kth, 0), td.argpartition(x, kth, 0), x, kth, 0)


def test_partition_at_a_dynamic_rank():
    both = td.jit(lambda x: [f(x, x.size // 3, None) for f in (td.partition, td.argpartition)], dynamic=True)
    for length in (15_000, 20, 301):
        x = normal(2, length).round(1)
        check_partition(*both(x), x.ravel(), x.size // 3)
    assert both.cache_info().traces == 1
    assert td.partition(td.ones((2, 0)), 0).shape == td.argpartition(td.ones((2, 0)), 0, 0).shape == (2, 0)


@pytest.mark.any_device
def test_lexsort():
    keys = [with_ties("float32", 40, 2).clip(-1, 1), normal(40, 2) > 0, with_ties("int64", 40, 2) % 3]
    same(td.lexsort(keys, 0), np.lexsort(keys, 0))
    same(td.lexsort(keys[2].T), np.lexsort(keys[2].T))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: td.partition(td.ones(3), 3), td.ShapeError, "partition needs kth from -3 to 2 for axis 0, but got 3"),
        (lambda: td.argpartition(td.ones(3), [0, -4]), td.ShapeError, "argpartition needs kth .* got -4"),
        (lambda: td.partition(td.ones(3), 1.0), td.DTypeError, "partition needs an integer"),
        (lambda: td.partition(td.ones(3) * 1j, 1), td.DTypeError, "partition needs values that have an order"),
        (lambda: td.lexsort([]), td.ShapeError, "lexsort needs one or more keys"),
        (lambda: td.lexsort([td.ones(2), td.ones(3)]), td.ShapeError, r"lexsort .* \[\(2,\), \(3,\)\]"),
        (lambda: td.nanpercentile(td.ones(3), 101).item(), ValueError, "nanpercentile needs q from 0 to 100"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*test_quicksort\.py"):
        call()


@pytest.mark.parametrize(("side", "dtype"), [("after", "float64"), ("before", "float32")])
def test_between_guard_pages(side, dtype):
    code = f"""
        from tests.ops.test_quicksort import sweep
        sweep("{dtype}", 200, [17, 31, 33, 65, 127, 129])
    """
    run_python(code, TREADLE_GUARD_PAGES=side)
