"""`stft` and `istft` against NumPy and PyTorch, and Whisper's front end as C and as ONNX."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal
from tests.support.native_programs import Built, missing_tools
from tests.support.onnx_runs import load, run

HANN = np.hanning(17)[:-1]
OPTIONS = [
    {},
    {"hop_length": 5, "window": HANN, "normalized": True},
    {"hop_length": 3, "win_length": 11, "window": np.hamming(11), "pad_mode": "constant", "onesided": False},
    {"hop_length": 16, "center": False},
    {"n_fft": 15, "win_length": 12, "pad_mode": "replicate"},
    {"n_fft": 9, "pad_mode": "circular"},
]


def by_numpy(x, n_fft, hop_length=None, win_length=None, window=None, center=True, pad_mode="reflect", **others):
    window = np.ones(win_length or n_fft) if window is None else window
    spare, mode = n_fft - len(window), {"replicate": "edge", "circular": "wrap"}.get(pad_mode, pad_mode)
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2 * center,) * 2], mode)
    frames = np.lib.stride_tricks.sliding_window_view(x, n_fft, -1)[..., :: hop_length or n_fft // 4, :]
    transform = np.fft.rfft if others.get("onesided", np.isrealobj(x)) else np.fft.fft
    tapered = frames * np.pad(window, (spare // 2, spare - spare // 2))
    return transform(tapered, norm="ortho" if others.get("normalized") else None).swapaxes(-1, -2)


def parts(z):
    return np.stack([np.real(z), np.imag(z)])


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_there_and_back(options):
    x, options = normal(2, 3, 64, dtype=np.float64), {"n_fft": 16, **options}
    spectra = td.fft.stft(x, **options)
    close(parts(spectra.numpy()), parts(by_numpy(x, **options)), 1e-14)
    options.pop("pad_mode", None)
    close(td.fft.istft(spectra, **options, length=64), x, 1e-14)


def test_complex_signals():
    z = normal(50) + 1j * normal(50, seed=1)
    spectra = td.fft.stft(z, 16, window=HANN)
    assert spectra.dtype is td.complex64
    close(parts(spectra.numpy()), parts(by_numpy(z, 16, window=HANN)))
    close(parts(td.fft.istft(spectra, 16, window=HANN, length=50, return_complex=True).numpy()), parts(z))


def test_one_trace_serves_any_number_of_samples():
    traces = []

    @td.jit(dynamic=True)
    def there_and_back(x):
        traces.append(x)
        return td.fft.istft(td.fft.stft(x, 16, window=HANN), 16, window=HANN, length=x.shape[0])

    for x in (normal(50), normal(301)):
        close(there_and_back(x), x)
    assert len(traces) == 1


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_against_pytorch(options):
    import torch

    x, ours = normal(3, 70, dtype=np.float64), {"n_fft": 16, **options}
    theirs = {key: torch.from_numpy(value) if key == "window" else value for key, value in ours.items()}
    spectra = torch.stft(signal := torch.tensor(x, requires_grad=True), **theirs, return_complex=True)
    close(parts(td.fft.stft(x, **ours).numpy()), parts(spectra.detach().numpy()), 1e-14)
    spectra.abs().sum().backward()
    close(td.grad(lambda x: abs(td.fft.stft(x, **ours)).sum())(x), signal.grad.numpy(), 1e-12)
    ours.pop("pad_mode", None), theirs.pop("pad_mode", None)
    noisy = spectra.detach() + torch.from_numpy(normal(*spectra.shape))
    for length in (None, 40) if "win_length" in options else (None, 40, 100):  # a short window leaves a gap
        close(td.fft.istft(noisy.numpy(), **ours, length=length), torch.istft(noisy, **theirs, length=length), 1e-12)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x, z: td.fft.stft(x, 64, center=False), td.ShapeError, "fills a frame of 64"),
        (lambda x, z: td.fft.stft(x[0], 8), td.ShapeError, "last axis"),
        (lambda x, z: td.fft.stft(x, 8, 0), td.ShapeError, "hop_length=0"),
        (lambda x, z: td.fft.stft(x, 8, win_length=9), td.ShapeError, "win_length=9"),
        (lambda x, z: td.fft.stft(x, 8, window=x), td.ShapeError, "win_length=8 values"),
        (lambda x, z: td.fft.stft(x, 8.5), td.DTypeError, "integer"),
        (lambda x, z: td.fft.stft(x, 8, pad_mode="mirror"), ValueError, "reflect"),
        (lambda x, z: td.fft.stft(x * 1j, 8, onesided=True), td.DTypeError, "real signal"),
        (lambda x, z: td.fft.istft(z.real, 8), td.DTypeError, "complex spectra"),
        (lambda x, z: td.fft.istft(z, 12), td.ShapeError, r"\(..., 7, frames\)"),
        (lambda x, z: td.fft.istft(z, 8, length=-1), td.ShapeError, "negative"),
        (lambda x, z: td.fft.istft(z, 8, return_complex=True), ValueError, "both sides"),
        (lambda x, z: td.fft.istft(z, 8, 9).numpy(), ValueError, "these miss 5"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=rf"(?s){text}.*test_short_time\.py"):
        call(td.ones(20), td.ones((5, 6), td.complex64))


FILTERS = np.maximum(0, 1 - abs(np.arange(201) - np.geomspace(2, 198, 80)[:, None]) / 3).astype(np.float32)


def log_mel(xp, stft, audio):
    power = abs(stft(audio, 400, 160, window=np.hanning(401)[:-1])[..., :-1]) ** 2
    logarithm = xp.log10(xp.maximum(FILTERS @ power, 1e-10))
    return (xp.maximum(logarithm, logarithm.max() - 8) + 4) / 4


@pytest.fixture(scope="module")
def front_end():
    function = td.jit(lambda audio: log_mel(td, td.fft.stft, audio), dynamic=True)
    clips = [normal(2, 4000), normal(3, 16_123)]
    return function.trace(clips[0]), [(x, log_mel(np, by_numpy, x.astype(np.float64))) for x in clips]


def test_whispers_front_end_in_onnx(front_end):
    program, cases = front_end
    session = load(program)
    for audio, expected in cases:
        close(run(session, audio)[0], expected)


@pytest.mark.parametrize("target", [None, "aarch64"])
def test_whispers_front_end_in_c(front_end, target, tmp_path):
    if missing := missing_tools(target):
        pytest.skip(f"needs {' and '.join(missing)}")
    program, cases = front_end
    built = Built(program, tmp_path, target)
    for audio, expected in cases:
        close(built.run([audio], [expected.astype(np.float32)], audio.shape).outputs[0], expected)


@pytest.mark.skipif(bool(missing_tools(None)), reason="needs a C compiler")
def test_any_length_and_kept_tables_in_c(tmp_path):
    function = td.jit(lambda x, y: [abs(td.fft.fft(x)), abs(td.fft.fft(y))])
    y = normal(509, dtype=np.float64)
    built = Built(function.trace(td.ShapeDtype(("n",), td.float64), y), tmp_path, None)
    for x in (normal(n, dtype=np.float64) for n in (1, 67, 360)):
        expected = [abs(np.fft.fft(x)), abs(np.fft.fft(y))]
        for actual, wanted in zip(built.run([x, y], expected, x.shape).outputs, expected, strict=True):
            close(actual, wanted, 1e-13)


@pytest.mark.parametrize("transform", [td.grad, lambda f: td.jit(td.grad(f))], ids=["lazy", "jit"])
def test_the_gradient_of_istft_refuses_gaps_too(transform):
    spectra, window = td.ones((9, 5), td.complex64), td.asarray(np.hanning(16))

    def total(scale, window):
        return td.fft.istft(spectra * scale, 16, window=window, center=False).sum()

    with pytest.raises(ValueError, match="these miss 2"):
        transform(total)(1.0, window).item()
    with pytest.raises(ValueError, match="these miss 2"):
        transform(lambda window: total(1.0, window))(window).numpy()
