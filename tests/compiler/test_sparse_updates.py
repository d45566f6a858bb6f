"""An update by a row-sparse value costs its rows, and has the bits that the dense update has."""

import numpy as np
import pytest

import treadle as td
from tests.fuzz import machines
from tests.support import onnx_runs
from tests.support.helpers import close, normal, same

N, D = 20_000, 8
IDS, OTHERS = np.array([[7, 3, 7], [N - 1, 7, 0]]), np.array([3, 11, 3])
ROWS, OTHER_ROWS = normal(2, 3, D), normal(3, D)
TABLE = normal(N, D)
TABLE[5, :2] = TABLE[3, :2] = 0.0, -0.0


def scattered(ids, rows):
    if isinstance(rows, td.Array):
        return td.zeros((N, D), rows.dtype).at[ids].add(rows)
    dense = np.zeros((N, D), rows.dtype)
    np.add.at(dense, ids, rows)
    return dense


def same_bits(actual, expected):
    same(actual, expected)
    same(np.signbit(np.asarray(actual)) & ~np.isnan(expected), np.signbit(expected) & ~np.isnan(expected))


def temporaries(function, *args, **options):
    """The bytes that a call needs besides a result like the table."""
    return td.jit(function, **options).trace(*args).peak_memory - TABLE.nbytes


UPDATES = {
    "descent": lambda xp, w, g, h, lr: w - lr * g,
    "ascent": lambda xp, w, g, h, lr: lr * g + w,
    "a constant rate": lambda xp, w, g, h, lr: w - g / 8,
    "a sum of gradients": lambda xp, w, g, h, lr: w - lr * (g + h),
    "two updates": lambda xp, w, g, h, lr: w - lr * g - lr * h,
    "a rate for each column": lambda xp, w, g, h, lr: w - (lr * OTHER_ROWS[0]) * g,
    "a mask": lambda xp, w, g, h, lr: xp.where(lr * g > 0, w * 2 - g, w),
    "a mask of rows": lambda xp, w, g, h, lr: xp.where((lr * g == 0).all(1)[:, None], w, w * w + g),
}


@pytest.mark.parametrize("name", UPDATES)
def test_every_bit_is_that_of_the_dense_update(name, mode):
    def update(xp, w, rows, other_rows, lr):
        return UPDATES[name](xp, w, scattered(IDS, rows), scattered(OTHERS, other_rows), lr)

    def function(*args):
        return update(td, *args)

    run = mode(function)
    for lr in np.float32([0.1, -0.1, 0.0, -0.0, np.inf, np.nan]):
        with np.errstate(invalid="ignore"):
            expected = update(np, TABLE, ROWS, OTHER_ROWS, lr)
        same_bits(run(*map(td.asarray, (TABLE, ROWS, OTHER_ROWS, lr))), expected)
    assert temporaries(function, TABLE, ROWS, OTHER_ROWS, lr) < TABLE.nbytes / 20


def test_a_constant_rate_needs_no_branch_and_an_unsafe_one_stays_dense():
    def op_types(lr):
        program = td.jit(lambda w, rows: w - lr * scattered(IDS, rows)).trace(TABLE, ROWS)
        return {node.op_type for node in program.optimized_graph.nodes()} & {"cond", "sort"}

    assert (op_types(0.1), op_types(-0.1), op_types(np.inf)) == ({"sort"}, set(), set())


@pytest.mark.parametrize("dtype", [td.bfloat16, td.float16, td.float64, td.int32])
def test_other_dtypes(dtype):
    w, rows = (np.round(4 * x).astype(dtype) for x in (TABLE, ROWS))
    found = td.jit(lambda w, rows: w - 2 * scattered(IDS, rows))(w, rows)
    same(found, (w.astype(float) - 2 * scattered(IDS, rows.astype(float))).astype(dtype))


def test_dropped_indices_and_other_scatters(mode):
    def update(w, ids, rows):
        return w - td.zeros_like(w).at[ids].add(rows, mode="drop").at[OTHERS].max(OTHER_ROWS).at[9].set(1.0)

    g = scattered(np.array([7, 7]), ROWS[0, ::2])
    np.maximum.at(g, OTHERS, OTHER_ROWS)
    g[9] = 1
    same_bits(mode(update)(*map(td.asarray, (TABLE, np.array([7, N + 4, 7]), ROWS[0]))), TABLE - g)


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_a_sum_visits_the_written_rows(axis, shift):
    total = td.jit(lambda rows, shift: ((scattered(IDS, rows) + shift) ** 2).sum(axis))
    close(total(ROWS, shift), ((scattered(IDS, ROWS).astype(float) + shift) ** 2).sum(axis))
    assert total.trace(ROWS, shift).peak_memory < TABLE.nbytes / 20


def descend(w, ids, lr):
    return w - lr * td.grad(lambda w: (w[ids] ** 2).sum())(w)


def descended(w, ids, lr):
    return w - np.float32(lr) * scattered(ids, 2 * w[ids])


def test_one_dynamic_trace_serves_any_number_of_indices():
    step = td.jit(descend, dynamic=True)
    for count in (5, 40, 2 * N):
        ids = np.random.default_rng(count).integers(0, N, count)
        same_bits(step(TABLE, ids, 0.1), descended(TABLE, ids, 0.1))
    assert step.cache_info().traces == 1
    assert temporaries(descend, TABLE, OTHERS, 0.1, dynamic=True) < TABLE.nbytes / 20


def test_in_a_loop_and_in_a_batch():
    def train(w, batches, lr):
        return td.scan(lambda w, ids: (descend(w, ids, lr), None), w, batches)[0]

    same_bits(td.jit(train)(TABLE, IDS, 0.1), descended(descended(TABLE, IDS[0], 0.1), IDS[1], 0.1))
    assert temporaries(train, TABLE, IDS, 0.1) < TABLE.nbytes / 20
    same_bits(td.vmap(descend, (None, 0, None))(TABLE, IDS, 0.1), np.stack([descended(TABLE, i, 0.1) for i in IDS]))


def test_in_onnx():
    for lr in np.float32([0.1, np.inf]):
        with np.errstate(invalid="ignore"):
            same(onnx_runs.exported(descend, TABLE, IDS, np.array(lr))[0], descended(TABLE, IDS, lr))


@pytest.mark.parametrize("holder", [td.asarray, td.Ref])
def test_a_lazy_update_by_hand_neither_copies_the_table_nor_stores_the_gradient(holder):
    w, expected = holder(td.asarray(TABLE) * 1), TABLE
    td.eval(w[...])
    td.reset_peak_memory()
    before = td.get_active_memory()
    for ids in IDS:
        gradient = td.grad(lambda w, ids=ids: (w[ids] ** 2).sum())(w[...])
        w -= 0.1 * gradient
        td.eval(w[...])
        previous, expected = expected, descended(expected, ids, 0.1)
    assert td.get_peak_memory() - before < TABLE.nbytes / 4
    same_bits(w, expected)
    same(gradient, scattered(ids, 2 * previous[ids]))


def test_an_update_does_not_share_a_kernel_with_a_read_of_the_old_rows():
    """The numbers of indices and of elements have a large common factor, which would allow it."""
    w, ids = td.ones((1 << 16, 64)) * 2, td.asarray(np.arange(4096))
    td.eval(w)
    td.reset_peak_memory()
    before = td.get_active_memory()
    td.eval(w := descend(w, ids, 0.25))
    assert td.get_peak_memory() - before < w.nbytes / 2
    assert w[4095:4097, 0].tolist() == [1, 2]


@pytest.mark.parametrize("machine", dict.fromkeys(machines.MACHINES))
def test_prefetching_changes_no_value(machine):
    table, ids = normal(9000, 40), np.random.default_rng(0).integers(0, 9000, (70, 6))

    def accesses(table, ids):
        return table[ids], table[ids[::-1]].sum(1), table.at[ids].add(1.0)

    with machines.compiled_for(machine):
        rows, sums, counted = td.jit(accesses)(table, ids)
    same(rows, table[ids])
    close(sums, table[ids[::-1]].sum(1))
    close(counted, table + np.bincount(ids.ravel(), minlength=9000)[:, None])


def test_a_narrow_gradient_has_no_wide_copy():
    def gradient(ids, rows):
        return td.grad(lambda w: (w[ids] * rows).sum())(td.zeros((N, D), td.bfloat16))

    rows = ROWS.astype(td.bfloat16)
    same_bits(td.jit(gradient)(IDS, rows), scattered(IDS, rows.astype(np.float32)).astype(td.bfloat16))
    assert td.jit(gradient).trace(IDS, rows).peak_memory < TABLE.nbytes * 0.6
