"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Callable

import treadle as td
from treadle import nn
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Ints


def _reduction(reduce: Callable[..., td.Array]) -> Callable[..., td.Array]:
    def function(x: td.Array, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> td.Array:
        return reduce(x, axes or (() if noop_with_empty_axes else None), keepdims=bool(keepdims)).astype(x.dtype)

    return function


rules({"ReduceSum": _reduction(td.sum), "ReduceMean": _reduction(td.mean)})
rules(
    {"Softmax": lambda x, *, axis=-1: nn.softmax(x, axis), "LogSoftmax": lambda x, *, axis=-1: nn.log_softmax(x, axis)}
)


@rule("treadle.Softmax")
def _old_softmax(x: td.Array, *, axis: int = 1) -> td.Array:
    """Before opset 13, it is over all the axes from this one on."""
    return nn.softmax(x.flatten(axis), -1).reshape(x.shape)
