"""Fourier transforms. Complex operands and results go as their two parts."""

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


OPS = {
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
