"""Exported operations give our answers in ONNX Runtime, where its own operators would give others too."""

import itertools

import numpy as np
import pytest

import treadle as td
from tests.ops.test_ops import operands
from tests.ops.test_ordering import with_ties
from tests.ops.test_top_k import first_positions
from tests.support import onnx_runs
from tests.support.helpers import close, normal, reference, same
from tests.support.onnx_runs import exported, load, run
from tests.support.op_table import OPS
from treadle.ir.dtypes import KIND

#: The rows that need LAPACK.
_LINALG = "inv det cond cholesky eigvalsh pinv svdvals slogdet eigh qr svd eig eigvals solve solve_triangular lstsq"
CANNOT = [
    f"linalg.{name}"
    for name in (*_LINALG.split(), *"matrix_rank matrix_power cho_solve lu_factor lu_solve expm".split())
]
INTEGERS = [td.int8, td.uint8, td.int16, td.uint16, td.int32, td.uint32, td.int64, td.uint64]
FLOATS = [td.float16, td.float32, td.float64]
every_dtype = pytest.mark.parametrize("dtype", [td.bool, *INTEGERS, *FLOATS], ids=str)


@pytest.mark.parametrize("name", OPS)
def test_table(name):
    op = OPS[name]
    if name in CANNOT:
        with pytest.raises(NotImplementedError, match="cannot export"):
            exported(op.function, *operands(op))
        return
    for dtype, tolerance in [(np.float32, 2e-6), (np.float64, 1e-14)]:
        xs = operands(op, dtype=dtype)
        (actual,), expected = exported(op.function, *xs), op.oracle(*(x.astype(np.float64) for x in xs))
        close(actual, expected, tolerance)
        assert actual.dtype == (dtype if op.smooth else expected.dtype)


@pytest.mark.parametrize("name", [name for name in OPS if name not in CANNOT])
@pytest.mark.slow
def test_table_with_dynamic_sizes_batching_and_derivatives(name):
    op = OPS[name]

    def both(*xs):
        value, pullback = td.vjp(td.vmap(op.function), *xs)
        return value, pullback(td.cos(value) if op.smooth else value)

    session = load(td.jit(both, dynamic=True).trace(*operands(op, lanes=(2,))))
    xs = operands(op, lanes=(3,))
    with reference():
        expected = [np.asarray(y) for y in td.tree.leaves(both(*xs))]
    for actual, wanted in zip(run(session, *xs), expected, strict=True):
        close(actual, wanted, 1e-9)


def edges(dtype):
    if KIND[dtype] == "b":
        return np.array([False, True])
    if KIND[dtype] == "f":
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.eps / 8, 0.3, 0.5, 1, 2.5, 3, 8, 300, 1000, info.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max // 2 + 2, info.max - 1, info.max]
    return np.array(values + [-1, -2, -7, info.min + 1, info.min] * (info.min < 0), dtype)


def agree(functions, *xs, ulps=0, zeros=True):
    """With the reference backend, which is NumPy, to the sign of a zero."""

    def every(*xs):
        return {name: function(*xs) for name, function in functions.items()}

    with reference():
        expected = td.tree.map(np.asarray, every(*map(td.asarray, xs)))
    for name, actual in zip(sorted(functions), exported(every, *xs), strict=True):
        wanted = expected[name]
        if ulps:
            info = np.finfo(wanted.dtype)
            slack = {"rtol": ulps * float(info.eps), "atol": float(info.smallest_subnormal)}
            np.testing.assert_allclose(actual.astype(np.float64), wanted, **slack, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, wanted, name, strict=True)
        if zeros and wanted.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]), name)


def named(names):
    return {name: getattr(td, name) for name in names.split()}


@every_dtype
def test_every_pair_of_edge_values(dtype):
    x, y = map(np.array, zip(*itertools.product(edges(dtype), repeat=2)))
    names = "add multiply equal not_equal less less_equal greater greater_equal"
    names += " subtract floor_divide remainder" * (dtype is not td.bool)
    names += " divide copysign nextafter" if dtype in FLOATS else " bitwise_and bitwise_or bitwise_xor"
    names += " bitwise_left_shift bitwise_right_shift pow" * (dtype in INTEGERS)
    choices = {
        "where": lambda x, y: td.where(x < y, x, y),
        "or one": lambda x, y: td.where(~(x < y), x, td.ones_like(x)),
    }
    agree(named(names) | choices, x, y)
    agree(named("maximum minimum"), x, y, zeros=False)


@every_dtype
def test_exact_functions_and_casts_of_edge_values(dtype):
    names = "abs negative" * (dtype is not td.bool)
    names += " floor ceil trunc round sqrt signbit isnan isinf" if dtype in FLOATS else " bitwise_invert"
    casts = {str(to): lambda x, to=to: x.astype(to) for to in (td.bool, *INTEGERS, *FLOATS)}
    agree(named(names) | casts | {"bfloat16": lambda x: x.astype(td.bfloat16).astype(td.float32)}, edges(dtype))
    agree(named("abs" if dtype is td.bool else "sign"), edges(dtype), zeros=False)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_elementary_functions(dtype):
    x = np.concatenate([edges(dtype), normal(200, dtype=dtype) * 2])
    names = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"
    agree(named(names), x, ulps=4)
    agree(named("erfc"), x, ulps=16)
    agree(named("pow atan2 hypot"), *np.meshgrid(edges(dtype), edges(dtype)), ulps=4)


def test_logarithms_of_powers_are_whole():
    powers = np.arange(-20.0, 23)
    same(exported(lambda x, y: td.stack([td.log2(x), td.log10(y)]), 2**powers, 10**powers)[0], np.stack([powers] * 2))


def test_narrow_floats_are_rounded_once_after_each_operation():
    x, y = normal(500).astype(np.float16), normal(500, seed=1).astype(np.float16)
    same(exported(lambda x, y: (x * y + x) / y, x, y)[0], (x * y + x) / y)
    just_above_a_tie = np.array([1 + 2.0**-11 + 2.0**-40])
    same(exported(lambda x: x.astype(td.float16), just_above_a_tie)[0], np.float16([1 + 2.0**-10]))


@every_dtype
def test_reductions_running_totals_and_sorts(dtype):
    x = np.random.default_rng(0).choice(edges(dtype), (40, 3))
    names = "max min argmax argmin sort argsort any all" + " sum cumsum cumprod" * (dtype not in FLOATS)
    functions = {
        f"{name} {axis}": lambda x, function=function, axis=axis: function(x, axis=axis)
        for name, function in named(names).items()
        for axis in (0, 1)
    }
    agree(functions | {"whole": td.max, "padded": lambda x: td.pad(x, 1)[::-2].T}, x, zeros=False)


def test_long_sums_keep_their_digits():
    close(exported(lambda x: x.sum(0), np.full((2**20, 2), 0.1, np.float32))[0], [0.1 * 2**20] * 2, 1e-7)


@every_dtype
def test_scatters_with_duplicates(dtype):
    rng = np.random.default_rng(0)
    x, updates, rows = rng.choice(edges(dtype), (9, 4)), rng.choice(edges(dtype), (20, 4)), rng.integers(-9, 9, 20)
    functions = {
        name: lambda x, updates, rows, name=name: getattr(x.at[rows], name)(updates)
        for name in ("set", "add", "multiply", "max", "min")
    }
    agree(functions, x, updates, rows, zeros=False)


def test_pooling_and_relu_keep_nan():
    x = normal(1, 2, 9, 9)
    x[0, 0, 3, 3], x[0, 1, :4] = np.nan, -np.inf
    x[0, 0, 8] = -0.0
    agree({"pool": lambda x: td.nn.max_pool2d(x, 3, 2, 1)}, x, zeros=False)
    agree({"relu": td.nn.relu}, x)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    onnx_runs.check_random_program(seed)


@pytest.mark.parametrize("dtype", [np.float32, np.uint64])
@pytest.mark.parametrize("length", [100, 3001])
def test_top_k_at_any_length(dtype, length):
    session = load(td.jit(lambda x: td.top_k(x, 5).indices, dynamic=True).trace(with_ties(dtype.__name__, 2, length)))
    for x in (with_ties(dtype.__name__, 2, size) for size in (5, 77, 4000)):
        same(run(session, x)[0], first_positions(x, 5))
