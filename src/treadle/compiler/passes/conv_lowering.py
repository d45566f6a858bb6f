"""The algorithms for convolution: an im2col GEMM, and a direct sum where it is depthwise.

Both read the images through views of their windows, which have the shape
`(images, groups, inputs, *(positions, taps) for each spatial axis)` and are never copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.choosers import chooser
from treadle.compiler.passes.nhwc import is_nhwc, propagate_nhwc, to_nchw
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import hint, product
from treadle.primitives.arithmetic import mul
from treadle.primitives.convolution import Geometry, conv, padded
from treadle.primitives.matmul import multiply_matrices, transposed
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.views import move_axis, reshape, transpose
from treadle.primitives.windows import windows

#: The length of a row that fills a vector.
_LONG_ROW = 16


@chooser(conv)
def _choose(backend: Capabilities, inputs: Sequence[Node], *attrs: Any) -> Node:
    (x, w), geometry = inputs, Geometry(*attrs)
    x = propagate_nhwc(padded(x, geometry.padding))
    if not w.shape[0] == geometry.groups != 1:
        return _im2col_gemm(_windows_of(x, w, geometry), w)
    has_long_rows = not is_nhwc(x) and geometry.strides[-1] == 1 and hint(x.shape[-1]) >= _LONG_ROW
    return (_depthwise_nchw if has_long_rows else _depthwise_nhwc)(_windows_of(x, w, geometry), w)


def _windows_of(x: Node, w: Node, geometry: Geometry) -> Node:
    x = reshape(x, (x.shape[0], geometry.groups, w.shape[1], *x.shape[2:]))
    for axis, window in enumerate(zip(w.shape[2:], geometry.strides, geometry.dilations)):
        x = windows(x, 3 + 2 * axis, *window)
    return x


def _window_axes(x: Node) -> tuple[range, range]:
    """The axes of the positions, and those of the taps."""
    return range(3, len(x.shape), 2), range(4, len(x.shape), 2)


def _im2col_gemm(x: Node, w: Node) -> Node:
    """A GEMM for each group, with a row for each position and a column for each filter. So the result is NHWC."""
    (images, groups, *_), filters, space = x.shape, w.shape[0], x.shape[3::2]
    (positions, taps), depth = _window_axes(x), product(w.shape[1:])
    patches = reshape(transpose(x, [1, 0, *positions, 2, *taps]), (groups, images * product(space), depth))
    by_group = multiply_matrices(patches, transposed(reshape(w, (groups, filters // groups, depth))))
    return to_nchw(reshape(move_axis(by_group, 0, 1), (images, *space, filters)))


def _depthwise_nchw(x: Node, w: Node) -> Node:
    """A depthwise convolution (one filter a group), vectorised along the rows of the images."""
    positions, taps = _window_axes(x)
    rank = len(positions)
    terms = mul(transpose(x, [0, 1, *positions, 2, *taps]), reshape(w, (w.shape[0], *[1] * rank, *w.shape[1:])))
    return reshape(reduce_sum(terms, range(rank + 2, 2 * rank + 3)), (x.shape[0], w.shape[0], *x.shape[3::2]))


def _depthwise_nhwc(x: Node, w: Node) -> Node:
    """A depthwise convolution (one filter a group), vectorised across the channels."""
    positions, taps = _window_axes(x)
    rank = len(positions)
    terms = mul(transpose(x, [0, *positions, 2, *taps, 1]), move_axis(w, 0, rank + 1))
    return to_nchw(reshape(reduce_sum(terms, range(rank + 1, 2 * rank + 2)), (x.shape[0], *x.shape[3::2], w.shape[0])))
