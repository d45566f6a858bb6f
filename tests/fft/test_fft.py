"""`td.fft` against NumPy."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import normal, same

ONE_AXIS = "fft ifft rfft irfft hfft ihfft".split()
MANY_AXES = "fftn ifftn rfftn irfftn fft2 ifft2 rfft2 irfft2".split()


def signal(name, *shape, seed=0):
    x = normal(*shape, dtype=np.float64, seed=seed)
    return x if name.startswith(("rfft", "ihfft")) else x + 1j * normal(*shape, dtype=np.float64, seed=seed + 9)


def agree(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", ONE_AXIS)
@pytest.mark.parametrize(
    "options",
    [{}, {"n": 1}, {"n": 2, "norm": "forward"}, {"n": 7, "norm": "ortho"}, {"n": 12, "axis": 0}, {"n": 3, "axis": 0}],
    ids=str,
)
def test_values_and_transposes_along_one_axis(name, options):
    function, x = lambda x: getattr(td.fft, name)(x, **options), signal(name, 4, 5)
    expected = getattr(np.fft, name)(x, **options)
    value, pullback = td.vjp(function, x)
    agree(value, expected)
    weights = signal("fft" if np.iscomplexobj(expected) else "rfft", *expected.shape, seed=1)
    (gradient,) = pullback(weights)
    for direction in (signal(name, 4, 5, seed=seed) for seed in (2, 3)):
        image = getattr(np.fft, name)(direction, **options)
        assert (gradient.numpy() * direction).real.sum() == pytest.approx((weights * image).real.sum())


@pytest.mark.parametrize("name", MANY_AXES)
@pytest.mark.parametrize("options", [{}, {"axes": (2, 0), "norm": "ortho"}, {"s": (2, 7), "axes": (-1, 1)}], ids=str)
def test_several_axes(name, options, mode):
    x = signal(name, 3, 4, 5)
    agree(mode(lambda x: getattr(td.fft, name)(x, **options))(x), getattr(np.fft, name)(x, **options))


def test_lengths_of_minus_one_and_lengths_without_axes():
    x = signal("fft", 3, 4, 5)
    agree(td.fft.fftn(x, s=(-1, 3)), np.fft.fftn(x, s=(4, 3), axes=(1, 2)))
    agree(td.fft.irfftn(x, s=(2, -1), axes=(0, 2)), np.fft.irfftn(x, s=(2, 8), axes=(0, 2)))


@pytest.mark.parametrize("dtype", [td.bool, td.int64, td.float16, td.bfloat16, td.float32])
def test_narrow_dtypes_and_integers_are_transformed_in_single_precision(dtype):
    x = np.array([1, 0, 0, 1, 1, 1])
    spectrum = td.fft.rfft(td.asarray(x, dtype))
    agree(spectrum, np.fft.rfft(x).astype(np.complex64), 1e-6)
    agree(td.fft.irfft(spectrum), x.astype(np.float32), 1e-6)


def test_empty_stacks_and_values_that_are_not_finite(mode):
    same(mode(td.fft.rfft)(td.zeros((0, 4))), np.zeros((0, 3), np.complex64))
    same(td.fft.fft(td.zeros((2, 0)), n=3), np.zeros((2, 3), np.complex64))
    assert np.isnan(mode(td.fft.fft)(td.asarray([np.inf, -np.inf, 3e38, np.nan]))).all()


@pytest.mark.parametrize("n", [1, 2, 7, 8])
def test_frequencies_and_shifts(n):
    for name in ("fftfreq", "rfftfreq"):
        expected = getattr(np.fft, name)(n, 0.3)
        agree(getattr(td.fft, name)(n, d=0.3, dtype=td.float64, device=td.cpu), expected)
        agree(getattr(td.fft, name)(n, d=0.3), expected.astype(np.float32), 1e-7)
    x = normal(3, n)
    same(td.fft.fftshift(x, axes=1), np.fft.fftshift(x, 1))
    same(td.fft.ifftshift(x, axes=[1, 0]), np.fft.ifftshift(x))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: td.fft.fft(x, n=-1), td.ShapeError, "at least 1"),
        (lambda x: td.fft.fft(x[:, :0]), td.ShapeError, "at least 1"),
        (lambda x: td.fft.irfft(x[:, :1]), td.ShapeError, "at least 1"),
        (lambda x: td.fft.fft(x, n=2.5), td.DTypeError, "integer"),
        (lambda x: td.fft.fft(x, axis=2), td.AxisError, "axis 2"),
        (lambda x: td.fft.fft(x, norm="unit"), ValueError, "ortho"),
        (lambda x: td.fft.fftn(x, s=(2,), axes=(0, 1)), td.ShapeError, "one length for each"),
        (lambda x: td.fft.fftn(x, axes=(0, -2)), td.AxisError, "twice"),
        (lambda x: td.fft.rfftn(x, axes=()), td.AxisError, "at least one axis"),
        (lambda x: td.fft.rfft(x * 1j), td.DTypeError, "real numbers"),
        (lambda x: td.fft.fftfreq(0), td.ShapeError, "at least 1"),
        (lambda x: td.fft.rfftfreq(4, dtype=td.int32), td.DTypeError, "floating"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=rf"{text}.*test_fft\.py"):
        call(td.ones((2, 4)))
