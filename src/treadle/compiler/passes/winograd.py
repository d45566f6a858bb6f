"""Winograd's convolution for filters of 3x3 (Lavin and Gray, 2016), which takes up to four times fewer products.

A tile `d` of the input and a filter `g` give a tile of the result, `At @ ((G @ g @ G.T) * (Bt @ d @ Bt.T)) @ At.T`.
Summed over the channels, the elementwise product is a GEMM for each position in the tile. The matrices evaluate
polynomials at a few points, and interpolate. docs/numerics.md gives the error.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.gemm_operands import narrow_source
from treadle.compiler.passes.layouts import to_nchw, to_nhwc
from treadle.compiler.routines.microkernels import MR
from treadle.compiler.routines.winograd import Matrix, Tiling, transform_tiles
from treadle.ir.dtypes import is_float
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.shapes.sizes import Shape, Size, hint, product, same, same_shape
from treadle.primitives.convolution import Geometry, conv
from treadle.primitives.matmul import matmul, transposed
from treadle.primitives.views import broadcast, transpose

#: The finite points for each side of a result's tile. Opposite points share their arithmetic, and these pairs, whose
#: product is near 1, round much better than 1 and 2. All their powers are exact.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
#: In multiply-adds: the time to bring a weight from memory, and to transform an element.
_WEIGHT_COST, _TRANSFORM_COST = 24, 16


class _Matrices(NamedTuple):
    at: NDArray
    g: NDArray
    bt: NDArray


def forward(backend: Capabilities, x: Node, w: Node, geometry: Geometry) -> Node | None:
    images, filters, *space = conv.infer([x, w], *geometry)[0]
    if not (side := _best_side(backend, x, w.shape, tuple(space), geometry)):
        return None
    (at, g, bt), counts = _matrices(side), _counts(tuple(space), side)
    block = _block(backend.machine, x, filters, len(bt) ** 2, images * product(counts))
    planes = _to_planes(x, bt, side, counts, geometry, block)
    weights = transform_tiles.bind([transpose(w, [1, 2, 3, 0])], *Tiling(_plain(g), 3, (1, 1), (0, 0), w.shape[1]))
    products = matmul(planes, broadcast(weights, (planes.shape[0], *weights.shape[1:])))
    tiling = Tiling(_plain(at), side, counts, (0, 0), block, (images, *space, filters))
    return to_nchw(transform_tiles.bind([products], *tiling))


def gradient(backend: Capabilities, x: Node, y: Node, geometry: Geometry, taps: Shape) -> Node | None:
    """The transpose of `forward`, as a function of the filters."""
    (images, filters, *space), inputs = y.shape, x.shape[1]
    if not (side := _best_side(backend, x, (filters, inputs, *taps), tuple(space), geometry)):
        return None
    (at, g, bt), counts = _matrices(side), _counts(tuple(space), side)
    block = _odd(images * product(counts))
    planes = _to_planes(x, bt, side, counts, geometry, block)
    cotangents = _to_planes(y, at.T, side, counts, geometry.plain((1, 1)), block)
    tiling = Tiling(_plain(g.T), 3, (1, 1), (0, 0), inputs, (inputs, 3, 3, filters))
    return transpose(transform_tiles.bind([matmul(transposed(planes), cotangents)], *tiling), [3, 0, 1, 2])


def _best_side(backend: Capabilities, x: Node, filters: Shape, space: Shape, geometry: Geometry) -> int | None:
    """The side of the tiles that would be fastest, or None if a plain GEMM would."""
    is_plain = geometry.strides == geometry.dilations == (1, 1) and same(geometry.groups, 1)
    if not (
        geometry.is_relaxed and is_plain and same_shape(filters[2:], (3, 3)) and transform_tiles in backend.routines
    ):
        return None
    if not is_float(x.dtype) or narrow_source(x) is not x or 0 in (*x.shape, *filters):
        return None
    images, (outputs, inputs) = hint(x.shape[0]), map(hint, filters[:2])

    def cost(side: int | None) -> int:
        if side is None:
            return 9 * inputs * outputs * (images * hint(product(space)) + _WEIGHT_COST)
        tiles = images * hint(product(_counts(space, side)))
        return (side + 2) ** 2 * (
            inputs * outputs * (tiles + _WEIGHT_COST) + _TRANSFORM_COST * tiles * (inputs + outputs)
        )

    return min([None, *_POINTS], key=cost)


def _block(machine: Machine, x: Node, filters: Size, positions: int, tiles: Size) -> Size:
    """The tiles in a block, whose planes stay in the cache from one transform to the other. All, if that is too few."""
    row_bytes = positions * x.dtype.itemsize * max(hint(x.shape[1]), hint(filters))
    block = min(3 * machine.l2_bytes // 4 // row_bytes, hint(tiles) // machine.enough_rows, 6 * MR) // MR * MR
    return block if block >= MR * (2 if row_bytes * hint(x.shape[1]) <= machine.l2_bytes else 4) else _odd(tiles)


def _odd(tiles: Size) -> Size:
    """One more than a round number of tiles, lest the planes all fall in the same cache sets."""
    return tiles + (isinstance(tiles, int) and tiles % 64 == 0)


def _counts(space: Shape, side: int) -> Shape:
    return tuple([(size + side - 1) // side for size in space])


def _to_planes(x: Node, matrix: NDArray, side: int, counts: Shape, geometry: Geometry, block: Size) -> Node:
    before = tuple([low for low, _ in geometry.padding])
    return transform_tiles.bind([to_nhwc(x)], *Tiling(_plain(matrix), side, counts, before, block))


@cache
def _matrices(side: int) -> _Matrices:
    """The Toom-Cook matrices. The last point is infinity, at which a polynomial's value is its leading coefficient."""
    points = np.array(_POINTS[side])
    others = [np.delete(points, number) for number in range(len(points))]

    def evaluation(terms: int) -> NDArray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(np.prod(point - rest) for point, rest in zip(points, others)), 1])
    interpolation = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    return _Matrices(evaluation(side).T, evaluation(3) / scales[:, None], np.array(interpolation))


def _plain(matrix: NDArray) -> Matrix:
    return tuple(map(tuple, matrix.tolist()))
