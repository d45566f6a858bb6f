"""Views, windows, and the arrays that are made from sizes alone."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule
from treadle.ir.dtypes import Number
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, same
from treadle.primitives.indexing import concatenate
from treadle.primitives.views import Identity, broadcast, empty, iota, pad, reshape, size_value, slice_, transpose
from treadle.primitives.windows import windows


def is_filled_with(node: Node, value: Number) -> bool:
    node = node.inputs[0] if node.op is broadcast else node
    return node.op is constant and node.attrs[0].value == value


def padded(x: Tensor, shape: Shape, starts: Sequence[Size], whole: Shape, fill: Tensor | None = None) -> Tensor:
    """`x`, of this `shape`, placed at `starts` in a larger array."""
    widths = [*starts, *(limit - start - size for limit, start, size in zip(whole, starts, shape))]
    if all(same(width, 0) for width in widths):
        return x
    return x.carried().op("Pad", x.builder.sizes(widths), None if fill is None else fill.carried()).converted(x.dtype)


def window_positions(builder: Builder, count: Size, size: Size, step: int, dilation: int) -> Tensor:
    """Where each element of each window is, as a matrix."""
    return (builder.iota(count) * step).reshape([count, 1]) + builder.iota(size) * dilation


@rule(Identity)
def _identity(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return x


@rule(reshape)
def _reshape(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return x.reshape(node.shape)


@rule(transpose)
def _transpose(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return x.transpose(*node.attrs)


@rule(broadcast)
def _broadcast(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return x.expand(node.shape)


@rule(slice_)
def _slice(builder: Builder, node: Node, x: Tensor) -> Tensor:
    for axis, (start, step, size) in enumerate(zip(*node.attrs)):
        if step != 1 or not same(size, node.inputs[0].shape[axis]):
            x = x.along(axis, start, size, step)
    return x


@rule(pad)
def _pad(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return padded(x, node.inputs[0].shape, *node.attrs)


@rule(concatenate)
def _concatenate(builder: Builder, node: Node, first: Tensor, *others: Tensor) -> Tensor:
    return first.op("Concat", *others, axis=node.attrs[0])


@rule(windows)
def _windows(builder: Builder, node: Node, x: Tensor) -> Tensor:
    axis, *geometry = node.attrs
    return x.op("Gather", window_positions(builder, node.shape[axis], *geometry), axis=axis)


@rule(iota)
def _iota(builder: Builder, node: Node) -> Tensor:
    return builder.iota(*node.attrs)


@rule(size_value)
def _size(builder: Builder, node: Node) -> Tensor:
    return builder.size(*node.attrs)


@rule(empty)
def _empty(builder: Builder, node: Node) -> Tensor:
    return builder.scalar(0, node.dtype).expand(node.shape)
