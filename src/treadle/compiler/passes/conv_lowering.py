"""The algorithms for convolution and for the gradient of its filters.

The general one is an im2col GEMM. Where that would leave most of each vector empty, as for a depthwise convolution, a
direct routine takes over (`direct_conv.py`), or else a sum. `winograd.py` has the algorithm of `opt_level=1`. With one
tap and the channels first, the filters multiply each image as it lies.

The GEMM and the sums read the images through views of their windows, which have the shape
`(images, groups, inputs, *(positions, taps) for each spatial axis)` and are never copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes import direct_conv, winograd
from treadle.compiler.passes.choosers import chooser
from treadle.compiler.passes.gemm_operands import narrow_source
from treadle.compiler.passes.layouts import is_nhwc, to_nchw, to_nhwc
from treadle.compiler.routines.gemm import mixed_matmul
from treadle.compiler.routines.microkernels import microkernel_for
from treadle.ir.dtypes import float32
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, hint, product, same
from treadle.primitives.arithmetic import mul
from treadle.primitives.convolution import Geometry, conv, filter_gradient, filter_gradient_as_conv, padded
from treadle.primitives.elementwise import cast
from treadle.primitives.matmul import multiply_matrices, transposed
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.views import broadcast, move_axis, reshape, transpose
from treadle.primitives.windows import windows

#: The length of a row that fills a vector.
_LONG_ROW = 16
#: A plane with this many elements fills the panels of a GEMM, but for a little of the last.
_LARGE_PLANE = 256
#: With this many channels, pairs of them are worth a last channel of zeros.
_ENOUGH_TO_PAD = 3


@chooser(conv)
def _choose(backend: Capabilities, inputs: Sequence[Node], *attrs: Any) -> Node:
    (x, w), geometry = inputs, Geometry(*attrs)
    if _mixes_planes(x, w.shape[2:], geometry):
        return _mixed_planes(x, w, geometry.groups)
    if found := direct_conv.forward(backend, x, w, geometry) or winograd.forward(backend, x, w, geometry):
        return found
    if same(geometry.groups, 1) or not same(w.shape[0], geometry.groups):
        return _in_pairs(backend, x, w, geometry) or _im2col_gemm(
            _windows_of(x, w.shape, geometry), w, by_pixel=is_nhwc(x)
        )
    has_long_rows = not is_nhwc(x) and geometry.strides[-1] == 1 and hint(x.shape[-1]) >= _LONG_ROW
    return (_depthwise_nchw if has_long_rows else _depthwise_nhwc)(_windows_of(x, w.shape, geometry), w)


@chooser(filter_gradient)
def _choose_gradient(backend: Capabilities, inputs: Sequence[Node], *attrs: Any) -> Node:
    (x, y), geometry, taps = inputs, Geometry(*attrs[:-1]), attrs[-1]
    is_compact = hint(y.shape[1]) <= hint(product(y.shape[2:]))  # then a gradient for each image is no larger than `x`
    if _mixes_planes(x, taps, geometry) and is_compact and not is_nhwc(y):
        by_image = multiply_matrices(_planes(y, geometry.groups), transposed(_planes(x, geometry.groups)))
        return reshape(reduce_sum(by_image, [0]), (y.shape[1], by_image.shape[-1], *taps))
    if found := direct_conv.gradient(backend, x, y, geometry, taps) or winograd.gradient(backend, x, y, geometry, taps):
        return found
    if mixed_matmul not in backend.routines or same(y.shape[1], geometry.groups):
        return filter_gradient_as_conv(x, y, geometry, taps)
    shape = y.shape[1], x.shape[1] // geometry.groups, *taps
    is_small = hint(product(shape[1:]) * geometry.groups) < backend.machine.gemm_rows < hint(product(y.shape[2:]))
    return _im2col_gradient(_windows_of(x, shape, geometry), y, shape, by_image=is_small)


def _mixes_planes(x: Node, taps: Shape, geometry: Geometry) -> bool:
    """Whether each plane of the result is a sum of whole planes of `x`, which lie in memory as a GEMM's rows do."""
    is_pointwise = all(same(size, 1) for size in (*taps, *geometry.strides)) and _is_unpadded(geometry)
    mixes = is_pointwise and not same(x.shape[1], geometry.groups)
    return mixes and not is_nhwc(x) and hint(product(x.shape[2:])) >= _LARGE_PLANE


def _is_unpadded(geometry: Geometry) -> bool:
    return all(same(width, 0) for pair in geometry.padding for width in pair)


def _planes(x: Node, groups: Size) -> Node:
    return direct_conv.in_groups(reshape(x, (*x.shape[:2], product(x.shape[2:]))), groups)


def _mixed_planes(x: Node, w: Node, groups: Size) -> Node:
    filters = reshape(w, (groups, w.shape[0] // groups, w.shape[1]))
    filters = broadcast(filters, (x.shape[0], *filters.shape))
    return reshape(multiply_matrices(filters, _planes(x, groups)), (x.shape[0], w.shape[0], *x.shape[2:]))


def _windows_of(x: Node, filters: Shape, geometry: Geometry, *, in_nhwc: bool = False) -> Node:
    pads_nhwc = in_nhwc or is_nhwc(x)
    x = to_nchw(padded(to_nhwc(x), (*geometry.padding, (0, 0)))) if pads_nhwc else padded(x, geometry.padding)
    x = reshape(x, (x.shape[0], geometry.groups, filters[1], *x.shape[2:]))
    for axis, window in enumerate(zip(filters[2:], geometry.strides, geometry.dilations)):
        x = windows(x, 3 + 2 * axis, *window)
    return x


def _window_axes(x: Node) -> tuple[range, range]:
    """The axes of the positions, and those of the taps."""
    return range(3, len(x.shape), 2), range(4, len(x.shape), 2)


def _im2col_gemm(x: Node, w: Node, *, by_pixel: bool, in_pairs: bool = False) -> Node:
    """A GEMM for each group, with a row for each position and a column for each filter. So the result is NHWC.

    Its inner axis takes the channels of one tap after another if it goes `by_pixel`, and otherwise the reverse.
    """
    (images, groups, *_), filters, space = x.shape, w.shape[0], x.shape[3::2]
    (positions, taps), depth = _window_axes(x), product(w.shape[1:])
    inner, w = ([*taps, 2], to_nhwc(w)) if by_pixel else ([2, *taps], w)
    patches = reshape(transpose(x, [1, 0, *positions, *inner]), (groups, images * product(space), depth))
    operands = patches, transposed(reshape(w, (groups, filters // groups, depth)))
    by_group = multiply_matrices(*(cast.to(z, float32) if in_pairs else z for z in operands))
    return to_nchw(reshape(move_axis(by_group, 0, 1), (images, *space, filters)))


def _in_pairs(backend: Capabilities, x: Node, w: Node, geometry: Geometry) -> Node | None:
    """The GEMM for narrow operands that a microkernel takes two at a time, which must be neighbouring channels."""
    if x.dtype is not float32 or mixed_matmul not in backend.routines:
        return None
    x, w, channels = narrow_source(x), narrow_source(w), w.shape[1]
    if microkernel_for(backend.machine, float32, x.dtype, w.dtype).depth == 1 or not isinstance(channels, int):
        return None
    has_taps = not same(product(w.shape[2:]), 1)
    if channels % 2:
        if not (has_taps and same(geometry.groups, 1) and channels >= _ENOUGH_TO_PAD):
            return None
        x, w = (to_nchw(padded(to_nhwc(z), ((0, 1),))) for z in (x, w))
    elif has_taps and not is_nhwc(x) and _is_unpadded(geometry):
        return None
    return _im2col_gemm(_windows_of(x, w.shape, geometry, in_nhwc=has_taps), w, by_pixel=True, in_pairs=True)


def _im2col_gradient(x: Node, y: Node, shape: Shape, *, by_image: bool) -> Node:
    """A GEMM for each group, whose inner axis is the positions. If it is too small to share, one for each image too."""
    (images, groups, inputs), (positions, taps) = x.shape[:3], _window_axes(x)
    parts, count = (images, product(y.shape[2:])) if by_image else (1, images * product(y.shape[2:]))
    patches = reshape(transpose(x, [1, 0, *positions, *taps, 2]), (groups, parts, count, product(shape[1:])))
    cotangents = move_axis(reshape(to_nhwc(y), (parts, count, groups, shape[0] // groups)), 2, 0)
    total = reduce_sum(multiply_matrices(transposed(patches), cotangents), [1])
    total = reshape(total, (groups, *shape[2:], inputs, shape[0] // groups))
    return reshape(transpose(total, [0, len(shape), len(shape) - 1, *range(1, len(shape) - 1)]), shape)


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
