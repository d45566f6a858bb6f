"""Reductions, pooling and sorting."""

from __future__ import annotations

import math
from functools import partial, reduce

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.rules.elementwise import combined
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule
from treadle.ir.dtypes import bool_, float64, int64, is_float, uint8
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Size, at_most, product
from treadle.primitives.reductions import Reduction, reduce_max, reduce_min, reduce_sum
from treadle.primitives.sorting import order
from treadle.primitives.windows import windows
from treadle.rewrites.selection import selection

#: The most terms to add in float32. The runtime may add them in one row, and the error grows with its length.
_SHORT_SUM = 256
#: The widest window that is pooled tap by tap.
_MAX_TAPS = 16


@rule(reduce_sum, reduce_max, reduce_min)
def _reduction(builder: Builder, node: Node, x: Tensor) -> Tensor:
    (source,), (axes,) = node.inputs, node.attrs
    if source.op is windows and axes == (source.attrs[0] + 1,) and _is_few(source.attrs[1]):
        return _pooled(builder, node, source)
    if node.op is reduce_sum and x.dtype is not bool_:
        return _sum(builder, node, x)
    name = "ReduceMin" if node.op is reduce_min else "ReduceMax"
    extreme = x.ordered().op(name, builder.sizes(axes)).unordered(x.dtype)
    if not is_float(x.dtype):
        return extreme
    # `ReduceMax` may skip NaN.
    has_nan = x.op("IsNaN", dtype=bool_).converted(uint8).op("ReduceMax", builder.sizes(axes))
    return has_nan.converted(bool_).select(math.nan, extreme)


def _is_few(taps: Size) -> bool:
    return isinstance(taps, int) and taps <= _MAX_TAPS


def _pooled(builder: Builder, node: Node, source: Node) -> Tensor:
    """Pool by combining a slice for each tap, so that the windows are never gathered."""
    assert isinstance(node.op, Reduction)
    x, (axis, size, step, dilation) = builder.values[source.inputs[0]], source.attrs
    taps = [x.along(axis, tap * dilation, source.shape[axis], step) for tap in range(size)]
    return reduce(partial(combined, node.op.combine), taps).reshape(node.shape)


def _sum(builder: Builder, node: Node, x: Tensor) -> Tensor:
    shape, (axes,) = node.inputs[0].shape, node.attrs
    if is_float(x.dtype):
        is_short = at_most(product(shape[axis] for axis in axes), _SHORT_SUM)
        return (x if is_short else x.converted(float64)).op("ReduceSum", builder.sizes(axes)).converted(x.dtype)
    total = x.carried()
    for axis in axes:  # `ReduceSum` would saturate, and round to 53 bits
        total = total.op("CumSum", builder.size(axis)).along(axis, shape[axis] - 1, 1)
    return total.converted(x.dtype)


@rule(order)
def _order(builder: Builder, node: Node, keys: Tensor) -> Tensor:
    """A stable argsort, as `TopK` is by its specification."""
    return builder.emit("TopK", [keys.converted(int64), builder.sizes(node.shape[-1:])], [int64, int64], largest=0)[1]


@rule(selection)
def _selection(builder: Builder, node: Node, keys: Tensor) -> list[Tensor]:
    k = builder.sizes(node.attrs)
    chosen = builder.emit("TopK", [keys.ordered().converted(int64), k], [int64, int64])[1]
    return builder.emit("TopK", [chosen, k], [int64, int64], largest=0)[:1]
