"""Jacobi's eigenvalue method in lanes, which suits them since every matrix takes the same rotations in turn."""

from __future__ import annotations

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.linalg.lanes import (
    EPSILON,
    Matrices,
    Position,
    conjugate,
    less_product,
    magnitude,
    normalized,
    over,
    real,
    rough_size,
    times,
)
from treadle.ir.dtypes import float64

#: Jacobi's method converges quadratically, in well under a third of this many sweeps.
_MAX_SWEEPS = 60
#: A smaller element has too few digits to give a direction.
_NEGLIGIBLE = 2.0**-960


def eigvalsh(a: Matrices) -> tuple[Matrices, Value]:
    values, _, failed = eigh(a, with_vectors=False)
    return values, failed


def eigh(a: Matrices, with_vectors: bool = True) -> tuple[Matrices, Matrices, Value]:
    """Sweeps of rotations, each of which zeroes one pair. A lane that has converged is left as it is."""
    lanes, n, f = a.lanes, a.rows, a.lanes.f
    vectors = Matrices.identity(lanes, n * with_vectors, n, a.dtype)
    (scale, is_finite), moved, sweeps = normalized(a), lanes.variable(True), Variable(f.constant(0))
    with f.repeat(lambda: moved.get().any() & (sweeps.get() < _MAX_SWEEPS)):
        sweeps.set(sweeps.get() + 1)
        moved.set(False)
        for p in lanes.steps(0, n):
            for q in lanes.steps(p + 1, n):
                matters = rough_size(a[p, q]) > abs(real(a[p, p])).at_most(abs(real(a[q, q]))) * EPSILON + _NEGLIGIBLE
                with f.when((matters := matters & is_finite).any()):
                    moved.set(moved.get() | matters)
                    _rotate(a, vectors, p, q, matters)
    values = Matrices.of(lanes, 1, n, float64, lambda _, i: real(a[i, i]) / scale + 0)
    for p in lanes.steps(0, n):
        for q in lanes.steps(p + 1, n):
            with lanes.if_any(is_less := values[0, q] < values[0, p]):
                for x in (values, vectors):
                    for i in lanes.steps(0, x.rows):
                        x.swap(is_less, (i, p), (i, q))
    for i, j in lanes.grid(vectors.rows, n):
        vectors[i, j] += 0  # the sign of a zero would show how many sweeps the other lanes took
    return values, vectors, ~is_finite | moved.get()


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
