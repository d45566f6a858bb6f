"""Fourier transforms and filter banks. A last axis holds the real parts, and perhaps the imaginary ones."""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.axes import positions
from treadle.importers.onnx.rules.registry import rule
from treadle.importers.onnx.values import Float, Int
from treadle.ir.dtypes import accumulator


def _signal(x: td.Array) -> td.Array:
    x = x.astype(accumulator(x.dtype))
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _parts(z: td.Array, like: td.Array) -> td.Array:
    return td.stack([z.real, z.imag], -1).astype(like.dtype)


@rule("DFT")
def _dft(
    x: td.Array, length: Int = None, axis: Int = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> td.Array:
    axis = ((1 if opset < 20 else -2) if axis is None else axis) % x.ndim
    if inverse and onesided:
        return td.fft.irfft(_signal(x), length, axis)[..., None].astype(x.dtype)
    return _parts((td.fft.ifft if inverse else td.fft.rfft if onesided else td.fft.fft)(_signal(x), length, axis), x)


@rule("STFT")
def _stft(x: td.Array, step: Int, window: td.Array | None = None, length: Int = None, *, onesided: int = 1) -> td.Array:
    signal = _signal(x if x.ndim == 3 else x[..., None])
    if length is None:
        length = x.shape[1] if window is None else window.shape[0]
    frames = signal[:, positions((x.shape[1] - length) // step + 1, 0, 2) * step + positions(length)]
    return _parts((td.fft.rfft if onesided else td.fft.fft)(frames if window is None else frames * window), x)


@rule("MelWeightMatrix")
def _mel_weights(
    bands: Int, length: Int, rate: Int, lowest: Float, highest: Float, *, output_datatype: Any = td.float32
) -> td.Array:
    """Triangles whose corners are bins of the spectrum, at equal steps of the mel scale."""
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    corners, bins = (length + 1) * 700 * np.expm1(mels) // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left).clip(1), (right - bins) / (right - peak).clip(1))
    return td.asarray(np.where(bins == peak, 1, slopes.clip(0))).astype(output_datatype)
