"""The GPU's own schedules, at sizes that reach each of them, against NumPy."""

import numpy as np
import pytest
import scipy.special

import treadle as td
from tests.support.helpers import close, normal, reference, same
from treadle.backends import load_backend
from treadle.backends.gpu import source

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_the_gpu")]


def explained(function, *operands, code=None):
    return td.jit(function).trace(*operands).explain(code)


def test_a_long_map_with_a_ragged_end(mode):
    x, b = normal(1031, 257), normal(257)
    same(mode(lambda x, b: (x * 3 + b)[:, ::-1])(x, b), (x * 3 + b)[:, ::-1])


@pytest.mark.parametrize("shape", [(3, 7), (1000, 193), (300, 1025), (2, 100_003), (70_001, 3)])
def test_reductions_along_and_across(shape):
    x = normal(*shape)
    found = td.jit(lambda x: (x.sum(), x.sum(0), x.max(1), x.argmin(1)))(x)
    wide = x.astype(float)
    assert found[0].item() == pytest.approx(wide.sum(), abs=1e-6 * np.abs(wide).sum())
    close(found[1], wide.sum(0))
    same(found[2], x.max(1))
    same(found[3], x.argmin(1))


@pytest.mark.parametrize("shape", [(1000, 193), (300, 1024), (260, 5000)])
def test_softmax_is_one_launch(shape):
    x = normal(*shape)
    close(td.jit(td.nn.softmax)(x), scipy.special.softmax(x.astype(float), -1))
    assert "\n1 kernel," in explained(td.nn.softmax, x)


def test_a_transpose_goes_by_tiles():
    x = normal(3, 70, 45)
    same(td.jit(lambda x: x.mT * 2)(x), x.mT * 2)
    assert "BARRIER;" in explained(lambda x: x.mT * 2, x, code="source")


PRODUCTS = [
    ((70, 33), (33, 129), lambda a, b: a @ b),
    ((33, 70), (129, 33), lambda a, b: a.T @ b.T),
    ((2, 3, 90, 65), (2, 3, 70, 65), lambda a, b: a @ b.mT),
    ((90, 3, 130), (3, 130, 70), lambda a, b: a.transpose(1, 0, 2) @ b),
    ((300, 200), (210, 100), lambda a, b: a[5:, 10:] @ b[20:, :-7]),
    ((300, 200), (200, 100), lambda a, b: a[::-2] @ b[:, ::2]),
    ((50, 40), (2, 40, 64), lambda a, b: a @ b.transpose(1, 0, 2).reshape(40, 128)),
    ((2050, 17), (17, 2049), lambda a, b: a @ b),
]


@pytest.mark.parametrize(("left", "right", "function"), PRODUCTS)
def test_products(left, right, function):
    a, b = normal(*left), normal(*right)
    close(td.jit(function)(a, b), function(a.astype(float), b.astype(float)))


def test_products_in_the_terms_of_blas(monkeypatch):
    """NumPy stands in for cuBLAS, and reads column-major matrices where the backend says that they are."""
    driver, calls = load_backend("gpu").driver, []

    def multiply(commands, gemm, result, *operands):
        def read(address, matrix, rows, columns):
            strides = (matrix.batch_stride, *(1, matrix.leading)[:: -1 if matrix.is_transposed else 1])
            shape = gemm.batches, rows, columns
            assert matrix.leading >= (columns if matrix.is_transposed else rows)
            commands.read(flat := np.empty(1 + np.dot(np.subtract(shape, 1), strides), gemm.dtype), address)
            return np.lib.stride_tricks.as_strided(flat, shape, np.multiply(strides, flat.itemsize))

        calls.append(gemm)
        a, b = read(operands[0], gemm.first, gemm.m, gemm.k), read(operands[1], gemm.second, gemm.k, gemm.n)
        commands.write(result, np.ascontiguousarray((a @ b).mT))

    monkeypatch.setattr(driver, "has_blas", True)
    monkeypatch.setattr(type(driver.transfers), "multiply", multiply)
    monkeypatch.setattr("treadle.backends.gpu.blas._LARGE", 1)
    for left, right, function in PRODUCTS:
        a, b = normal(*left), normal(*right)
        close(td.jit(function)(a, b), function(a.astype(float), b.astype(float)))
    assert len(calls) == len(PRODUCTS) - 2  # all but those that no leading dimension describes


def test_a_convolution_and_its_gradients():
    x, w = normal(3, 6, 20, 17), normal(70, 3, 3, 3)
    both = td.value_and_grad(lambda x, w: td.sin(td.nn.conv2d(x, w, None, 2, 1, groups=2)).sum(), (0, 1))
    with reference():
        expected = td.tree.map(np.asarray, both(x, w))
    td.tree.map(lambda a, b: close(a, b, 1e-4), td.jit(both)(x, w), expected)


@pytest.mark.parametrize("threads", [1, 100_000])
@pytest.mark.parametrize("row", [(), (5,), (300,)])
def test_scatters_with_duplicates_keep_their_order(monkeypatch, threads, row):
    monkeypatch.setattr(load_backend("gpu").driver, "threads", threads)
    x, updates, at = normal(50, *row), normal(3000, *row), np.random.default_rng(0).integers(0, 50, 3000)
    added, written = x.copy(), x.copy()
    np.add.at(added, at, updates)
    written[at] = updates
    found = td.jit(lambda x, at, updates: (x.at[at].add(updates), x.at[at].set(updates)))(x, at, updates)
    td.tree.map(same, found, (added, written))


@pytest.mark.parametrize("shape", [(500, 1), (500, 7), (3, 1000), (1, 20_001)])
def test_sorting_is_stable(shape):
    x = np.random.default_rng(0).integers(-50, 50, shape, np.int32)
    same(td.argsort(x), np.argsort(x, stable=True))


def test_running_sums():
    x = normal(300, 70)
    close(td.cumsum(x, axis=0), np.cumsum(x.astype(float), 0))
    same(td.cummax(x, axis=1), np.maximum.accumulate(x, 1))


def test_random_bits_are_those_of_the_cpu():
    with td.stream(td.cpu):
        expected = td.random.bits((1000,), key=td.random.key(7)).numpy()
    same(td.random.bits((1000,), key=td.random.key(7)), expected)


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16])
def test_narrow_floats_round_once(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float64)
    same(td.asarray(every).astype(td.float64), exact)
    finite = np.unique(exact[np.isfinite(exact)])
    ties = (finite[:-1] + finite[1:]) / 2
    for direction, expected in ((-np.inf, finite[:-1]), (np.inf, finite[1:])):
        same(td.asarray(np.nextafter(ties, direction)).astype(dtype).astype(td.float64), expected)


def test_casts_saturate_and_subnormals_survive():
    x = np.array([np.nan, -np.inf, -300.7, -0.9, 127.9, 3e9, 2e19, np.inf], np.float32)
    dtypes = td.int8, td.uint8, td.int32, td.uint32, td.int64, td.uint64
    for found, dtype in zip(td.jit(lambda x: list(map(x.astype, dtypes)))(x), dtypes):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        assert found.tolist() == [0, low, *(min(max(int(value), low), high) for value in x[2:-1]), high]
    tiny = np.array([1e-44, 3e-39], np.float32)
    same(td.asarray(tiny) * 2, tiny * 2)


def test_a_multiply_and_an_add_are_rounded_apart():
    x, y = normal(1000), normal(1000, seed=1)
    same(td.jit(lambda x, y: x * y + x)(x, y), x * y + x)


def test_complex_functions_run_on_the_device(mode):
    z = normal(40) + 1j * normal(40, seed=1)

    def function(z, xp=td):
        return xp.sqrt(xp.exp(z) / (z + 3)) * z

    np.testing.assert_allclose(mode(function)(z), function(z, np), rtol=1e-5)
    assert "falls back to the host: nothing" in explained(function, z)
    x, y = np.meshgrid(*[[-np.inf, -1.0, 0.0, 710.0, np.inf, np.nan]] * 2)
    (edges := x.astype(complex)).imag = y
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(td.exp(edges).numpy().view(float), np.exp(edges).view(float), rtol=1e-14)


def test_wide_indices(monkeypatch):
    monkeypatch.setattr(source, "_NARROW_REACH", 0)
    x = normal(70, 300)

    def function(x, xp=td):
        return xp.sort(x @ x.T, axis=1).sum(1) + xp.cumsum(x, axis=1)[:, -1]

    assert "typedef i32 idx" not in explained(function, x, code="source")
    close(td.jit(function)(x), function(x.astype(float), np))


@pytest.mark.parametrize("width", [5, 200])
def test_loops_on_the_device_and_from_the_host(width):
    w, xs = normal(width, width) / width, normal(5000 if width == 5 else 7, width, width)

    def step(xp, cond, state, x):
        return cond(x[0, 0] > 0, lambda: xp.tanh(state @ w + x), lambda: state * 0.5 - x.mean(0))

    expected = np.zeros_like(w)
    for x in xs:
        expected = step(np, lambda p, first, second: first() if p else second(), expected, x)
    scanned = td.jit(lambda xs: td.scan(lambda s, x: (step(td, td.cond, s, x), None), td.zeros_like(xs[0]), xs)[0])
    close(scanned(xs), expected)
    halved = td.while_loop(
        lambda s: s[0].max() > 1, lambda s: (s[0] / 2, s[1] + 1), (td.full((width, 2000), 1000.0), 0)
    )
    assert halved[1].item() == 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_branch_straight_after_a_barrier_is_each_threads_own(dtype):
    """In a grid, the bounds of a small product's result are tested once for all steps, which leaves only the branch."""

    def body(x, w, out):
        out[...] = td.sin(x[...] @ w[...])

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(32, 5)).astype(dtype), rng.normal(size=(5, 5)).astype(dtype)
    rows = td.kernel.BlockSpec((4, 5), lambda i: (i, 0))
    call = td.kernel.call(body, td.ShapeDtype(x.shape, dtype), grid=(8,), in_specs=[rows, None], out_specs=rows)
    close(call(x, w), np.sin(x.astype(np.float64) @ w))
