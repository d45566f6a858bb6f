"""The code of Winograd's transforms: down the columns of a tile into a buffer, and then along its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.pointers import LINE_BYTES, Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.batches import batch_words, located
from treadle.backends.cpu.routines.registry import RoutineCode, read_sizes
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.routines.winograd import Matrix, Transform
from treadle.compiler.stages.counts import Measure, Number


class _Sizes(NamedTuple):
    block: Any
    images: Any
    height: Any
    width: Any
    channels: Any
    image_stride: Any
    row_stride: Any
    column_stride: Any
    tiles_down: Any
    tiles_across: Any
    top: Any
    left: Any


@dataclass(frozen=True)
class TransformCode(RoutineCode, routine=Transform):
    matrix: Matrix
    step: int
    writes_images: bool

    @classmethod
    def describe(
        cls, stage: Transform, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        tiling = stage.tiling
        strides = stage.accesses[not tiling.images].at.strides[2:5]
        sizes = _Sizes(*stage.extents[1:], *strides, *tiling.counts, *tiling.before)
        code = cls((stage.target.dtype,) * 2, tiling.matrix, tiling.step, bool(tiling.images))
        return code, [*map(measure, sizes), *batch_words(stage, measure)]

    def emit(self, entry: Entry) -> None:
        """A vector is a whole cache line, since the planes are far apart. Pixels outside the images are `spare`."""
        f, dtype, (size, words) = entry.f, self.dtypes[0], read_sizes(entry, _Sizes)
        (after, before), lanes = np.shape(self.matrix), LINE_BYTES // dtype.itemsize
        side = before if self.writes_images else after
        images, planes = located(entry, words, self.dtypes, f.constant(0))[:: 1 if self.writes_images else -1]
        spare, between = f.array(dtype, lanes), f.array(dtype, after * before * lanes)
        spare.store(f.constant(0, dtype).spread(lanes))

        def transform(c: Value, mask: Value | None) -> None:
            def pixel(i: Value | int, j: Value | int) -> Pointer:
                is_inside = (top + i).is_within(height) & (left + j).is_within(size.width)
                return (corner + (size.row_stride * i + size.column_stride * j + c)).where(is_inside, spare)

            def element(i: Value | int, j: Value | int) -> Pointer:
                return own + ((f.word(i) * side + j) * size.block * size.channels + c)

            source, target = (element, pixel) if self.writes_images else (pixel, element)
            with f.loop(0, before) as j:
                for i, x in enumerate(_applied(self.matrix, [source(i, j).load(lanes, mask) for i in range(before)])):
                    (between + (j + i * before) * lanes).store(x)
            with f.loop(0, after) as row:
                line = [(between + (row * before + n) * lanes).load(lanes) for n in range(before)]
                for n, x in enumerate(_applied(self.matrix, line)):
                    target(row, n).store(x, mask)

        with f.loop(entry.begin, entry.end) as tile:
            own = planes + (tile // size.block * (side * side - 1) * size.block + tile) * size.channels
            strip, left = tile // size.tiles_across, tile % size.tiles_across * self.step - size.left
            image, top = strip // size.tiles_down, strip % size.tiles_down * self.step - size.top
            height = (image < size.images).select(size.height, 0)  # the last block may have tiles to spare
            corner = images + (image * size.image_stride + top * size.row_stride + left * size.column_stride)
            f.vectors(size.channels, lanes, transform)


def _applied(given: Matrix, values: list[Value]) -> list[Value]:
    """A matrix times a vector. The two rows or columns of opposite points are taken as their sum and difference."""
    matrix = np.array(given)
    for j in _opposites(matrix.T):
        values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
        matrix[:, j : j + 2] = matrix[:, j : j + 2] @ _HALVES
    rows = _opposites(matrix)
    for i in rows:
        matrix[i : i + 2] = _HALVES @ matrix[i : i + 2]
    results = [_combination(row, values) for row in matrix.tolist()]
    for i in rows:
        results[i : i + 2] = results[i] + results[i + 1], results[i] - results[i + 1]
    return results


_HALVES = np.array([[0.5, 0.5], [0.5, -0.5]])


def _opposites(rows: Any) -> list[int]:
    """The first of each pair of rows that differ only in some signs. The first point is 0, and the last is infinity."""
    is_points = len(rows) > rows.shape[1] or (len(rows) == rows.shape[1] and (abs(rows[1]) == abs(rows[2])).all())
    return list(range(1, len(rows) - 1, 2)) if is_points else []


def _combination(factors: list[float], values: list[Value]) -> Value:
    (factor, total), *others = sorted(((a, x) for a, x in zip(factors, values) if a), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in others:
        total = total + x if factor == 1 else x.apply("fmuladd", factor, total)
    return total
