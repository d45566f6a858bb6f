"""Gathers and scatters. The indexed axes are merged into one, whose elements are called rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.rules.elementwise import combined
from treadle.export.onnx.rules.views import padded, window_positions
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule
from treadle.ir.dtypes import bool_, int32, int64, is_float
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, product, same
from treadle.primitives.arithmetic import maximum, minimum, mul
from treadle.primitives.elementwise import Elementwise, add
from treadle.primitives.indexing import Scatter, gather
from treadle.primitives.lookup import mark
from treadle.primitives.windows import overlap_add


def clamped(x: Tensor, low: Size, high: Size) -> Tensor:
    return x.op("Clip", x.builder.size(low), x.builder.size(high))


def _located(indices: Sequence[Tensor], shape: Shape) -> tuple[Tensor, Tensor]:
    """The row that each index is clamped to, and whether the index was in range."""
    nearest = [clamped(index, 0, size - 1) for index, size in zip(indices, shape)]
    rows = nearest[0]
    for index, size in zip(nearest[1:], shape[1:]):
        rows = rows * rows.builder.size(size) + index
    return rows, reduce(and_, map(Tensor.eq, indices, nearest))


@rule(gather)
def _gather(builder: Builder, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    shape, count = node.inputs[0].shape, len(indices)
    rows, is_inside = _located(indices, shape)
    found = (x.reshape([product(shape[:count]), *shape[count:]]) if count > 1 else x).op("Gather", rows)
    if not node.attrs[0]:
        return found
    rest = len(shape) - count
    return is_inside.reshape(node.shape[: len(node.shape) - rest] + (1,) * rest).select(found, 0)


@rule(Scatter)
def _scatter(builder: Builder, node: Node, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    assert isinstance(node.op, Scatter)
    (is_unique, is_padded), selected, rest = node.attrs, node.inputs[1].shape, node.shape[len(indices) :]
    height, width = product(node.shape[: len(indices)]), product(rest)
    count = product(selected[: len(selected) - len(rest)])
    rows, is_inside = _located(indices, node.shape)
    x, updates = x.reshape([height, width]), updates.reshape([count, width])
    if is_padded:  # what is out of range lands in a spare row
        x, rows = padded(x, (height, width), (0, 0), (height + 1, width)), is_inside.select(rows, builder.size(height))
    rows = rows.reshape([count, 1])
    if node.op.combine:
        x = _accumulated(node.op.combine, x, rows.expand([count, width]), updates)
    else:
        if not (is_unique or same(count, 1)):
            updates = updates.op("Gather", _winners(rows.reshape([count]), count, height + 1))
        x = x.op("ScatterND", rows, updates)
    return (x.along(0, 0, height) if is_padded else x).reshape(node.shape)


def _winners(rows: Tensor, count: Size, height: Size) -> Tensor:
    """For each update, the last that goes to its row. ONNX leaves the order of writes open, so all must write that."""
    numbers = rows.builder.iota(count)
    return rows.literal(0).expand([height]).op("ScatterElements", rows, numbers, reduction="max").op("Gather", rows)


def _accumulated(combine: Elementwise, x: Tensor, places: Tensor, updates: Tensor, axis: int = 0) -> Tensor:
    """A combining scatter, by `ScatterElements`, since the runtime's `ScatterND` lets threads race for a row."""

    def scattered(how: Elementwise, base: Tensor, values: Tensor) -> Tensor:
        return base.op("ScatterElements", places, values, axis=axis, reduction=how.name)

    if combine is mark:
        zeros = x.literal(0).op("Expand", x.op("Shape", dtype=int64))
        return combined(mark, x, scattered(add, zeros, abs(updates)))
    if x.dtype is bool_:
        combine = {add: maximum, mul: minimum}.get(combine, combine)
    if combine in (add, mul):
        return scattered(combine, x.carried(), updates.carried()).converted(x.dtype)
    extreme = scattered(combine, x.ordered(), updates.ordered()).unordered(x.dtype)
    if not is_float(x.dtype):
        return extreme
    has_nan = scattered(maximum, *(y.ne(y).converted(int32) for y in (x, updates)))
    return has_nan.converted(bool_).select(math.nan, extreme)


@rule(overlap_add)
def _overlap_add(builder: Builder, node: Node, x: Tensor) -> Tensor:
    shape, (axis, length, step, dilation) = node.inputs[0].shape, node.attrs
    before, (count, size), after = product(shape[:axis]), shape[axis : axis + 2], product(shape[axis + 2 :])
    flat = [before, count * size, after]
    places = window_positions(builder, count, size, step, dilation).reshape([count * size, 1]).expand(flat)
    zeros = x.literal(0).expand([before, length, after])
    return _accumulated(add, zeros, places, x.reshape(flat), axis=1).reshape(node.shape)
