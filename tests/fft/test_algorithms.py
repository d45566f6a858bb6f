"""Each algorithm and each way of moving lines, against NumPy in extended precision."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.support.helpers import normal, on_threads, same

KINDS = ["fft", "ifft", "rfft", "irfft"]
#: Every radix, first and later, both sides of the largest, and lengths whose halves are odd or prime.
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 22, 30, 32, 49, 61, 64, 67, 128, 134, 143, 400, 1000]
needs_extended = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs a long double with more digits")


def operand(kind, shape, axis, dtype):
    """An operand for signals of this shape. Half a spectrum has imaginary parts at its ends, which must be ignored."""
    shape = list(shape)
    shape[axis] = shape[axis] // 2 + 1 if kind == "irfft" else shape[axis]
    x = normal(*shape, dtype=dtype)
    return x if kind == "rfft" else x + 1j * normal(*shape, dtype=dtype, seed=1)


def error(y, kind, x, *arguments):
    """The root-mean-square error, in units of the dtype's epsilon."""
    exact = getattr(np.fft, kind)(x.astype(np.result_type(x, np.longdouble)), *arguments)
    assert y.shape == exact.shape
    return np.linalg.norm((y - exact).ravel()) / np.linalg.norm(exact.ravel()) / np.finfo(y.dtype).eps


def check(shapes, axis, dtype, norm="backward"):
    cases = [(kind, operand(kind, shape, axis, dtype), shape[axis]) for shape in shapes for kind in KINDS]
    every = td.jit(lambda xs: [getattr(td.fft, kind)(x, n, axis, norm) for x, (kind, _, n) in zip(xs, cases)])
    for y, (kind, x, n) in zip(every([x for _, x, _ in cases]), cases):
        assert error(y.numpy(), kind, x, n, axis, norm) < 3, (kind, x.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("before", "after"), [(19, 1), (2, 19), (19, 2)], ids=["rows", "columns", "strided"])
def test_batches(before, after, dtype):
    check([(before, length, after) for length in LENGTHS], 1, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lone_lines(dtype):
    """Even and odd factors on either side of the four steps, a factor that is a large prime, and a prime."""
    check([(n,) for n in (1024, 33 * 35, 2 * 23 * 25, 31 * 64, 67 * 71, 67 * 32, 1009)], 0, dtype, "ortho")


@pytest.mark.parametrize("machine", MACHINES[2:], ids=lambda machine: str(machine.vector_bytes))
def test_other_machines(machine):
    """Here the passes go depth first, the twists are not kept, and the longer buffers overflow scratch memory."""
    with compiled_for(machine):
        check(
            [(35, 96, 1), (1, 75, 35), (35, 67, 1), (70, 600, 1), (2, 6000, 1), (1, 945, 2)], 1, np.float32, "forward"
        )


@needs_extended
@pytest.mark.parametrize("shape", [(16, 1024), (16, 1000), (16, 1009), (1, 1 << 16), (1, 10_007)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_error_is_near_numpys(kind, shape):
    """Its error in float64 is the measure for both dtypes, since it may compute float32 in float64."""
    single, double = (operand(kind, shape, 1, dtype) for dtype in (np.float32, np.float64))
    theirs = error(getattr(np.fft, kind)(double, shape[1]), kind, double, shape[1])
    for x in (single, double):
        assert error(getattr(td.fft, kind)(x, shape[1]).numpy(), kind, x, shape[1]) < 1.2 * theirs


@needs_extended
def test_twiddle_factors_are_right_to_the_last_place():
    """The spectrum of an impulse at 1 is the roots of unity. With a prime length, no arithmetic has rounded them."""
    for n in (3, 5, 7, 11, 37, 61):
        angles = 8 * np.arctan(np.longdouble(1)) * np.arange(n) / n
        roots = td.fft.fft(np.eye(n)[[1] * 16]).numpy()[0]
        for part, exact in ((roots.real, np.cos(angles)), (roots.imag, -np.sin(angles))):
            assert (abs(part - exact) <= np.spacing(abs(part))).all()


@pytest.mark.parametrize("machine", [None, MACHINES[2]], ids=["host", "tiny"])
def test_one_trace_serves_every_length(machine):
    traces = []

    @td.jit(dynamic=True)
    def spectra(x):
        traces.append(x)
        half = td.fft.rfft(x)
        return half, td.fft.irfft(half, x.shape[1]), td.fft.ifft(x, axis=0, norm="ortho")

    with compiled_for(machine):
        for shape in [(9, 20), (5, 21), (67, 134), (3, 1009), (2, 40_000)]:
            x = normal(*shape, dtype=np.float64)
            half, back, columns = map(np.asarray, spectra(x))
            assert error(half, "rfft", x) < 3 and error(columns, "ifft", x, None, 0, "ortho") < 3
            np.testing.assert_allclose(back, x, rtol=0, atol=1e-14)
    assert len(traces) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(11, 16), (11, 15), (11, 67), (2, 1024)], ids=str)
def test_a_bad_line_leaves_the_others(kind, shape):
    x, transform = operand(kind, shape, 1, np.float32), lambda x: getattr(td.fft, kind)(x, shape[1]).numpy()
    spoiled = x.copy()
    spoiled[0, 1:3] = np.nan, np.inf
    same(transform(spoiled)[1:], transform(x)[1:])
    assert not np.isfinite(transform(spoiled)[0]).all()


@pytest.mark.parametrize("shape", [(9, 16), (9, 67), (9, 134), (1, 1024), (1, 31 * 64), (1, 1009)], ids=str)
def test_the_ends_of_half_a_spectrum_are_real(shape):
    half, ends = td.fft.rfft(normal(*shape)).numpy().copy(), [0] if shape[1] % 2 else [0, -1]
    assert (half.imag[:, ends] == 0).all()
    signal = td.fft.irfft(half, shape[1]).numpy()
    half.imag[:, ends] = np.nan
    same(td.fft.irfft(half, shape[1]), signal)


def test_views_are_read_where_they_lie():
    x = operand("fft", (3, 20, 24), 0, np.float64)
    views = [lambda x, i: x[i], lambda x, i: x[:, ::-1, ::-2], lambda x, i: x[0].T, lambda x, i: x[1, ::-1, 3:].T]
    for view in views:
        for axis in (-1, -2):
            y = td.jit(lambda x, i, view=view, axis=axis: td.fft.fft(view(x, i), axis=axis))(x, np.array(2))
            assert error(y.numpy(), "fft", view(x, 2), None, axis) < 3


def test_threads_change_no_bit():
    xs, results = [normal(100, 360), normal(1, 50_000)], []
    for threads in (1, 3):
        with on_threads(threads):
            results.append([td.fft.rfft(x).numpy() for x in xs])
    for one, several in zip(*results):
        same(one, several)


def test_streams_may_make_a_plan_at_once():
    x, transform = normal(4001), td.jit(td.fft.rfft)

    def on_own_stream(_):
        with td.stream(td.new_stream(td.default_device())):
            return transform(x).numpy()

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(on_own_stream, range(4))
    assert error(first, "rfft", x) < 3
    for other in others:
        same(other, first)


@pytest.mark.parametrize("n", [24, 509])
def test_in_a_loop(n):
    x, damping = normal(n, dtype=np.float64), np.exp(-0.01 * np.arange(n // 2 + 1))
    smoothed = td.jit(lambda x: td.fori_loop(0, 5, lambda _, x: td.fft.irfft(td.fft.rfft(x) * damping, n), x))
    np.testing.assert_allclose(smoothed(x), np.fft.irfft(np.fft.rfft(x) * damping**5, n), rtol=0, atol=1e-14)


def test_a_prime_length_does_not_overflow_before_its_result():
    impulse = np.zeros(10007, np.float32)
    impulse[0] = 1e35
    np.testing.assert_allclose(td.fft.fft(impulse).numpy(), 1e35, rtol=1e-5)
