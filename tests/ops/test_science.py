"""The edges of the functions in op_table/science.py, and those that have no derivative."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.special

import treadle as td
from tests.support.helpers import close, normal, reference, same

DTYPES = [td.int8, td.uint16, td.float16, td.bfloat16, td.int32, td.float32, td.uint64, td.float64]
DTYPES += [td.complex64, td.complex128]


def worst_ulps(actual, x, function):
    with mpmath.workprec(200):
        pairs = [(mpmath.mpf(float(y)), function(mpmath.mpf(float(point)))) for y, point in zip(actual.numpy(), x)]
        return max(abs(y - exact) / float(np.spacing(x.dtype.type(abs(exact)))) for y, exact in pairs)


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cbrt(dtype):
    info = np.finfo(dtype)
    x = np.exp(np.random.default_rng(0).uniform(np.log(info.smallest_subnormal), np.log(info.max), 2000)).astype(dtype)
    x[:2] = info.smallest_subnormal, info.max
    assert worst_ulps(td.cbrt(x), x, mpmath.cbrt) < 1
    roots = np.arange(-250, 251, dtype=dtype)
    same(td.cbrt(roots * roots * roots), roots)
    special = np.array([-0.0, np.inf, -np.inf, np.nan], dtype)
    assert bytes(td.cbrt(special)[:3]) == special[:3].tobytes()
    assert td.isnan(td.cbrt(special)[3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sinc_is_accurate_beside_its_zeros(dtype):
    x = np.concatenate([np.linspace(-3, 3, 1000), np.arange(1, 500) + 1e-3]).astype(dtype)
    assert worst_ulps(td.sinc(x), x, mpmath.sincpi) < 4
    same(td.sinc(np.array([0, 1, -2, 1e30, np.inf, np.nan], dtype)), np.array([1, 0, 0, 0, np.nan, np.nan], dtype))


def test_sinc_has_derivatives_near_zero_and_takes_complex_numbers():
    x = np.array([0, 1e-9, 0.01, 0.49, 0.51, 1])
    for order, function in enumerate([td.grad(td.sinc), td.grad(td.grad(td.sinc))], 1):
        with mpmath.workprec(200):
            expected = [float(mpmath.diff(mpmath.sincpi, point, order)) for point in x]
        np.testing.assert_allclose(td.vmap(function)(x), expected, rtol=1e-14, atol=1e-40)
    z = np.array([0, 0.1 + 0.2j, 3 - 1j, 2j])
    np.testing.assert_allclose(td.sinc(z), np.sinc(z), rtol=1e-14)


@pytest.mark.any_device
@pytest.mark.parametrize("narrow", [td.float16, td.bfloat16])
def test_the_bits_of_every_narrow_float(narrow, mode):
    bits = np.arange(2**16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        is_nan = np.isnan(bits.view(narrow).astype(np.float32))
    floats, back = mode(lambda a, b: (td.bitcast(a, narrow), td.bitcast(b, td.uint16)))(bits, bits.view(narrow))
    for found in (floats.numpy().view(np.uint16), back.numpy()):
        same(found[~is_nan], bits[~is_nan])
        assert np.isnan(found[is_nan].view(narrow).astype(np.float32)).all()


def test_views_between_all_widths():
    data = np.random.default_rng(0).integers(0, 0x7C, (2, 32), np.uint8)  # so that no float is NaN
    data[1] |= 0x80
    pairs = list(itertools.product(DTYPES, DTYPES))
    views = td.jit(lambda xs: [xs[DTYPES.index(old)].view(new) for old, new in pairs])
    for found, (_, new) in zip(views([data.view(dtype) for dtype in DTYPES]), pairs):
        assert (found.dtype, found.shape, bytes(found)) == (new, data.view(new).shape, data.tobytes())


def test_bitcast_adds_or_takes_an_axis():
    x = normal(2, 3)
    same(td.bitcast(1.0, td.int32), np.int32(0x3F800000))
    same(td.bitcast(x, td.uint8), x.view(np.uint8).reshape(2, 3, 4))
    same(td.bitcast(x.view(np.uint8).reshape(2, 3, 4), td.float32), x)
    same(td.asarray([True, False]).view(td.uint16), np.array([1], np.uint16))
    same(td.Ref(td.asarray([0x0100], td.uint16)).view(td.bool), np.array([False, True]))
    same(td.zeros((2, 0)).view(td.float64), np.zeros((2, 0)))
    same(td.grad(lambda x: (x * x.view(td.int32).view(td.float32)).sum())(x), x)


def test_derivatives_pass_between_complex_numbers_and_their_parts():
    x = normal(2, 4)
    close(td.grad(lambda x: (abs(x.view(td.complex64)) ** 2).sum())(x), 2 * x)
    same(td.jvp(lambda z: z.view(td.float32), (x.view(np.complex64),), (x.view(np.complex64),))[1], x)


def test_views_with_open_sizes():
    function = td.jit(lambda x: (x.view(td.uint8), x.view(td.int64)), dynamic=True)
    for size in (4, 10):
        x = normal(size)
        td.tree.map(same, function(x), (x.view(np.uint8), x.view(np.int64)))
    assert function.cache_info().traces == 1
    with pytest.raises(td.ShapeError, match="multiple of 2"):
        function(normal(5))


def test_index_arrays(mode):
    calls = [
        lambda xp: xp.indices((2, 3)),
        lambda xp: xp.indices((2, 0, 1), xp.float32),
        lambda xp: xp.indices((2, 3), sparse=True),
        lambda xp: xp.indices(()),
        lambda xp: xp.ix_([0, 2**40], np.array([True, False, True]), [], range(2)),
        *(lambda xp, k=k: (xp.triu_indices(4, k), xp.tril_indices(2, k, 5)) for k in (-9, -1, 0, 2, 9)),
        lambda xp: xp.tril_indices(0),
    ]
    with reference():
        td.tree.map(same, mode(lambda: [call(td) for call in calls])(), [call(np) for call in calls])
    same(td.ix_(td.arange(4) > 1)[0], np.array([2, 3]))


def test_windows_and_grids_with_open_sizes():
    function = td.jit(lambda x: (td.hanning(x.size), td.hamming(x.size, td.float64), td.indices(x.shape)), dynamic=True)
    for size in (8, 1, 2, 13):
        hann, hamming, grid = function(td.zeros(size))
        same(hann, np.hanning(size).astype(np.float32))
        close(hamming, np.hamming(size), 1e-15)
        same(grid, np.indices((size,)))
    assert function.cache_info().traces == 1
    assert td.hanning(0).shape == td.hamming(-2).shape == (0,)


def test_select_and_polyval_promote_as_arithmetic_does():
    x = np.array([-1.0, 0.5, 3])
    same(td.select([x < 0, x < 1], [0.1, x], 7), np.select([x < 0, x < 1], [0.1, x], 7))
    same(td.select([[True, False]], [[1, 2]]), np.array([1, 0], np.int32))
    same(td.polyval([0.1, 0.2, 0.3], x), np.polyval([0.1, 0.2, 0.3], x))
    same(td.polyval([3, 0, 1], 5), np.int32(76))
    same(td.polyval([], x), np.zeros(3))
    same(td.polyval(np.eye(2), x[:, None]), np.polyval(np.eye(2), x[:, None]))
    same(td.nanprod(np.array([np.nan, np.nan])), np.float64(1))


def test_put_along_axis_writes_only_when_told_to(mode):
    ref = td.Ref(td.zeros((2, 2)))
    same(td.put_along_axis(ref, [3, 0], [1.0, 2.0], None), np.array([[2, 0], [0, 1]], np.float32))
    with pytest.warns(UserWarning, match="put_along_axis gives a changed copy"):
        td.put_along_axis(ref, [[0]], 1.0, 1)
    mode(lambda value: td.put_along_axis(ref, [[1], [0]], value, 1, inplace=True))(5.0)
    assert ref.tolist() == [[0, 5], [5, 0]]


def test_subtracting_wraps_and_drops():
    x = td.asarray([5, 0], td.uint8)
    same(x.at[[0, 0, 1, 7]].subtract(2, mode="drop"), np.array([1, 254], np.uint8))


def test_roll_by_any_computed_shift():
    x = np.arange(300).reshape(2, 150)
    function = td.jit(lambda x, shift: (td.roll(x, shift), td.roll(x, shift, 1), td.roll(x[:0], shift, 0)))
    for shift in (0, -1, 2**40 + 1, np.int8(-128), np.uint64(2**64 - 1), np.array([1, 2])):
        total = sum(np.ravel(shift).tolist())
        td.tree.map(same, function(x, shift), (np.roll(x, total % 300), np.roll(x, total % 150, 1), x[:0]))
    assert function.cache_info().traces == 4


def test_empty_segments_and_dropped_ids(mode):
    x, ids = np.array([2.0, 0, 5, 5, 9]), np.array([0, 0, 2, 2, -1])

    def with_gradient(function):
        value, pullback = td.vjp(lambda x: function(x, ids, 3, mode="drop"), x)
        return value, *pullback(np.ones(3))

    found = mode(lambda: [with_gradient(f) for f in (td.segment_max, td.segment_min, td.segment_prod)])()
    assert td.tree.map(lambda x: x.tolist(), found) == [
        ([2, -np.inf, 5], [1, 0, 0.5, 0.5, 0]),
        ([0, np.inf, 5], [0, 1, 0.5, 0.5, 0]),
        ([0, 1, 25], [0, 2, 5, 5, 0]),
    ]
    same(td.segment_max(np.array([3], np.int8), [1]), np.array([-128, 3], np.int8))
    same(td.segment_min([True, False], [0, 2]), np.array([True, True, False]))


def test_logsumexp_with_zero_and_negative_weights():
    x = np.array([[1, 1000, 2], [np.inf, 0, 1], [1, 1, 0], [0, 1, 2], [900, 901, -np.inf], [1, 2, 3]])
    b = np.array([[1, 0, 1], [0, 1, 1], [1, -1, 0], [1, 1, -1], [2, 1, 1], [0, 0, 0]])
    with np.errstate(all="ignore"):
        for options in ({}, {"return_sign": True, "keepdims": True}):
            np.testing.assert_allclose(td.logsumexp(x, 1, b, **options), scipy.special.logsumexp(x, 1, b, **options))
    z = normal(4, dtype=np.float64) * (1 + 2j)
    np.testing.assert_allclose(
        td.logsumexp(z, b=-2, return_sign=True), scipy.special.logsumexp(z, b=-2, return_sign=True)
    )
    slopes = td.grad(lambda b: td.logsumexp(x[3], b=b))(np.array([1.0, 1, 0]))
    close(slopes, np.exp(x[3]) / (1 + np.e), 1e-15)


def test_a_reversed_total_has_its_initial_value_at_the_end():
    assert td.cumulative_sum([1, 2, 3], reverse=True, include_initial=True).tolist() == [6, 5, 3, 0]
    assert td.cumulative_prod([1, 2, 3], reverse=True, include_initial=True).tolist() == [6, 6, 3, 1]
    assert td.ones((2, 2)).cumsum(reverse=True).tolist() == [4, 3, 2, 1]
    assert td.cumsum(td.ones(0), reverse=True).shape == (0,)


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: td.bitcast(X, td.float64), td.ShapeError, "bitcast needs a last axis of 2"),
        (lambda: td.asarray(X).view(td.float64), td.ShapeError, "view needs a last axis that is a multiple of 2"),
        (lambda: td.ones(()).view(td.int8), td.ShapeError, "view needs an axis"),
        (lambda: td.select([X > 0], [X, X]), ValueError, "a choice for each, but got 1 and 2"),
        (lambda: td.select([X], [X]), td.DTypeError, "select needs boolean conditions"),
        (lambda: td.select([X > 0], [X.T]), td.ShapeError, "select"),
        (lambda: td.polyval(1.0, X), td.ShapeError, "polyval needs an axis of coefficients"),
        (lambda: td.cbrt(1j), td.DTypeError, "cbrt needs real numbers"),
        (lambda: td.ix_([[0]]), td.ShapeError, "ix_ needs one vector"),
        (lambda: td.ix_([0.5]), td.DTypeError, "ix_ needs integers"),
        (lambda: td.jit(td.ix_)(X[0] > 0), td.TraceError, "td.flatnonzero"),
        (lambda: td.triu_indices(-1), td.ShapeError, "triu_indices needs sizes"),
        (lambda: td.hanning(2.5), td.DTypeError, "hanning needs an integer"),
        (lambda: td.hamming(4, td.int32), td.DTypeError, "hamming needs floating-point"),
        (lambda: td.put_along_axis(X, [[0]], X, 1), td.ShapeError, "put_along_axis needs values that broadcast"),
        (lambda: td.put_along_axis(X, [[3]], 0, 1).tolist(), IndexError, "Index 3 is out of range"),
        (lambda: td.put_along_axis(X, [[0]], 0, 1, inplace=True), TypeError, "needs a Ref"),
        (lambda: td.ones(2, td.bool).at[0].subtract(True), td.DTypeError, "subtract needs integer"),
        (lambda: td.roll(X, td.ones(())), td.DTypeError, "roll needs an integer"),
        (lambda: td.segment_max(X * 1j, [0, 1]), td.DTypeError, "segment_max needs values that have an order"),
        (lambda: td.segment_prod(X, [0, 2], 2).tolist(), IndexError, "The id 2 is out of range"),
        (lambda: td.logsumexp(X, b=X.T), td.ShapeError, "logsumexp needs b to broadcast"),
        (lambda: td.nanprod(X, 2), td.AxisError, "nanprod got axis 2"),
    ],
)
def test_bad_arguments_name_the_fault_and_the_line(call, error, message):
    with pytest.raises(error, match=rf"{message}.*test_science\.py:\d+"):
        call()
