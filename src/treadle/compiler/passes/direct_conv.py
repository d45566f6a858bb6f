"""Recording a convolution, or the gradient of its filters, as the direct routine, if that suits it."""

from __future__ import annotations

from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.gemm_operands import narrow_source
from treadle.compiler.passes.layouts import is_nhwc, to_nchw, to_nhwc
from treadle.compiler.routines.direct_conv import Stencil, direct_conv
from treadle.ir.dtypes import float32, is_float, is_narrow
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, hint, product, same
from treadle.primitives.convolution import Geometry, conv
from treadle.primitives.indexing import concatenate
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.views import move_axis, reshape, slice_

#: The taps along a tile are unrolled, and so is the loading of a strided vector.
_MAX_TAPS, _MAX_STRIDE = 32, 4
#: A tile's columns are counted in 32 bits.
_MAX_DILATION = 1 << 24
#: A depthwise convolution with up to this many filters for a channel is that many with one.
_MAX_MULTIPLIER = 4


def forward(backend: Capabilities, x: Node, w: Node, geometry: Geometry) -> Node | None:
    shape, groups = conv.infer([x, w], *geometry)[0], geometry.groups
    if not (attrs := _attributes(backend, x, w.shape, shape, geometry, is_nhwc(x), is_gradient=False)):
        return None
    stencil, multiplier, x = attrs[0], w.shape[0] // groups, _as_read(backend, x)
    if stencil.is_planar:
        return reshape(
            direct_conv.bind([in_groups(x, groups), reshape(w, (groups, multiplier, *w.shape[1:]))], *attrs), shape
        )
    filters = move_axis(reshape(w, (groups, multiplier, *stencil.taps)), 0, 3)
    each = (reshape(slice_.along(filters, 0, number, 1), filters.shape[1:]) for number in range(hint(multiplier)))
    results = [direct_conv.bind([_pixels(x), own], *attrs) for own in each]
    joined = concatenate([reshape(y, (*y.shape, 1)) for y in results], 4) if len(results) > 1 else results[0]
    return to_nchw(reshape(joined, (shape[0], *shape[2:], shape[1])))


def gradient(backend: Capabilities, x: Node, y: Node, geometry: Geometry, taps: Shape) -> Node | None:
    groups = geometry.groups
    shape = y.shape[1], x.shape[1] // groups, *taps
    if not (attrs := _attributes(backend, x, shape, y.shape, geometry, is_nhwc(x) or is_nhwc(y), is_gradient=True)):
        return None
    x, y = _as_read(backend, x), _as_read(backend, y)
    if attrs[0].is_planar:
        return reshape(
            reduce_sum(direct_conv.bind([in_groups(x, groups), in_groups(y, groups)], *attrs), [0, 2]), shape
        )
    total = reduce_sum(direct_conv.bind([_pixels(x), _pixels(y)], *attrs), [0, 1])
    return reshape(move_axis(total, 4, 0), shape)


def _as_read(backend: Capabilities, x: Node) -> Node:
    """Narrow floats are widened as they are read, if masked loads take them."""
    source = narrow_source(x)
    return source if backend.machine.masks_narrow and is_narrow(source.dtype) and x.dtype is float32 else x


def _attributes(
    backend: Capabilities,
    x: Node,
    filters: Shape,
    result: Shape,
    geometry: Geometry,
    has_channels_last: bool,
    is_gradient: bool,
) -> tuple[Any, ...] | None:
    """The node's attributes, if the routine would be faster than a GEMM. A line is an image of one row."""
    machine, rank = backend.machine, len(filters) - 2
    if direct_conv not in backend.routines or rank > 2 or not is_float(x.dtype) or 0 in (*x.shape, *filters):
        return None
    taps = [size for size in filters[2:] if isinstance(size, int) and size <= _MAX_TAPS]
    if len(taps) < rank or max(geometry.strides) > _MAX_STRIDE or max(geometry.dilations) > _MAX_DILATION:
        return None
    multiplier, enough = filters[0] // geometry.groups, 0.55 * machine.lanes(x.dtype)
    has_long_rows, most = rank == 2 and hint(result[-1]) >= enough, 1 if is_gradient else _MAX_MULTIPLIER
    is_depthwise = same(filters[1], 1) and isinstance(multiplier, int) and multiplier <= most
    if is_depthwise and hint(geometry.groups) >= enough and (has_channels_last or not has_long_rows):
        is_planar = False
    elif has_long_rows and hint(multiplier) < enough and not (has_channels_last and product(taps) == 1):
        is_planar = True
    else:
        return None

    def pair(sizes: Any, default: Any) -> tuple[Any, ...]:
        return (default, *sizes)[-2:]

    space, padding, axis = pair(result[2:], 1), pair(geometry.padding, (0, 0)), 0 if is_planar else 1
    tile = _tile(space[axis], 8 if machine.vector_registers >= 32 or taps[-1] <= 3 else 6)
    margin = max(0, *padding[axis]) if all(isinstance(size, int) for size in padding[axis]) else None
    stencil = Stencil(
        is_planar, is_gradient, pair(taps, 1), pair(geometry.strides, 1), pair(geometry.dilations, 1), tile, margin
    )
    # A band is long enough to repay its partial sums, and short enough to stay in the cache for each input and tap.
    band = tile * (machine.l1_budget // (8 * tile * hint(space[1])) + 1) if is_planar else 1
    band = machine.gemm_rows * 2 // hint(space[1]) + 1 if is_gradient and not is_planar else band
    return stencil, space, tuple(low for low, _ in padding), band


def _tile(length: Size, most: int) -> int:
    """The length of tile that covers an axis soonest. What is left over is done singly, at about half the speed."""
    if not isinstance(length, int):
        return most
    return min(range(1, most + 1), key=lambda tile: length // tile * (tile + 2) + 3 * (length % tile))


def in_groups(x: Node, groups: Size) -> Node:
    """Images with their channels as two axes: the groups, and the channels of each."""
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _pixels(x: Node) -> Node:
    return reshape(to_nhwc(x), (x.shape[0], *(1, *x.shape[2:])[-2:], x.shape[1]))
