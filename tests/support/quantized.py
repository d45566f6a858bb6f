"""NumPy's account of quantised products, and weights with chosen codes."""

import numpy as np

import treadle as td
from treadle.ops.quantization import quantized_from
from treadle.primitives.quantized import Layout


def with_codes(codes, scales, bits):
    """From signed codes of (rows, length) and scales of (rows, groups), laid out as docs/quantization.md says."""
    (rows, length), count = codes.shape, 32 // bits
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28][:count], np.uint32)
    words = ((codes + 2 ** (bits - 1)).astype(np.uint32).reshape(rows, -1, count) << shifts).sum(-1, np.uint32)
    height = min(rows, 16)
    parts = [np.pad(x, ((0, -rows % height), (0, 0))).reshape(-1, height, x.shape[1]).mT for x in (words, scales)]
    return quantized_from(
        Layout(bits, length // scales.shape[1], (rows, length), td.float32), [*map(td.asarray, parts)]
    )


def random_weights(rows, length, bits, group_size=32):
    """Quantised weights in which every code appears, and their values."""
    rng = np.random.default_rng([rows, length, bits])
    codes = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, length))
    scales = (rng.standard_normal((rows, length // group_size)) / 2**bits).astype(np.float16)
    return with_codes(codes, scales, bits), codes * np.repeat(scales.astype(np.float64), group_size, 1)


def product(x, weights, group_size=32, activation_bits=None):
    x = np.asarray(x)
    if activation_bits:
        groups = x.reshape(*x.shape[:-1], x.shape[-1] // group_size, group_size)
        peaks = np.maximum(abs(groups).max(-1, keepdims=True), 1e-30)
        x = (np.rint(groups * (127 / peaks)) * (peaks.astype(np.float64) / 127)).reshape(x.shape)
    return x.astype(np.float64) @ np.asarray(weights, np.float64).mT
