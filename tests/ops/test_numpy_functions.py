"""NumPy's functions beyond the standard, and results whose size depends on values."""

import itertools
import operator

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, compiled_modules, normal, reference, same

X = np.array([[3, 0, 1], [0, 3, 3]], np.float32)
ONE = td.ones((2, 3))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iiji->ji", [(2, 2, 3, 2)]),
        ("...ii->...i", [(2, 3, 3)]),
        (",i", [(), (3,)]),
        ("i, J", [(2,), (3,)]),
        ("ij,ij->j", [(1, 3), (4, 1)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("ij,jk", [(2, 0), (0, 4)]),
        ("i,i", [(1,), (0,)]),
        ("a...b,b...", [(2, 4, 1, 3), (3, 5)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ab,ac,ad,e->cb", [(2, 3), (2, 4), (2, 5), (3,)]),
        ("ab,bc,cd,da", [(2, 3), (3, 4), (4, 5), (5, 2)]),
    ],
)
def test_einsum(subscripts, shapes):
    xs = [np.round(4 * normal(*shape, seed=n)) for n, shape in enumerate(shapes)]
    for dtype in (np.float32, np.int16):
        operands = [np.asarray(x, dtype) for x in xs]
        same(td.einsum(subscripts, *operands), np.asarray(np.einsum(subscripts, *operands)))


def test_einsum_with_sublists():
    x, y = np.arange(24).reshape(2, 3, 4), np.arange(12).reshape(4, 3)
    for arguments in (
        (x, [30, 2, 25]),
        (x, [..., 1], y, (1, 51)),
        (x, [0, 1, 2], y, np.array([2, 1]), [1, 0]),
        (x, range(3), np.int64(2), [], []),
        (y[:3], [0, 0], [0]),
    ):
        same(td.einsum(*arguments), np.asarray(np.einsum(*arguments)))


def test_einsum_contracts_in_a_cheap_order_by_matmul():
    shapes = [(100, 2), (2, 100), (100, 100), (100, 3)]
    graph = td.jit(lambda *xs: td.einsum("ab,bc,cd,de", *xs)).trace(*map(td.ones, shapes)).graph
    assert [np.prod(node.shape) <= 300 for node in graph.nodes() if node.op_type == "matmul"] == [True] * 3
    ones = td.ones(1000, td.bfloat16)
    same(td.einsum("i,j,j->", ones[:1], ones, ones), np.array(1000, td.bfloat16))


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_of_any_width(mode):
    for size, widths in itertools.product((1, 2, 4), ((0, 1), (3, 4), (11, 7))):
        x = np.arange(size)
        same(td.pad(x, widths, mode), np.pad(x, widths, mode))


CALLS = [
    lambda xp, x: xp.pad(x, (1, 2), constant_values=((1, 2), (3, 4))),
    lambda xp, x: xp.stack(xp.atleast_1d(x[0, 0], x[1, :1])),
    lambda xp, x: xp.meshgrid(x[0], x[:, 0], sparse=True)[1],
    lambda xp, x: xp.tri(2, 3, -1, x.dtype) + xp.identity(3, x.dtype)[:2],
    lambda xp, x: xp.concatenate([xp.diagonal(x, k) for k in range(-4, 5)]),
    lambda xp, x: xp.diag(x[0, :0], 1),
    lambda xp, x: xp.argwhere(x),
    lambda xp, x: xp.flatnonzero(x),
    lambda xp, x: xp.stack(xp.where(x > 1)),
    lambda xp, x: xp.stack(xp.unravel_index(xp.flatnonzero(x), (3, 1, 2))),
    lambda xp, x: xp.bincount(x.ravel().astype("uint8")),
    lambda xp, x: xp.bincount(x.ravel().astype("int8")[:0], minlength=2),
    lambda xp, x: xp.isin(x, [1, 7], invert=True),
    lambda xp, x: xp.isin(x, []),
    lambda xp, x: xp.diff(x > 1),
    lambda xp, x: x.repeat([2, 1], 0).cumsum(1).argsort()[:, 0].take([1]) * 0 + x.nonzero()[0][-1],
    lambda xp, x: x.conj().real.dot(x.imag.T + 1).trace() + x.diagonal().cumprod()[1] + x.itemsize,
    lambda xp, x: xp.unique(xp.where(x == 0, np.nan, x)),
    lambda xp, x: xp.concatenate(xp.unique(x.T[[0, 2, 1, 0]], True, True, True, 0)[1:]),
    lambda xp, x: xp.unique(x[:, [0, 2, 1, 0]], axis=1),
    lambda xp, x: xp.median(xp.where(x == 1, np.nan, x), 1),
    lambda xp, x: xp.median(x[:1], 0, keepdims=True),
    lambda xp, x: xp.stack([xp.quantile(x, 0.3, method=m) for m in ("lower", "higher", "nearest")]),
    lambda xp, x: xp.nan_to_num(xp.asarray([np.nan, np.inf, -np.inf, 2], x.dtype), nan=1, neginf=-5),
    lambda xp, x: xp.round(xp.asarray([-25, -15, 14, 15, 25, 26], "int8"), -1),
    lambda xp, x: xp.round(x * 50 + 0.25j, -2),
    lambda xp, x: xp.interp(x.astype("float64"), [1], [5], left=-1),
    lambda xp, x: xp.interp(xp.asarray([0, 1, 1.5, 2, np.inf, np.nan], "float64"), [0, 1, 1, 2], [0, 2, 4, 8]),
]


@pytest.mark.parametrize("call", CALLS)
def test_as_numpy(call):
    same(call(td, td.asarray(X)), np.asarray(call(np, X)))


def test_aliases():
    names = "absolute amax amin arccos arcsin arcsinh arctan arctanh conjugate".split()
    for name in [*names, "arccosh"]:
        x = X / 4 + (name == "arccosh")
        close(getattr(td, name)(x), getattr(np, name)(x))
    whole = X.astype(np.int32)
    for name in "arctan2 left_shift mod power right_shift true_divide".split():
        close(getattr(td, name)(whole + 4, whole + 1), getattr(np, name)(whole + 4, whole + 1))
    same(td.invert(whole), ~whole)
    assert td.broadcast_shapes((2, 1), 3, ()) == (2, 3)


def test_infinities_in_quantiles():
    x = td.asarray([-np.inf, -3e38, 3e38, np.inf])
    same(td.quantile(x, [0, 0.1, 0.5, 0.9, 1]), np.array([-np.inf, -np.inf, 0, np.inf, np.inf], np.float32))
    assert td.median(td.asarray([1, 2, np.inf])).item() == 2
    same(td.nanmax(np.array([[np.nan], [-np.inf]]), 1), np.array([np.nan, -np.inf]))


def test_sizes_that_depend_on_values_keep_derivatives():
    x = td.asarray([2.0, 0, -1, 2])
    assert td.grad(lambda x: (x[td.nonzero(x)] ** 2).sum())(x).tolist() == [4, 0, -2, 4]
    assert td.grad(lambda x: (td.unique_values(x) ** 2).sum())(x).tolist() == [4, 0, -2, 0]
    assert td.grad(lambda x: td.repeat(x, (x + 1).astype(td.int8)).sum())(x).tolist() == [3, 1, 0, 3]
    assert td.grad(lambda x: td.arange(x[0], 5, x[3] / 2).sum())(x).tolist() == [3, 0, 0, 1.5]


def test_size_cuts_short_or_fills_out(mode):
    def results(x, size):
        counts = x.astype(td.int32)
        return (
            td.argwhere(x, size=size, fill_value=(-1, -2)),
            *td.unique_all(x, size=size),
            td.repeat(td.arange(6), counts.ravel() // 2, size=size, fill_value=-1),
            td.bincount(counts.ravel(), size=size),
        )

    inverse = [[2, 0, 1], [0, 2, 2]]
    short = [[[0, 0], [0, 2]], [0, 1], [1, 2], inverse, [2, 1], [0, 4], [2, 1]]
    assert [x.tolist() for x in mode(lambda x: results(x, 2))(td.asarray(X))] == short
    places = [[0, 0], [0, 2], [1, 1], [1, 2], [-1, -2]]
    long = [places, [0, 1, 3, 0, 0], [1, 2, 0, 0, 0], inverse, [2, 1, 3, 0, 0], [0, 4, 5, -1, -1], [2, 1, 0, 3, 0]]
    assert [x[1].tolist() for x in mode(td.vmap(lambda x: results(x, 5)))(np.stack([X * 0, X]))] == long
    assert [x.tolist() for x in td.unique_counts(td.zeros(0), size=2, fill_value=7)] == [[7, 7], [0, 0]]


@pytest.mark.parametrize("transform", [td.jit, td.vmap])
@pytest.mark.parametrize("name", "nonzero where argwhere unique unique_values unique_all bincount repeat".split())
def test_a_trace_asks_for_a_size(transform, name):
    with pytest.raises(td.TraceError, match=rf"result of {name} depends on values.*Pass size=.*test_numpy_functions"):
        transform(lambda x: getattr(td, name)(*[x.ravel()] * (1 + (name == "repeat"))))(td.ones((2, 2), td.int32))


def test_reading_an_element_runs_no_program_and_lets_the_array_go():
    source = normal(3, 4, 5)
    before, x, vector = td.get_active_memory(), td.asarray(source), td.asarray(source.ravel())
    modules, indices = compiled_modules(), [*np.ndindex(3, 4, 5), np.s_[-1, 2:1:-1, None, -2]]
    elements = [x[index] for index in indices] + [vector[7], vector[-1]]
    assert [element.item() for element in elements] == [*(source[i].item() for i in indices), *source.ravel()[[7, -1]]]
    assert compiled_modules() == modules
    with pytest.raises(IndexError, match="Index 60"):
        vector[td.asarray(60)].item()
    del x, vector
    assert td.get_active_memory() - before <= 4 * len(elements)


def test_naming_the_device_keeps_the_stream():
    stream = td.new_stream()
    with td.stream(stream):
        assert td.ones(2, device=td.cpu)._node.scope.stream is stream


MISTAKES = [
    (lambda: td.einsum("ij,jk", ONE, ONE), td.ShapeError, "'j' has the size 3 in one operand and 2"),
    (lambda: td.einsum("ij,jk", ONE), td.ShapeError, "needs 2 operands, but got 1"),
    (lambda: td.einsum("i", ONE), td.ShapeError, "does not name each axis"),
    (lambda: td.einsum("ii", ONE[:1]), td.ShapeError, "unequal axes"),
    (lambda: td.einsum("ij->ik", ONE), td.ShapeError, "must be in an input"),
    (lambda: td.einsum("ij->ii", ONE), td.ShapeError, "only once"),
    (lambda: td.einsum("...j->j", ONE), td.ShapeError, "output needs"),
    (lambda: td.einsum("i.j", ONE), td.ShapeError, "letters and at most one"),
    (lambda: td.einsum(ONE), TypeError, "or a sublist after each operand"),
    (lambda: td.einsum(ONE, "ij"), TypeError, "but got str"),
    (lambda: td.einsum(ONE, ONE), TypeError, "but got Array"),
    (lambda: td.einsum(ONE, [0, -1]), ValueError, "from 0 to 51, but got -1"),
    (lambda: td.sum(ONE, where=ONE), td.DTypeError, "booleans for where"),
    (lambda: td.mean(ONE[0], where=ONE > 0), td.ShapeError, r"mean needs where to broadcast to the shape \(3,\)"),
    (lambda: td.any(ONE, where=[True, False]), td.ShapeError, "any needs where to broadcast"),
    (lambda: td.max(ONE, where=ONE > 0), ValueError, "Pass initial too"),
    (lambda: td.prod(ONE, 0, initial=ONE[0]), td.ShapeError, "a scalar for initial"),
    (lambda: td.min([1, 2], initial=0.5), td.DTypeError, "would lose information"),
    (lambda: td.rot90(ONE, 1, (0,)), td.AxisError, "rot90 needs two axes"),
    (lambda: td.rot90(ONE, 1, (0, -2)), td.AxisError, "same axis twice"),
    (lambda: td.rot90(ONE[0]), td.AxisError, "rot90 got axis 1"),
    (lambda: td.digitize(ONE, ONE), td.ShapeError, "a vector of edges"),
    (lambda: td.digitize(1j, [0, 1]), td.DTypeError, "digitize needs values that have an order"),
    (lambda: td.digitize(ONE, [0, 2, 1]).tolist(), ValueError, "only rise or fall"),
    (lambda: td.nn.pixel_shuffle(ONE, 1), td.ShapeError, "channels, height, width"),
    (lambda: td.nn.pixel_shuffle(ONE[None], 0), ValueError, "a factor of at least 1"),
    (lambda: td.nn.pixel_shuffle(ONE[None], 2), td.ShapeError, "a multiple of 4 channels"),
    (lambda: td.nn.pixel_unshuffle(ONE[None], 2), td.ShapeError, "width that 2 divides"),
    (lambda: td.tensordot(ONE, ONE, 1), td.ShapeError, "inner sizes to match"),
    (lambda: td.tensordot(ONE, ONE, 3), td.ShapeError, "over 3 axes"),
    (lambda: td.vecdot(ONE, ONE[:, :1]), td.ShapeError, "equal sizes on axis -1"),
    (lambda: td.pad(ONE, 1, "mean"), ValueError, "mode to be one of"),
    (lambda: td.pad(ONE[:0], 1, "edge"), td.ShapeError, "empty axis 0"),
    (lambda: td.roll(ONE, (1, 2, 3), (0, 1)), td.AxisError, "one for each axis"),
    (lambda: td.tile(ONE, -1), td.ShapeError, "not negative"),
    (lambda: td.repeat(ONE, [1, 2], 1), td.ShapeError, "one count or 3"),
    (lambda: td.repeat(ONE, [1, -2], 0), ValueError, "from 0 up, but got -2"),
    (lambda: td.repeat(ONE, td.asarray([1, -2]), 0), ValueError, "from 0 up, but got -2"),
    (lambda: td.repeat(ONE, 1.5), td.DTypeError, "needs integers"),
    (lambda: td.bincount([1, -1], size=2).tolist(), ValueError, "from 0 up, but got -1"),
    (lambda: td.unravel_index([6], (2, 3))[0].tolist(), IndexError, "position 6"),
    (lambda: td.nonzero(1.0), td.ShapeError, "at least one axis"),
    (lambda: td.where(ONE, 1), TypeError, "two values"),
    (lambda: td.quantile(ONE, 1.5).tolist(), ValueError, "q from 0 to 1"),
    (lambda: td.median(ONE[:0]), td.ShapeError, "empty axis"),
    (lambda: td.average(ONE, 1, ONE[:, 0]), td.ShapeError, r"weights of the shape \(3,\)"),
    (lambda: td.interp(1, [1, 2], [1]), td.ShapeError, "one length"),
    (lambda: td.diag(ONE[None]), td.ShapeError, "use diagonal"),
    (lambda: td.meshgrid(ONE, indexing="yx"), ValueError, "indexing to be one of"),
    (lambda: td.finfo(td.int8), td.DTypeError, "use iinfo"),
    (lambda: td.isdtype(td.int8, "integer"), td.DTypeError, "'integral'"),
    (lambda: td.zeros(1, device="cpu"), TypeError, "td.cpu"),
]


@pytest.mark.parametrize(("mistake", "error", "words"), MISTAKES, ids=[words for *_, words in MISTAKES])
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=rf"{words}.*test_numpy_functions\.py:\d+"):
        mistake()


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (normal(5, 41), {}),
        (normal(201), {"bins": 4, "range": (-1, 0.5), "density": True}),
        (np.arange(11) / 10, {"bins": [0, 0.1, 0.3, 0.3, 0.7]}),
        (np.array([np.nan, 1, np.inf, -np.inf, 2, -0.0]), {"range": (0, 2)}),
        (np.arange(20) + 1_700_000_000, {"bins": 19}),
        (np.arange(250, 256, dtype=np.uint8), {"bins": np.array([0, 253, 300]), "weights": np.arange(6)}),
        (np.full(3, 2.0), {"bins": 3}),
        (np.zeros(0), {"bins": 2}),
    ],
)
def test_histogram(x, options):
    expected = np.histogram(x, **options)
    for actual in (td.histogram(x, **options), td.jit(lambda x: td.histogram(x, **options))(x)):
        td.tree.map(close, actual, expected)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([1, np.nan], {}, "finite range"),
        ([1.0], {"range": (2, 1)}, "from low to high"),
        ([1e8, 1e8 + 8], {}, "cannot tell 10 bins apart"),
        ([1.0], {"bins": [0, 2, 1]}, "edges that increase"),
        ([1.0], {"bins": 0}, "at least 1 bin"),
        ([1.0], {"weights": [1, 2]}, "weights of the shape"),
    ],
)
def test_histogram_refuses(x, options, message):
    with pytest.raises(ValueError, match=message):
        td.eval(td.histogram(x, **options)[0])


def test_covariances():
    x = normal(3, 9, dtype=np.float64) + 1e6
    for args in ((x[0],), (x[0], x[1]), (x, None, False), (x + 1j * x[::-1],), (np.arange(8).reshape(2, 4) ** 2,)):
        np.testing.assert_allclose(td.cov(*args), np.cov(*args), 1e-6)
        np.testing.assert_allclose(td.corrcoef(*args), np.corrcoef(*args), 1e-6)
    close(td.cov(x, bias=True), np.cov(x, bias=True))
    close(td.cov(x, bias=True, ddof=3), np.cov(x, ddof=3))
    assert np.isnan(td.cov([1.0], ddof=2).item())
    with pytest.raises(td.ShapeError, match="equally many observations"):
        td.cov(x, x.T)


def test_calls_as_numpy_spells_them():
    x = normal(2, 3)
    close(td.cross(x, x[::-1]), np.cross(x, x[::-1]))
    np.testing.assert_allclose(td.fft.fft(x, 5, 0), np.fft.fft(x, 5, 0), 1e-5)
    np.testing.assert_allclose(td.fft.rfft2(x, (4, 4)), np.fft.rfft2(x, (4, 4)), 1e-5)
    close(td.fft.fftshift(td.fft.fftfreq(5, 0.1), 0), np.fft.fftshift(np.fft.fftfreq(5, 0.1), 0))


def test_the_differences_between_timestamps_survive():
    times, readings = 1_700_000_000 + 7 * np.arange(6), normal(6)
    close(td.interp(times + 3, times, readings), np.interp(times + 3, times, readings))
    close(td.interp(1_700_000_010.5, times.tolist(), readings), np.interp(1_700_000_010.5, times, readings))
    close(td.corrcoef(times, readings), np.corrcoef(times, readings))
    assert td.interp(times, times, readings).dtype == td.cov(times).dtype == td.float32


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_filters(name, mode):
    for sizes in ((5, 2), (5, 3), (4, 5), (3, 6), (4, 4), (1, 1)):
        x, y = (np.arange(size) ** 2 + 1j * np.arange(size, 0, -1) for size in sizes)
        same(getattr(td, name)(x, y, mode), getattr(np, name)(x, y, mode))
    with pytest.raises(td.ShapeError, match="two vectors with elements"):
        getattr(td, name)([], [1], mode)


def test_slopes_and_integrals():
    times, y = 1_700_000_000 + np.arange(5) ** 2, normal(2, 5)
    close(td.gradient(y, times, axis=1), np.gradient(y, times, axis=1))
    td.tree.map(close, td.gradient(y), np.gradient(y))
    close(td.gradient(np.array([3, 1, 200], np.uint8)), [-2, 98.5, 199])
    close(td.trapezoid(y, times), np.trapezoid(y, times))
    close(td.trapezoid(y, y**2, axis=0), np.trapezoid(y, y**2, axis=0))
    close(td.trapezoid(y, dx=0.1), np.trapezoid(y, dx=0.1))
    for function in (td.trapezoid, td.gradient):
        with pytest.raises(td.ShapeError, match="a position for each of 5 samples"):
            function(y[0], times[:2])


def test_nanvar_without_degrees_of_freedom():
    close(td.isnan(td.nanvar([[1, np.nan], [np.nan, np.nan], [1, 3]], 1, ddof=1)), [True, True, False])


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "any", "all"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the mean of nothing
def test_reductions_of_chosen_elements(name, mode):
    mask = np.array([[True, False, True], [False, False, False]])
    start = {} if name in ("mean", "any", "all") else {"initial": 2}
    floats = np.array([[3, np.nan, -1], [0, 5, np.inf]], np.float32)
    for x in (floats, X.astype(np.float64 if name == "mean" else np.int64), X.astype(np.float16)):
        for axis, where in ((1, mask), (0, mask[0]), (None, mask[:, :1]), ((), False)):
            options = {"axis": axis, "keepdims": axis == 1, "where": where, **start}
            ours = mode(lambda x, options: getattr(x, name)(axis, keepdims=axis == 1, **options))  # noqa: B023
            same(ours(td.asarray(x), {"where": where, **start}), np.asarray(getattr(np, name)(x, **options)))
    same(getattr(np, name)(td.asarray(X[:0]), 0, **start), getattr(np, name)(X[:0], 0, **start))


def test_initial_joins_a_narrow_sum_before_it_is_rounded():
    same(td.sum(td.ones(257, td.bfloat16), initial=1), np.array(258, td.bfloat16))


def test_rot90():
    x = np.arange(24).reshape(2, 3, 4)
    for k, axes in itertools.product(range(-1, 5), [(0, 1), (-1, 0)]):
        same(td.rot90(x, k, axes), np.rot90(x, k, axes))


@pytest.mark.parametrize("bins", [[0, 1, 1, 2.5], [np.inf, 1, 1, -0.0], [1, 1], [1], [], [0, 1, np.nan]])
def test_digitize(bins, mode):
    x = np.array([[-np.inf, -1, 0, 0.5, 1], [2, 2.5, 3, np.inf, np.nan]])
    for right in (False, True):
        same(mode(lambda x, bins: td.digitize(x, bins, right))(x, np.array(bins)), np.digitize(x, bins, right))  # noqa: B023
    same(td.digitize(np.array([2**24, 2**24 + 1]), [2**24 + 0.5]), np.array([0, 1]))


COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, 0, 1, high // 2, high // 2 + 1, high - 1, high], dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64"])
def test_any_python_int_compares_with_any_integers(dtype):
    def compared(x, number):
        return [compare(*pair) for compare in COMPARISONS for pair in ((x, number), (number, x))]

    x, compiled = extremes(dtype), td.jit(compared)
    for number in (-(10**400), -(2**63) - 1, -(2**63), -1, 0, 256, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 10**400):
        expected = np.array(compared(x, number))
        same(td.stack(compared(td.asarray(x), number)), expected)
        same(td.less(number, x), number < x)
        same(td.isin(x, number), x == number)
        assert td.searchsorted(np.sort(x), number).item() == (x < number).sum()
        if -(2**63) <= number < 2**63:  # which can be traced
            same(td.stack(compiled(x, number)), expected)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_uint64_compares_with_signed_integers(dtype):
    x, y = extremes("uint64")[:, None], np.append(extremes(dtype), -1).astype(dtype)
    for compare in COMPARISONS:
        same(compare(td.asarray(x), td.asarray(y)), compare(x, y))
    same(td.isin(y, x), (x == y).any(0))


@pytest.mark.parametrize("narrow", [td.bfloat16, td.float16], ids=str)
def test_float64_is_rounded_once(narrow):
    """Just to either side of every tie between neighbours, and on it."""
    bits = np.arange(np.array(np.inf, narrow).view(np.uint16), dtype=np.uint16)
    below = bits.view(narrow).astype(np.float64)
    ties = below + np.diff(below, append=2 * below[-1] - below[-2]) / 2
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), [1e-300, 1e300, np.inf]])
    expected = np.concatenate([bits, bits + bits % 2, bits + 1, bits[:1], bits[-1:] + 1, bits[-1:] + 1])
    x, expected = np.append(x, -x), np.append(expected, expected | 0x8000)
    with reference():
        by_numpy = td.asarray(x).astype(narrow)
        assert td.isnan(td.asarray(np.array(np.nan)).astype(narrow))
    for rounded in (by_numpy, td.asarray(x).astype(narrow), td.asarray(x, narrow), td.asarray(x.tolist(), narrow)):
        same(rounded.numpy().view(np.uint16), expected)
