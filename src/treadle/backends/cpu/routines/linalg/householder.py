"""Householder's reflections in lanes, with LAPACK's signs, and the QR factorisation by them."""

from __future__ import annotations

from typing import NamedTuple

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.linalg.lanes import (
    Matrices,
    Position,
    conjugate,
    less_product,
    less_products,
    over,
    real,
    rough_size,
    scale_for_squares,
    times,
)


class Reflection(NamedTuple):
    """`I - weight * v @ adjoint(v)`, where `v` has 1 in the row `head`, and below that is a `column` of `a`."""

    a: Matrices
    head: Position
    column: Position
    weight: Value

    @classmethod
    def clearing(cls, a: Matrices, head: Position, column: Position) -> Reflection:
        """The one whose adjoint clears a column below its `head`. That is done, and `v` replaces the zeros."""
        lanes, first = a.lanes, a[head, column]
        below, squares = Variable(rough_size(first - real(first).cast(a.dtype))), lanes.variable(0)
        for i in lanes.steps(head + 1, a.rows):
            below.set(below.get() + rough_size(a[i, column]))
        scale, is_clear = scale_for_squares(below.get().at_least(rough_size(first))), below.get().eq(0)
        for i in lanes.steps(head, a.rows):
            for part in times(a[i, column], scale).parts:
                squares.set(part.apply("fmuladd", part, squares.get()))
        length = -squares.get().apply("sqrt").apply("copysign", real(first))
        gap = times(first, scale) - length.cast(a.dtype)
        a[head, column] = is_clear.select(first, (length / scale).cast(a.dtype))
        for i in lanes.steps(head + 1, a.rows):
            a[i, column] = is_clear.select(0, times(a[i, column], scale) / gap)
        return cls(a, head, column, is_clear.select(0, -over(gap, length)))

    def apply(self, x: Matrices, first: Position) -> None:
        """Reflect the columns of `x`, from the `first` on."""
        (a, head, column, weight), steps = self, x.lanes.steps
        for j in steps(first, x.columns):
            products = ((-conjugate(a[i, column]), x[i, j]) for i in steps(head + 1, a.rows))
            along = weight * less_products(x[head, j], products)
            x[head, j] -= along
            for i in steps(head + 1, a.rows):
                x[i, j] = less_product(x[i, j], a[i, column], along)


def qr(a: Matrices, columns: int) -> tuple[Matrices, Matrices]:
    lanes, count = a.lanes, min(a.rows, a.columns)
    weights, q = Matrices(lanes, 1, count, a.dtype), Matrices.identity(lanes, a.rows, columns, a.dtype)
    for c in lanes.steps(0, count):
        reflection = Reflection.clearing(a, c, c)
        weights[0, c] = reflection.weight
        reflection._replace(weight=conjugate(reflection.weight)).apply(a, c + 1)
    for step in lanes.steps(0, count):
        c = count - 1 - step
        Reflection(a, c, c, weights[0, c]).apply(q, c)
    return q, Matrices.of(lanes, columns, a.columns, a.dtype, lambda i, j: (lanes.f.word(i) > j).select(0, a[i, j]))
