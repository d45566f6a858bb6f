"""Convolutions, against SciPy's correlation of one channel at a time."""

import numpy as np
import scipy.signal

from tests.support.op_table.row import Op
from treadle.nn import convolution


def stuffed(x, steps):
    """With zeros between neighbours along its last axes."""
    lead = x.shape[: x.ndim - len(steps)]
    out = np.zeros((*lead, *((n - 1) * s + 1 for n, s in zip(x.shape[len(lead) :], steps))), x.dtype)
    out[..., *(slice(None, None, s) for s in steps)] = x
    return out


def convolved(x, w, stride, padding, dilation, groups):
    x, w = np.split(np.pad(x, ((0, 0), (0, 0), *padding)), groups, 1), np.split(stuffed(w, dilation), groups)
    images = [
        [scipy.signal.correlate(group[n], f, "valid", "direct")[0] for group, fs in zip(x, w) for f in fs]
        for n in range(len(x[0]))
    ]
    return np.array(images)[..., *(slice(None, None, s) for s in stride)]


def transposed(x, w, stride, padding, dilation, groups, extra):
    x, w = np.split(stuffed(x, stride), groups, 1), np.split(stuffed(w, dilation), groups)
    images = [
        [sum(map(scipy.signal.convolve, group[n], f)) for group, fs in zip(x, w) for f in fs.swapaxes(0, 1)]
        for n in range(len(x[0]))
    ]
    full = np.pad(images, ((0, 0), (0, 0), *((0, e) for e in extra)))
    return full[..., *(slice(low, size - high) for size, (low, high) in zip(full.shape[2:], padding))]


def conv(x, w, *geometry):
    function = getattr(convolution, f"conv{len(x) - 2}d")
    return Op(lambda x, w: function(x, w, None, *geometry), lambda x, w: convolved(x, w, *geometry), (x, w))


def conv_transpose(x, w, stride, padding, dilation, groups, extra):
    function = getattr(convolution, f"conv_transpose{len(x) - 2}d")
    return Op(
        lambda x, w: function(x, w, None, stride, padding, extra, groups, dilation),
        lambda x, w: transposed(x, w, stride, padding, dilation, groups, extra),
        (x, w),
    )


OPS = {
    "conv1d": conv((2, 4, 11), (6, 2, 3), [2], [(0, 3)], [2], 2),
    "conv2d": conv((2, 3, 7, 6), (5, 3, 3, 2), (2, 1), [(1, 1), (3, 0)], (1, 2), 1),
    "conv2d, depthwise": conv((2, 3, 6, 5), (3, 1, 3, 3), (1, 2), [(1, 1), (1, 1)], (1, 1), 3),
    "conv3d": conv((1, 2, 4, 5, 3), (3, 2, 1, 2, 3), (2, 3, 1), [(0, 0), (0, 1), (1, 1)], (1, 1, 1), 1),
    "conv_transpose1d": conv_transpose((2, 4, 5), (4, 3, 3), [2], [(1, 2)], [2], 2, [1]),
    "conv_transpose2d": conv_transpose((2, 3, 4, 3), (3, 2, 4, 2), (2, 3), [(1, 1), (0, 0)], (1, 1), 1, (0, 2)),
}
