"""The decompositions by orthogonal transformations, in lanes: Householder's QR and Jacobi's eigenvalue method."""

from __future__ import annotations

import math

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.linalg.lanes import (
    Matrices,
    Position,
    conjugate,
    less_product,
    less_products,
    magnitude,
    over,
    real,
    rough_size,
    times,
)
from treadle.ir.dtypes import float64

#: Jacobi's method converges quadratically, in well under a third of this many sweeps.
_MAX_SWEEPS = 60
_EPSILON = 2.0**-53


def scale_for_squares(largest: Value) -> Value:
    """A power of two that keeps the squares of numbers up to this size from overflowing or losing digits."""
    return (largest > 2.0**400).select(2.0**-600, (largest < 2.0**-400).select(largest.literal(2.0**600), 1))


def qr(a: Matrices, columns: int) -> tuple[Matrices, Matrices]:
    """With LAPACK's signs. The vector of each reflection lies below the diagonal, without its leading 1."""
    lanes, m, n = a.lanes, a.rows, a.columns
    count = min(m, n)
    weights, q = Matrices(lanes, 1, count, a.dtype), Matrices.identity(lanes, m, columns, a.dtype)

    def reflect(x: Matrices, c: Position, first: Position, weight: Value) -> None:
        for j in lanes.steps(first, x.columns):
            along = weight * less_products(x[c, j], ((-conjugate(a[i, c]), x[i, j]) for i in lanes.steps(c + 1, m)))
            x[c, j] -= along
            for i in lanes.steps(c + 1, m):
                x[i, j] = less_product(x[i, j], a[i, c], along)

    for c in lanes.steps(0, count):
        head = a[c, c]
        below, squares = Variable(rough_size(head - real(head).cast(a.dtype))), lanes.variable(0)
        for i in lanes.steps(c + 1, m):
            below.set(below.get() + rough_size(a[i, c]) * 0.5)
        scale, is_done = scale_for_squares(below.get().at_least(rough_size(head))), below.get().eq(0)
        for i in lanes.steps(c, m):
            for part in times(a[i, c], scale).parts:
                squares.set(part.apply("fmuladd", part, squares.get()))
        length = -squares.get().apply("sqrt").apply("copysign", real(head))
        gap = times(head, scale) - length.cast(a.dtype)
        weights[0, c] = is_done.select(0, -over(gap, length))
        a[c, c] = is_done.select(head, (length / scale).cast(a.dtype))
        for i in lanes.steps(c + 1, m):
            a[i, c] = is_done.select(0, times(a[i, c], scale) / gap)
        reflect(a, c, c + 1, conjugate(weights[0, c]))
    for step in lanes.steps(0, count):
        reflect(q, count - 1 - step, count - 1 - step, weights[0, count - 1 - step])
    return q, Matrices.of(lanes, columns, n, a.dtype, lambda i, j: (lanes.f.word(i) > j).select(0, a[i, j]))


def eigvalsh(a: Matrices) -> tuple[Matrices, Value]:
    values, _, failed = eigh(a, with_vectors=False)
    return values, failed


def eigh(a: Matrices, with_vectors: bool = True) -> tuple[Matrices, Matrices, Value]:
    """Sweeps of rotations, each of which zeroes one pair. A lane that has converged is left as it is."""
    lanes, n, f = a.lanes, a.rows, a.lanes.f
    vectors = Matrices.identity(lanes, n * with_vectors, n, a.dtype)
    failed, moved, sweeps = lanes.variable(False), lanes.variable(True), Variable(f.constant(0))
    for i, j in lanes.grid(n, n):
        failed.set(failed.get() | ~(magnitude(a[i, j]) < math.inf))
    with f.repeat(lambda: moved.get().any() & (sweeps.get() < _MAX_SWEEPS)):
        sweeps.set(sweeps.get() + 1)
        moved.set(False)
        for p in lanes.steps(0, n):
            for q in lanes.steps(p + 1, n):
                matters = rough_size(a[p, q]) > abs(real(a[p, p])).at_most(abs(real(a[q, q]))) * _EPSILON
                with f.when((matters := matters & ~failed.get()).any()):
                    moved.set(moved.get() | matters)
                    _rotate(a, vectors, p, q, matters)
    values = Matrices.of(lanes, 1, n, float64, lambda _, i: real(a[i, i]) + 0)
    for p in lanes.steps(0, n):
        for q in lanes.steps(p + 1, n):
            with lanes.if_any(is_less := values[0, q] < values[0, p]):
                for x in (values, vectors):
                    for i in lanes.steps(0, x.rows):
                        x.swap(is_less, (i, p), (i, q))
    for i, j in lanes.grid(vectors.rows, n):
        vectors[i, j] += 0  # the sign of a zero would show how many sweeps the other lanes took
    return values, vectors, failed.get() | moved.get()


def _rotate(a: Matrices, vectors: Matrices, p: Position, q: Position, wanted: Value) -> None:
    lanes, first, second, between = a.lanes, real(a[p, p]), real(a[q, q]), a[p, q]
    size = between if a.dtype is float64 else magnitude(between)
    ratio = (second * 0.5 - first * 0.5) / size
    tangent = size.literal(1).apply("copysign", ratio) / (abs(ratio) + ratio.apply("fmuladd", ratio, 1).apply("sqrt"))
    tangent = wanted.select(tangent, 0)
    cosine = 1 / tangent.apply("fmuladd", tangent, 1).apply("sqrt")
    sine = tangent * cosine
    if a.dtype is not float64:
        sine = times(wanted.select(over(between, size), 0), sine)
    for x in (a, vectors):
        for i in lanes.steps(0, x.rows):
            left, right = x[i, p], x[i, q]
            x[i, p] = less_product(times(left, cosine), conjugate(sine), right)
            x[i, q] = less_product(times(right, cosine), -sine, left)
    for i in lanes.steps(0, a.rows):
        a[p, i], a[q, i] = conjugate(a[i, p]), conjugate(a[i, q])
    a[p, p], a[q, q] = first - tangent * size, second + tangent * size
    a[p, q] = remaining = wanted.select(0, between)
    a[q, p] = conjugate(remaining)
