"""A product in the terms of BLAS, whose matrices are column-major."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

from treadle.compiler.routines.gemm import Gemm
from treadle.compiler.schedule.costs import Value
from treadle.ir.dtypes import DType

#: The fewest multiply-adds that are worth a call.
_LARGE = 1 << 21


class Matrix(NamedTuple):
    is_transposed: bool
    leading: int
    batch_stride: int


class BlasCall(NamedTuple):
    """`batches` products of an `m` by `k` matrix and a `k` by `n` one, whose results follow each other."""

    dtype: DType
    m: int
    n: int
    k: int
    batches: int
    first: Matrix
    second: Matrix


def blas_call_for(stage: Gemm, value: Value) -> BlasCall | None:
    """The BLAS call for a GEMM, if there is one. BLAS is column-major, so it computes `right @ left`."""
    *batch, m, n, k = extents = list(map(value, stage.extents))
    result, left, right = (list(map(value, access.at.strides)) for access in stage.accesses[:3])
    if stage.left_loops or stage.shifts or stage.panel_stride is not None or math.prod(extents) < _LARGE:
        return None
    for outer, inner in pairwise(range(len(batch))):
        if any(strides[outer] != strides[inner] * batch[inner] for strides in (result, left, right)):
            return None
    first = _matrix((n, right[-2]), (k, right[-1]), right[-4] if batch else 0)
    second = _matrix((k, left[-1]), (m, left[-3]), left[-4] if batch else 0)
    if not (first and second) or max(m, n, k, math.prod(batch), first.leading, second.leading) >= 2**31:
        return None
    return BlasCall(stage.target.dtype, n, m, k, math.prod(batch), first, second)


def _matrix(rows: tuple[int, int], columns: tuple[int, int], batch_stride: int) -> Matrix | None:
    """An operand as a BLAS matrix, if its layout allows. `rows` and `columns` are each (extent, stride)."""
    for is_transposed, (extent, stride), (_, leading) in ((False, rows, columns), (True, columns, rows)):
        if stride == 1 and leading >= extent and batch_stride >= 0:
            return Matrix(is_transposed, leading, batch_stride)
    return None
