"""The short-time Fourier transform and its inverse, with PyTorch's arguments and layout."""

from __future__ import annotations

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.fft.transforms import fft, ifft, irfft, rfft
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size, require, smaller
from treadle.ops.arguments import ArrayLike, as_choice, as_size, sizes_of
from treadle.primitives import views
from treadle.primitives.checks import in_range
from treadle.primitives.effects import checked
from treadle.primitives.elementwise import cast
from treadle.primitives.windows import overlap_add, windows

#: PyTorch's names for the modes of `pad`.
_PAD_MODES = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}
#: Where the squares of the overlapping windows sum to less than this, the signal is lost.
_MIN_OVERLAP = 1e-11


def stft(
    x: ArrayLike,
    /,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Array:
    """The spectra of overlapping frames of the last axis, as `(..., frequencies, frames)`."""
    signal = _floating("stft", x)
    n_fft, hop, taper = _framing("stft", n_fft, hop_length, win_length, window, signal.dtype)
    mode = _PAD_MODES[as_choice("stft", "pad_mode", pad_mode, tuple(_PAD_MODES))]
    axis, margin = len(signal.shape) - 1, n_fft // 2 if center else 0
    if axis < 0 or not require(max(n_fft - 2 * margin, 1), sizes_of(signal)[-1]):
        raise ShapeError(f"stft needs a last axis that fills a frame of {n_fft}, but got {signal.shape}.{here()}")
    padded = ops.pad(wrap(signal), [(0, 0)] * axis + [(margin, margin)], mode)
    frames = wrap(windows(as_node(padded), axis, n_fft, hop))
    frames = frames if window is None and win_length is None else frames * taper
    is_complex = dtypes.is_complex(frames.dtype)
    if onesided and is_complex:
        raise DTypeError(f"stft needs a real signal and window for onesided=True, but got {frames.dtype}.{here()}")
    transform = fft if is_complex or not (onesided is None or onesided) else rfft
    return transform(frames.mT, axis=-2, norm="ortho" if normalized else "backward")


def istft(
    x: ArrayLike,
    /,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Array:
    """The signal whose `stft` is nearest to `x`, in the least-squares sense (Griffin and Lim, 1984)."""
    spectra = _floating("istft", x)
    if not dtypes.is_complex(spectra.dtype):
        raise DTypeError(f"istft needs complex spectra, but got {spectra.dtype}.{here()}")
    n_fft, hop, taper = _framing("istft", n_fft, hop_length, win_length, window, spectra.dtype)
    shape = sizes_of(spectra)
    is_half = len(shape) > 1 and shape[-2] != n_fft if onesided is None else onesided
    frequencies = n_fft // 2 + 1 if is_half else n_fft
    if len(shape) < 2 or shape[-2] != frequencies or not require(1, shape[-1]):
        raise ShapeError(f"istft needs (..., {frequencies}, frames) for n_fft={n_fft}, but got {shape}.{here()}")
    if is_half if return_complex else dtypes.is_complex(taper.dtype):
        raise ValueError(
            "istft needs return_complex=True for a complex window, and both sides of the spectrum for that, but got "
            f"a window of {taper.dtype}, {frequencies} frequencies and return_complex={return_complex}.{here()}"
        )
    frames = (ifft if return_complex else irfft)(wrap(spectra).mT, n_fft, norm="ortho" if normalized else "backward")
    whole, start = n_fft + hop * (shape[-1] - 1), n_fft // 2 if center else 0
    wanted: Size = whole - 2 * start if length is None else as_size("istft", length)
    if not require(0, wanted):
        raise ShapeError(f"istft needs a length that is not negative, but got {length}.{here()}")

    def overlapped(parts: Array) -> Array:
        axis = parts.ndim - 2
        total = overlap_add.bind([as_node(parts)], axis, whole, hop, 1)
        return wrap(views.slice_.along(total, axis, start, smaller(wanted, whole - start)))

    envelope = overlapped(wrap(views.broadcast(as_node(abs(taper) ** 2), (shape[-1], n_fft))))
    gaps = as_node((envelope < _MIN_OVERLAP).sum(dtype=dtypes.int64))
    token = in_range(gaps, 0, 0, "value", "istft needs windows that overlap to cover every sample, but these miss {}.")
    # The divisor carries the check, since every derivative needs it too.
    signal = as_node(overlapped(frames * ops.conj(taper)) / wrap(checked(as_node(envelope), token)))
    return wrap(views.pad(signal, (0,) * len(signal.shape), (*shape[:-2], wanted)))


def _floating(name: str, x: ArrayLike) -> Node:
    (node,) = promote(name, (x,), "f")
    return cast.to(node, dtypes.accumulator(node.dtype))


def _framing(
    name: str, n_fft: int, hop_length: int | None, win_length: int | None, window: ArrayLike | None, dtype: DType
) -> tuple[int, int, Array]:
    """The length of a frame, the hop, and the window in the middle of a frame of zeros."""
    size = int(as_size(name, n_fft))
    hop = size // 4 if hop_length is None else int(as_size(name, hop_length))
    width = size if win_length is None else int(as_size(name, win_length))
    if not (hop >= 1 and 1 <= width <= size):
        raise ShapeError(
            f"{name} needs hop_length >= 1 and 1 <= win_length <= n_fft, but got hop_length={hop}, "
            f"win_length={width} and n_fft={size}.{here()}"
        )
    taper = views.full((width,), 1, dtypes.real_dtype(dtype)) if window is None else as_node(window)
    if sizes_of(taper) != (width,):
        raise ShapeError(f"{name} needs a window of win_length={width} values, but got {taper.shape}.{here()}")
    taper = views.pad(views.reshape(taper, (width,)), [(size - width) // 2], (size,))
    in_precision = dtypes.complex_dtype if dtypes.is_complex(taper.dtype) else dtypes.real_dtype
    return size, hop, wrap(cast.to(taper, in_precision(dtype)))
