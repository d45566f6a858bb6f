"""Gathers and scatters."""

from __future__ import annotations

import treadle as td
from treadle import nn
from treadle.importers.common import Rounding
from treadle.importers.onnx.rules.registry import rule
from treadle.importers.onnx.values import Raw, as_array, is_known


@rule("Gather")
def _gather(x: td.Array | Rounding, indices: Raw, *, axis: int = 0) -> td.Array:
    if isinstance(x, Rounding):
        rows = as_array(indices)
        return nn.embedding(td.where(rows < 0, rows + x.weight.shape[0], rows), x.weight)
    index = indices.item() if is_known(indices) and indices.ndim == 0 else as_array(indices)
    return x[(*[slice(None)] * (axis % x.ndim), index)]
