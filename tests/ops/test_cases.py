"""Inputs that other frameworks got wrong."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import same
from treadle.nn.convolution import conv1d


def test_nan_in_reductions(mode):
    x = td.asarray([2, 9, np.nan, 4])
    assert [mode(op)(x).item() for op in (td.argmax, td.argmin)] == [2, 2]
    for position in (0, 17, 9000, 19_999):
        long = np.ones(20_000, np.float32)
        long[position] = np.nan
        assert [mode(op)(long).item() for op in (td.argmax, td.argmin)] == [position] * 2
        assert np.isnan([mode(op)(long).item() for op in (td.max, td.min, td.sum)]).all()


def test_empty_operands(mode):
    same(mode(lambda a, b: td.ones((2, 3)) + a @ b)(td.zeros((2, 0)), td.zeros((0, 3))), np.ones((2, 3), "f"))
    empty = np.zeros((0, 3), np.float32)
    for function in (
        lambda x: x.sum(0),
        lambda x: x.max(1),
        lambda x: x.prod(0),
        lambda x: x.all(),
        lambda x: x.T,
    ):
        same(mode(function)(empty), function(empty))


def test_long_sums(mode):
    assert mode(lambda one: td.broadcast_to(one, (2**29,)).mean())(td.ones(())).item() == 1.0


def test_narrow_accumulators(mode):
    assert mode(td.sum)(td.ones(1024, td.bfloat16)).item() == 1024
    assert mode(td.cumsum)(td.ones(3000, td.float16))[-1].item() == 3000
    assert mode(td.mean)(td.full(70_000, 3, td.float16)).item() == 3


def test_contraction(mode):
    assert mode(lambda x: td.nn.softmax(x * 0.3))(td.asarray([1e10, 2e10, 3e10])).tolist() == [0, 0, 1]


def test_64_bit_sizes(mode):
    flat = td.broadcast_to(td.ones((), td.int8), (65536, 32769)).reshape(-1)
    assert flat.shape == (2147549184,)
    assert mode(lambda: td.arange(2**33, dtype=td.int64)[-2:])().tolist() == [2**33 - 2, 2**33 - 1]


@pytest.mark.parametrize("dtype", [td.uint8, td.int16, td.uint32, td.uint64])
def test_index_dtypes(dtype, mode):
    assert mode(lambda i: td.arange(250)[i])(td.asarray(200, dtype)).item() == 200
    assert mode(lambda i: td.arange(250)[i])(td.asarray(-1, td.int8)).item() == 249


def test_negative_strides(mode):
    x = np.arange(10).reshape(5, 2)
    same(mode(lambda x: x[::-1][::-1][::-1])(td.asarray(x)), x[::-1])


def test_duplicate_scatter(mode):
    gradient = mode(td.grad(lambda u: td.ones(2).at[[0, 0, 1]].multiply(u).sum()))
    assert gradient(td.asarray([2.0, 3.0, 5.0])).tolist() == [3, 2, 1]


@pytest.mark.parametrize("update", ["add", "set", "multiply", "max"])
def test_dropped_updates(update, mode):
    gradient = mode(td.grad(lambda u: getattr(td.ones(2).at[[1, 7, 0]], update)(u, mode="drop").sum()))
    assert gradient(td.asarray([2.0, 3.0, 5.0])).tolist() == [1, 0, 1]


def test_saving_views(tmp_path, mode):
    td.save(tmp_path / "x.safetensors", {"x": mode(lambda x: td.broadcast_to(x, (2, 3)))(td.asarray([7, 8, 9]))})
    assert td.load(tmp_path / "x.safetensors")["x"].tolist() == [[7, 8, 9]] * 2


def test_uneven_padding(mode):
    convolved = mode(lambda x, w: conv1d(x, w, stride=2, padding=(0, 1)))
    assert convolved(td.asarray([[[1.0, 2, 3, 4]]]), td.asarray([[[1.0, 10, 100]]])).tolist() == [[[321, 43]]]


def test_padding_over_the_filter_size(mode):
    gradient = mode(td.grad(lambda x: conv1d(x, td.asarray([[[1.0, 10]]]), padding=3).sum()))
    assert gradient(td.ones((1, 1, 5))).tolist() == [[[11] * 5]]


def test_batched_keys(mode):
    keys, draw = td.random.split(td.random.key(0), 3), lambda key: td.random.normal(5, key=key)
    same(mode(td.vmap(draw))(keys)[1], draw(keys[1]).numpy())


def test_keyless_draws_differ_in_every_lane(mode):
    masks = td.vmap(td.vmap(mode(lambda x: td.nn.dropout(x, 0.5))))(td.ones((4, 3, 1000))).reshape(12, -1)
    assert len({tuple(mask) for mask in masks.tolist()}) == 12


def test_weak_scalars(mode):
    scale = mode(lambda x, s: x * s)
    assert scale(td.ones((), td.float64), 0.1).item() == 0.1
    assert scale(td.ones((), td.bfloat16), 0.1).dtype == td.bfloat16
    assert mode(lambda x, s: x * (-s / 3 + 1))(td.ones((), td.float64), 0.1).item() == -0.1 / 3 + 1


def test_gradients_at_ties(mode):
    assert mode(td.grad(lambda x: td.logaddexp(x, 0)))(0.0).item() == 0.5
    assert mode(td.grad(lambda x: td.maximum(x, x)))(1.0).item() == 1
    assert mode(td.grad(td.max))(td.asarray([3.0, 1, 3])).tolist() == [0.5, 0, 0.5]
    assert mode(td.grad(td.prod))(td.asarray([3.0, 0, 2])).tolist() == [0, 6, 0]


def test_reading_inside_grad():
    def function(x):
        y = x + 1
        assert (y > 0).tolist() == [True, True]
        return td.sum(y * y)

    assert td.grad(function)(td.asarray([1.0, 2])).tolist() == [4, 6]


def test_unused_values(mode):
    def function(x):
        w = x[1:]
        td.sum(w)
        return td.sum(x[:1] * w)

    assert mode(td.grad(function))(td.asarray([2.0, 3, 4])).tolist() == [7, 2, 2]


def test_constants_in_code(mode):
    assert mode(lambda x: abs(x) * (1 / 3))(td.asarray(3.0)).item() == 1.0


def test_deep_graphs():
    for read in (False, True):
        x = td.zeros(())
        for _ in range(500_000):
            x = x + 1
        assert not read or x.item() == 500_000


def test_deep_graphs_under_transforms():
    def chain(x):
        for _ in range(5000):
            x = x * 1.0 + 1
        return x

    assert [y.item() for y in td.jit(td.value_and_grad(chain))(0.0)] == [5000, 1]
    assert [y.item() for y in td.value_and_grad(chain)(td.zeros(()))] == [5000, 1]


@pytest.mark.slow
def test_wide_graphs(mode):
    assert mode(lambda: td.sum(td.stack([td.full(2, i) for i in range(8000)])))().item() == 63992000


def test_one_buffer_twice():
    x = td.asarray([1, 2])
    y = td.jit(lambda a, b: (a * b, b[::-1] + a))(x, x)
    del x
    assert [part.tolist() for part in y] == [[1, 4], [3, 3]]


def test_numpy_sources():
    a = np.zeros(5, np.float32)
    results = td.asarray(a), td.add(a, 0), a + td.zeros(5), td.jit(lambda x: x)(a), td.Ref(a)
    a[3] = 9
    assert [y.tolist() for y in results] == [[0] * 5] * 5


def test_narrow_scatter_accumulates_in_float32(mode):
    table = td.zeros((2, 1), td.bfloat16)
    assert mode(td.grad(lambda t: t[td.zeros(2048, td.int32)].sum()))(table).tolist() == [[2048], [0]]


def test_logarithms_of_exact_powers_are_whole():
    for dtype in (np.float32, np.float64):
        same(td.log2(2 ** np.arange(-140, 127, dtype=dtype)), np.arange(-140, 127, dtype=dtype))
        same(td.log10((10 ** np.arange(11)).astype(dtype)), np.arange(11, dtype=dtype))


def test_second_derivative_of_a_power_at_exponent_zero():
    assert td.grad(lambda y: td.grad(lambda x: x**y)(2.0))(0.0).item() == 0.5


def test_python_numbers_lose_nothing_on_the_way_to_an_array(mode):
    assert (td.zeros(1, td.float64) + [0.1]).tolist() == [0.1]  # noqa: RUF005
    assert mode(lambda x, n: (x > n, x == 300))(td.ones((), td.uint8), -1) == (True, False)
    assert mode(lambda x, n: x * n**-1 * 2**n)(td.ones(()), 4).item() == 4


def test_long_integers_keep_their_differences(mode):
    times = 1_700_000_000 + 7 * np.arange(6)
    assert mode(td.var)(times).item() == pytest.approx(times.var())
    same(mode(lambda t: t > 1_700_000_010.5)(times), times > 1_700_000_010.5)
    assert mode(lambda t: td.searchsorted(t, 1_700_000_010.5))(times).item() == 2
    assert not mode(lambda n: n == 16777216.0)(td.asarray(16777217)).item()
