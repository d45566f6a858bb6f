"""Matrix products, convolutions and Fourier transforms."""

from __future__ import annotations

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.fourier import dft
from treadle.export.onnx.rules.views import padded, window_positions
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule
from treadle.ir.dtypes import float32
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import product, simplest
from treadle.primitives.convolution import Geometry, conv
from treadle.primitives.matmul import matmul


@rule(matmul)
def _matmul(builder: Builder, node: Node, left: Tensor, right: Tensor) -> Tensor:
    return left.op("MatMul", right)


@rule(dft)
def _dft(builder: Builder, node: Node, x: Tensor) -> Tensor:
    """With three axes, every operator set transforms the middle one by default."""
    lines = x.reshape([product(node.shape[:-2]), *node.shape[-2:]])
    return lines.op("DFT", inverse=int(node.attrs[0])).reshape(node.shape)


@rule(conv)
def _conv(builder: Builder, node: Node, x: Tensor, w: Tensor) -> Tensor:
    strides, padding, dilations, groups, _ = Geometry(*node.attrs)
    if any(0 in operand.shape for operand in node.inputs):
        return x.literal(0).expand(node.shape)
    widths = [simplest(pair[side]) for side in (0, 1) for pair in padding]
    groups = simplest(groups)
    if x.dtype is not float32 or not isinstance(groups, int) or not 1 <= len(strides) <= 3:
        return _by_patches(builder, node, _with_margins(node, x), w)
    if not all(isinstance(width, int) for width in widths):
        x, widths = _with_margins(node, x), [0] * len(widths)
    return x.op("Conv", w, strides=strides, pads=widths, dilations=dilations, group=groups)


def _with_margins(node: Node, x: Tensor) -> Tensor:
    shape, widths = node.inputs[0].shape, ((0, 0), (0, 0), *Geometry(*node.attrs).padding)
    return padded(x, shape, [low for low, _ in widths], tuple([size + sum(pair) for size, pair in zip(shape, widths)]))


def _by_patches(builder: Builder, node: Node, x: Tensor, w: Tensor) -> Tensor:
    """A convolution as an im2col matrix product, for the cases that `Conv` does not take."""
    strides, _, dilations, groups, _ = Geometry(*node.attrs)
    (batch, _, *space), (outputs, inputs, *taps) = node.shape, node.inputs[1].shape
    for axis, geometry in enumerate(zip(space, taps, strides, dilations)):
        x = x.op("Gather", window_positions(builder, *geometry), axis=2 + 2 * axis)
    rank, depth = 2 + 2 * len(space), inputs * product(taps)
    patches = x.transpose([0, 1, *range(3, rank, 2), *range(2, rank, 2)]).reshape(
        [batch, groups, depth, product(space)]
    )
    filters = w.reshape([groups, outputs // groups, depth])
    return filters.carried().op("MatMul", patches.carried()).converted(x.dtype).reshape(node.shape)
