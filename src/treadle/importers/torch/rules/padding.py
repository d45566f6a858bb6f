"""Padding, and cutting images into patches."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import treadle as td
from treadle.importers.torch.rules.operands import Sizes, per_axis, pulled_back, scalar
from treadle.importers.torch.rules.registry import rule
from treadle.ir.shapes.sizes import larger


def _pad(mode: str, x: td.Array, padding: Sizes, value: Any = 0) -> td.Array:
    """The pairs of widths start from the last axis. A negative width cuts elements off."""
    pairs = [(0, 0)] * (x.ndim - len(padding) // 2) + list(zip(padding[::2], padding[1::2]))[::-1]
    if not pairs:
        return x
    options = {"constant_values": scalar(value, x.dtype)} if mode == "constant" else {}
    x = td.pad(x, [(larger(before, 0), larger(after, 0)) for before, after in pairs], mode, **options)
    return x[tuple(slice(larger(-before, 0), n - larger(-after, 0)) for (before, after), n in zip(pairs, x.shape))]


def _pad_backward(mode: str, grad: td.Array, x: td.Array, padding: Sizes) -> td.Array:
    return pulled_back(lambda x: _pad(mode, x, padding), grad, [x])[0]


rule("constant_pad_nd")(partial(_pad, "constant"))
for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    for _rank in (1, 2, 3):
        rule(f"{_name}_pad{_rank}d")(partial(_pad, _mode))
        rule(f"{_name}_pad{_rank}d_backward")(partial(_pad_backward, _mode))


def _patches(extents: Sizes, *geometry: Sizes) -> tuple[td.Array, td.Array]:
    """Indices into a padded image, which broadcast to (kernel height, kernel width, rows, columns)."""
    rows, columns = (
        td.arange(size)[:, None] * dilation + td.arange((n + 2 * pad - dilation * (size - 1) - 1) // step + 1) * step
        for n, size, dilation, pad, step in zip(extents, *(per_axis(sizes, 2) for sizes in geometry))
    )
    return rows[:, None, :, None], columns[:, None]


@rule("col2im", "result")
def _col2im(x: td.Array, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> td.Array:
    (height, width), (above, left) = per_axis(size, 2), per_axis(padding, 2)
    rows, columns = _patches((height, width), kernel, dilation, padding, stride)
    leading = (*x.shape[:-2], x.shape[-2] // math.prod(per_axis(kernel, 2)))
    patches = x.reshape(*leading, *td.broadcast_shapes(rows.shape, columns.shape))
    image = td.zeros((*leading, height + 2 * above, width + 2 * left), x.dtype).at[..., rows, columns].add(patches)
    return image[..., above : above + height, left : left + width]
