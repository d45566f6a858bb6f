import itertools
from functools import partial

import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, ZERO_POINT, compiled_for, reached
from tests.support.helpers import close, normal, same
from treadle.compiler.machine import Machine


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose products and sums are exact in any order."""
    return np.round(normal(*shape) * 2).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)))
@pytest.mark.slow
def test_every_ragged_edge(dtype, transposed):
    sizes = itertools.product([1, 2, 7, 13, 15], [1, 3, 16, 17, 47, 64, 65, 100], [1, 2, 17, 33])
    for m, n, k in [*sizes, (271, 530, 515), (600, 9, 1030), (5, 1100, 300)]:
        a, b = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
        left, right = (td.asarray(x.T.copy()).T if t else td.asarray(x) for x, t in zip((a, b), transposed))
        same(left @ right, a @ b)


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: a[::2, ::-1, 1::3] @ b[1::2, 2::3, ::-2],
        lambda a, b: a.transpose(1, 0, 2) @ b.transpose(2, 1, 0),
        lambda a, b: a[:, None] @ b[None, :2],
        lambda a, b: a[0] @ b,
        lambda a, b: a.swapaxes(0, 1).reshape(-1, 36) @ b[0],
        lambda a, b: a.swapaxes(0, 1).reshape(40, -1) @ b.reshape(-1, 40),
        lambda a, b: (a @ b).mT,
        lambda a, b: (a[:, :1] + 0 * a) @ b[..., :1],
    ],
)
def test_views_as_operands(expression, mode):
    a, b = whole(6, 40, 36), whole(6, 36, 40)
    same(mode(expression)(td.asarray(a), td.asarray(b)), expression(a, b))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.bool_, np.float16])
def test_other_dtypes(dtype):
    a, b = whole(5, 40, dtype=dtype), whole(40, 3, dtype=dtype)
    same(td.matmul(a, b), a @ b)


def test_narrow_floats_accumulate_in_float32():
    assert (td.ones((2, 4096), td.bfloat16) @ td.ones((4096, 2), td.bfloat16)).tolist() == [[4096] * 2] * 2


def test_nan_stays_in_its_row_and_column():
    a, b = whole(7, 19), whole(19, 21)
    a[6, 18], b[0, 20] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        same(td.matmul(a, b), (a[..., None] * b).sum(1))


def test_bias_and_activation_fuse_into_the_product():
    layer = td.jit(lambda x, w, b: td.nn.relu(x @ w.T + b))
    x, w, b = normal(700, 90), normal(130, 90), normal(130)
    assert layer.trace(x, w, b).explain().count("\nkernel ") == 1
    assert layer.trace(x, w, b).peak_memory == 700 * 130 * 4
    close(layer(x, w, b), np.maximum(x @ w.T + b, 0))


NARROW = [
    (td.bfloat16, td.bfloat16, td.float32),
    (td.float32, td.bfloat16, td.float32),
    (td.float16, td.int8, td.float32),
    (td.float32, td.bool, td.float64),
    (td.int8, td.uint8, td.int32),
    (td.int32, td.int16, td.int32),
    (td.int64, td.int32, td.int64),
]
EDGES = [(2, 70, 131), (16, 67, 64), (17, 33, 77), (150, 2, 301), (61, 130, 1), (7, 9, 4400), (90, 141, 259)]


@pytest.mark.parametrize("machine", [None, MACHINES[2]], ids=["host", "tiny"])
@pytest.mark.parametrize("dtypes", NARROW, ids=lambda dtypes: "-".join(map(str, dtypes)))
@pytest.mark.slow
def test_operands_are_converted_as_they_are_read(dtypes, machine):
    *given, wide = dtypes
    for (m, n, k), turns in itertools.product(EDGES, [(False, False), (False, True), (True, True)]):
        a, b = (abs(whole(*shape)).astype(dtype) for shape, dtype in zip([(m, k), (k, n)], given))
        left, right = (td.asarray(x.T.copy()).T if turn else td.asarray(x) for x, turn in zip((a, b), turns))
        with compiled_for(machine):
            same(left.astype(wide) @ right.astype(wide), a.astype(wide) @ b.astype(wide))


@pytest.mark.parametrize("rows", [2, 300])
def test_narrow_weights_are_not_copied(rows):
    layer = td.jit(lambda x, w: x @ w.T)
    assert layer.trace(normal(rows, 512), td.ones((640, 512), td.bfloat16)).peak_memory == rows * 640 * 4


@pytest.mark.parametrize("dtype", [td.float16, td.float32, td.float64], ids=str)
@pytest.mark.parametrize("shape", [(1003, 300), (67, 5000)])
def test_a_vector_times_a_large_matrix_goes_in_far_apart_rows(shape, dtype):
    w, x, bias = whole(*shape).astype(dtype), np.float32(whole(shape[1])), np.float32(whole(shape[0]))
    same(td.jit(lambda w, x: td.maximum(w @ x + bias, 0))(w, x), np.maximum(w @ x + bias, 0))


def extreme_bytes(shape, dtype):
    """Random bytes, of which the first row and the last column are as far from 0 as can be."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.random.default_rng(0).integers(low, high, shape, dtype, endpoint=True)
    x[..., 0, :] = x[..., -1] = low or high
    return x


with_byte_dots = pytest.mark.parametrize("machine", [None, *MACHINES[-2:]], ids=["host", "vnni", "neon"])
with_any_signs = pytest.mark.parametrize("signs", list(itertools.product(["int8", "uint8"], repeat=2)), ids="-".join)


@with_byte_dots
@with_any_signs
def test_bytes_are_multiplied_exactly_four_at_a_time(machine, signs):
    for (m, n, k), turns in itertools.product(EDGES, [(False, False), (False, True), (True, True)]):
        a, b = map(extreme_bytes, [(m, k), (k, n)], signs)
        left, right = (td.asarray(x.T.copy()).T if turn else td.asarray(x) for x, turn in zip((a, b), turns))
        with compiled_for(machine):
            same(td.matmul(left, right, dtype=td.int32), a.astype(np.int32) @ b.astype(np.int32))


@with_byte_dots
@with_any_signs
@pytest.mark.parametrize("batch", [(), (3,)])
def test_zero_points_come_off_a_product_of_bytes(machine, signs, batch):
    x, w = map(extreme_bytes, [(3, 150, 37), (*batch, 150, 70)], signs)
    weights = td.asarray(w)

    def product(x, zero_point):
        return td.matmul((x.astype(td.int16) - zero_point).mT, weights, dtype=td.int32)

    def in_a_loop(x, zero_point):
        return td.scan(lambda _, x: (0, product(x, zero_point)), 0, td.stack([x, x]))[1][1]

    reached.discard(ZERO_POINT)
    with compiled_for(machine):
        for zero_point in x[0, 0, 0], x[0, 1, 0]:
            wanted = (x.astype(np.int32) - zero_point).mT @ w
            for function in td.jit(product), td.jit(product, dynamic=True), td.jit(in_a_loop):
                same(function(x, td.asarray(zero_point)), wanted)
        for number in 100, -100, 200, 300:
            same(td.jit(partial(product, zero_point=number))(x), (x.astype(np.int32) - number).mT @ w)
    if machine and td.default_device() == td.cpu:
        assert (ZERO_POINT in reached) == (signs[1] == "int8" or "vnni" in machine.dot_products)


def test_a_difference_of_bytes_that_wraps_is_no_zero_point():
    x, w = extreme_bytes((40, 150), "uint8"), extreme_bytes((150, 70), "int8")
    with compiled_for(MACHINES[-2]):
        for dtype in np.uint8, np.uint16:
            product = td.jit(lambda x, w, dtype=dtype: (x.astype(dtype) - 9).astype(td.int32) @ w.astype(td.int32))
            same(product(x, w), (x.astype(dtype) - 9).astype(np.int32) @ w)


@pytest.mark.parametrize(("real", "integer"), [(np.float32, np.int64), (np.float16, np.int32)])
@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("turned", [False, True])
def test_floats_are_truncated_as_an_integer_product_reads_them(real, integer, rows, turned):
    x, w = ((normal(*shape) * 9).astype(real) for shape in [(rows, 300), (300, 300)])

    def product(x, w):
        return x.astype(integer) @ (w.T if turned else w).astype(integer)

    same(td.jit(product)(x, w), product(x, w))


def test_integer_products_wrap():
    for dtype in (np.int8, np.uint8, np.int16, np.uint32, np.uint64):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        a, b = (np.random.default_rng(0).integers(low, high, shape, dtype) for shape in [(40, 90), (90, 50)])
        a[0], b[:, 0] = low, low
        same(td.matmul(a, b), a @ b)


@pytest.mark.parametrize("shape", [(9, 3000, 700), (3000, 3, 700), (40, 900, 700)])
@pytest.mark.parametrize("turned", [False, True])
def test_the_bits_do_not_depend_on_the_blocks(shape, turned):
    m, n, k = shape
    a, b = normal(m, k), normal(*((n, k) if turned else (k, n)))
    answers = []
    for threads in (1, 5):
        with compiled_for(Machine(threads=threads)):
            answers.append(np.asarray(td.asarray(a) @ (td.asarray(b).T if turned else td.asarray(b))))
    same(*answers)
