"""Fourier transforms. Complex operands and results go as their two parts."""

import numpy as np

from tests.support.op_table.row import both

SHAPE = (3, 6)


def parts(xp, z):
    return xp.stack([xp.real(z), xp.imag(z)])


def of_complex(name, finish=parts, **options):
    return both(lambda xp, x: finish(xp, getattr(xp.fft, name)(x[0] + 1j * x[1], **options)), (2, *SHAPE))


def of_real(name, **options):
    return both(lambda xp, x: parts(xp, getattr(xp.fft, name)(x, **options)), SHAPE)


def as_given(xp, x):
    return x


WINDOW = np.array([0.5, 1, 0.75, 0.25])


def frames_of(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (2, 2)], "reflect"), 4, -1)[:, ::2]


def overlapped(spectra):
    frames, signal, weight = np.fft.irfft(spectra, 4, 0).T * WINDOW, np.zeros(14), np.zeros(14)
    for number, frame in enumerate(frames):
        signal[2 * number : 2 * number + 4] += frame
        weight[2 * number : 2 * number + 4] += WINDOW**2
    return (signal / weight)[2:-2]


def short_time(xp, x):
    if xp is np:
        return parts(np, np.fft.rfft(frames_of(x) * WINDOW).swapaxes(1, 2))
    return parts(xp, xp.fft.stft(x, 4, 2, window=WINDOW))


def from_short_time(xp, x):
    z = x[0] + 1j * x[1]
    return overlapped(z) if xp is np else xp.fft.istft(z, 4, 2, window=WINDOW)


OPS = {
    "fft.stft": both(short_time, SHAPE),
    "fft.istft": both(from_short_time, (2, *SHAPE)),
    "fft.fft": of_complex("fft", n=4, axis=0),
    "fft.ifftn": of_complex("ifftn", norm="ortho"),
    "fft.rfft": of_real("rfft"),
    "fft.rfft2": of_real("rfft2", s=(4, 5), norm="forward"),
    "fft.ihfft": of_real("ihfft", axis=0),
    "fft.irfft": of_complex("irfft", as_given, n=7),
    "fft.irfftn": of_complex("irfftn", as_given, axes=(1, 0), norm="ortho"),
    "fft.hfft": of_complex("hfft", as_given),
    **{f"fft.{n}": both(lambda xp, x, n=n: getattr(xp.fft, n)(x), SHAPE) for n in ("fftshift", "ifftshift")},
}
