"""Complex numbers and Fourier transforms in ONNX Runtime, against NumPy."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from tests.support.onnx_runs import exported, load, run


def complex_normal(*shape, dtype=np.float64, seed=0):
    return normal(*shape, dtype=dtype, seed=seed) + 1j * normal(*shape, dtype=dtype, seed=seed + 9)


def paired(x):
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def agree(function, *xs, tolerance=1e-14, session=None):
    session = session or load(td.jit(lambda *xs: function(td, *xs)).trace(*xs))
    for actual, wanted in zip(run(session, *map(paired, xs)), function(np, *xs), strict=True):
        close(actual, paired(np.asarray(wanted)), tolerance)


def test_arithmetic_views_and_sums():
    def function(xp, z, w, rows):
        return [
            (z * w - 2j) / (w + z.real) + xp.conj(-z) * xp.exp(w),
            abs(z) + xp.angle(w),
            xp.where(z.imag > 0, z, 1 + 2j),
            (z == z[0]) & (z != w) | z.astype(xp.bool),
            z.astype(xp.complex64).astype(xp.complex128) + rows[0].astype(xp.complex128),
            xp.pad(xp.concatenate([z.T[::-2], z.reshape(4, 3)]), 1),
            z.sum(0) + z.mean() + xp.cumsum(z, axis=1)[rows],
            z @ z.T,
        ]

    agree(function, complex_normal(3, 4), complex_normal(4, seed=1), np.array([2, 0, 2]))


def test_loops_branches_parameters_and_refs():
    rate, total = td.asarray(complex_normal(3)), td.Ref(td.zeros(3, td.complex128))

    def function(z):
        last, steps = td.scan(lambda carry, x: (carry * rate + x,) * 2, z[0], z)
        total[1] += last[0]
        return td.cond(z[0, 0].real > 0, lambda: steps, lambda: steps * 1j)

    session = load(td.jit(function).trace(z := complex_normal(2, 3)))
    for x in (z, -z):
        first = x[0] * rate.numpy() + x[0]
        steps = np.stack([first, first * rate.numpy() + x[1]])
        result, written = run(session, paired(x))
        close(result, paired(steps if x[0, 0].real > 0 else steps * 1j), 1e-14)
        close(written, paired(np.array([0, steps[1, 0], 0])), 1e-14)


def transforms(xp, z, n=None):
    return [
        xp.fft.fft(z, n, 0, "ortho"),
        xp.fft.ifft(z, n, 0, "forward"),
        xp.fft.rfft(z.real, n, 0, "forward"),
        xp.fft.irfft(z, n or z.shape[0], 0),
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("n", [1, 2, 15, 64, 400, 513, 1000])
def test_transforms_by_matrix_by_dft_and_by_convolution(n, dtype, tolerance):
    z = complex_normal(n, 3, dtype=dtype)
    for actual, wanted in zip(
        run(load(td.jit(lambda z: transforms(td, z)).trace(z)), paired(z)),
        transforms(np, z.astype(complex)),
        strict=True,
    ):
        assert actual.dtype == dtype and abs(actual - paired(wanted)).max() < tolerance * abs(wanted).max()


def test_one_model_serves_every_length():
    session = load(td.jit(lambda z: transforms(td, z)).trace(td.ShapeDtype(("n", "batch"), td.complex128)))
    for shape in [(1, 2), (8, 1), (9, 3), (100, 2)]:
        agree(transforms, complex_normal(*shape), tolerance=1e-13, session=session)


def test_division_and_magnitudes_do_not_overflow():
    same(exported(lambda x: abs(x * (3 + 4j) / (x * 1j)), np.float32([2.0**100]))[0], np.float32([5]))


def test_other_functions_of_complex_numbers_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"log of complex64.*test_onnx_complex\.py"):
        exported(lambda x: td.log(x + 1j).real, normal(3))
