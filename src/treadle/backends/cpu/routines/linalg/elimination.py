"""Cholesky's factorisation and Gaussian elimination in lanes, and what follows from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations, permutations
from operator import add, and_, mul

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.linalg.lanes import (
    EPSILON,
    Matrices,
    conjugate,
    less_product,
    less_products,
    magnitude,
    over,
    real,
    rough_size,
    times,
)
from treadle.ir.dtypes import float64, int64
from treadle.primitives.lapack import Triangle

#: A product of pivots that stays within this many powers of two from 1 has neither overflowed nor lost digits.
_SAFE_EXPONENT = 1000


def cholesky(a: Matrices) -> tuple[Matrices, Value]:
    lanes, failed = a.lanes, a.lanes.variable(False)
    for j in lanes.steps(0, a.rows):
        square = real(less_products(a[j, j], ((a[j, k], conjugate(a[j, k])) for k in lanes.steps(0, j))))
        failed.set(failed.get() | ~((square > 0) & (square < math.inf)))
        a[j, j] = root = square.apply("sqrt")
        for i in lanes.steps(j + 1, a.rows):
            rest = less_products(a[i, j], ((a[i, k], conjugate(a[j, k])) for k in lanes.steps(0, j)))
            a[i, j], a[j, i] = over(rest, root), lanes.constant(0)
    return a, failed.get()


def _eliminate(a: Matrices, others: Sequence[Matrices] = (), pivots: Matrices | None = None) -> Value:
    """Factor `a` in place with partial pivoting, and swap the rows of `others` alike. Gives -1 for odd swaps.

    Each column is brought up to date as its turn comes.
    """
    lanes, n, sign = a.lanes, a.rows, a.lanes.variable(1)
    for c in lanes.steps(0, n):
        for start, stop, is_above in (1, c, True), (c, n, False):
            for i in lanes.steps(start, stop):
                a[i, c] = less_products(a[i, c], ((a[i, k], a[k, c]) for k in lanes.steps(0, i if is_above else c)))
        best, chosen = Variable(rough_size(a[c, c])), Variable(lanes.f.word(c).spread(lanes.count))
        for i in lanes.steps(c + 1, n):
            is_larger = (size := rough_size(a[i, c])) > best.get()
            best.set(is_larger.select(size, best.get()))
            chosen.set(is_larger.select(i, chosen.get()))
        if pivots:
            pivots[0, c] = chosen.get()
        sign.set(chosen.get().eq(c).select(sign.get(), -sign.get()))
        for i in lanes.steps(c + 1, n):
            with lanes.if_any(is_chosen := chosen.get().eq(i)):
                for x in (a, *others):
                    for j in lanes.steps(0, x.columns):
                        x.swap(is_chosen, (c, j), (i, j))
        divisor = a[c, c].eq(0).select(1, a[c, c])  # below a pivot of zero there are only zeros
        for i in lanes.steps(c + 1, n):
            a[i, c] /= divisor
    return sign.get()


def lu(a: Matrices) -> tuple[Matrices, Matrices, Matrices]:
    """The factors, the row that each was swapped with, and where each came from."""
    lanes, n = a.lanes, a.rows
    pivots, order = Matrices(lanes, 1, n, int64), Matrices.of(lanes, n, 1, int64, lambda i, _: lanes.f.word(i))
    _eliminate(a, [order], pivots)
    return a, pivots, Matrices.of(lanes, 1, n, int64, lambda _, i: order[i, 0])


def triangular(a: Matrices, b: Matrices, triangle: Triangle) -> tuple[Matrices, Value]:
    lanes, n, failed = a.lanes, a.rows, a.lanes.variable(False)
    for step in lanes.steps(0, n):
        i = step if "lower" in triangle else n - 1 - step
        start, stop = (0, i) if "lower" in triangle else (i + 1, n)
        for j in lanes.steps(0, b.columns):
            rest = less_products(b[i, j], ((a[i, k], b[k, j]) for k in lanes.steps(start, stop)))
            b[i, j] = rest if "unit" in triangle else rest / a[i, i]
        if "unit" not in triangle:
            failed.set(failed.get() | a[i, i].eq(0))
    return b, failed.get()


def solve(a: Matrices, b: Matrices) -> tuple[Matrices, Value]:
    _eliminate(a, [b])
    triangular(a, b, "unit lower")
    return triangular(a, b, "upper")


def _polar_product(a: Matrices, sign: Value) -> tuple[Value, Value]:
    """The phase of `sign` times the diagonal's product, and the logarithm of its magnitude."""
    phase, logarithm = Variable(sign.cast(a.dtype)), a.lanes.variable(0)
    for i in a.lanes.steps(0, a.rows):
        size = magnitude(pivot := a[i, i])
        unit = over(pivot, size) if a.dtype is not float64 else size.literal(1).apply("copysign", pivot)
        phase.set(size.eq(0).select(0, phase.get() * unit))
        logarithm.set(logarithm.get() + size.apply("log"))
    return phase.get().eq(0).select(0, phase.get()), logarithm.get()


def slogdet(a: Matrices) -> tuple[Value, Value]:
    return _polar_product(a, _eliminate(a))


def _minor(a: Matrices, i: int, j: int) -> Value:
    """The determinant of two columns of the last two rows, by Kahan's method, in which no cancellation hurts."""
    (p, q), (r, s) = ((a[row, i], a[row, j]) for row in (a.rows - 2, a.rows - 1))
    rounded = q * r
    return p.fma(s, -rounded) + (-q).fma(r, rounded)


def det(a: Matrices) -> tuple[Value]:
    """With accurate minors, expanding along one row is backward stable. It needs no pivot and no division."""
    if a.dtype is not float64 or a.rows not in (2, 3):
        return (_product_of_pivots(a),)
    signed = [(1, (0, 1))] if a.rows == 2 else [(a[0, 0], (1, 2)), (a[0, 1], (2, 0)), (a[0, 2], (0, 1))]
    terms = [_minor(a, *columns) * factor for factor, columns in signed]
    total = Variable(reduce(add, terms))
    underflow = reduce(add, (abs(factor) for factor, _ in signed), 1) * 2.0**-_SAFE_EXPONENT
    is_safe = abs(total.get()) > reduce(add, map(abs, terms)) * (8 * EPSILON) + underflow
    with a.lanes.f.when((~is_safe).any(), rarely=True):  # it is singular, but perhaps for rounding, or out of range
        sizes = (abs(a[i, j]) for i in range(a.rows) for j in range(a.rows))
        is_zero = reduce(
            and_, (size.eq(0) | (size > 2.0 ** (-_SAFE_EXPONENT / 4)) for size in sizes), total.get().eq(0)
        )
        total.set(is_safe.select(total.get(), is_zero.select(0, _product_of_pivots(a))))
    return (total.get(),)


def _product_of_pivots(a: Matrices) -> Value:
    """The determinant, by way of logarithms if the product leaves the range on its way."""
    lanes, sign = a.lanes, _eliminate(a)
    total, is_safe = Variable(sign.cast(a.dtype)), lanes.variable(True)
    for i in lanes.steps(0, a.rows):
        size = rough_size(total.get())
        is_safe.set(is_safe.get() & (size > 2.0**-_SAFE_EXPONENT) & (size < 2.0**_SAFE_EXPONENT))
        total.set(total.get() * a[i, i])
    with lanes.f.when((~is_safe.get()).any(), rarely=True):
        phase, logarithm = _polar_product(a, sign)
        total.set(is_safe.get().select(total.get(), times(phase, logarithm.apply("exp"))))
    return total.get() + 0  # so that it is not -0.0


def cofactors(a: Matrices) -> tuple[Matrices]:
    """If elimination makes `u = m @ a`, the adjugate of `a` is that of `u` times `m`, but for its sign.

    The adjugate of a triangle is its inverse times its determinant, with every division cancelled.
    """
    lanes, n, dtype = a.lanes, a.rows, a.dtype
    m, row, result = Matrices.identity(lanes, n, n, dtype), Matrices(lanes, 1, n, dtype), Matrices(lanes, n, n, dtype)
    before = Variable(_eliminate(a, [m]).cast(dtype))
    triangular(a, m, "unit lower")
    for i in lanes.steps(0, n):
        row[0, i] = before.get()
        for j in lanes.steps(i + 1, n):
            total = Variable(lanes.constant(0, dtype))
            for k in lanes.steps(i, j):
                total.set(less_product(total.get() * a[k, k], row[0, k], a[k, j]))
            row[0, j] = total.get()
        for j in lanes.steps(0, n):
            total = Variable(row[0, i] * m[i, j])
            for k in lanes.steps(i + 1, n):
                total.set(total.get() * a[k, k] + row[0, k] * m[k, j])
            result[j, i] = total.get()
        before.set(before.get() * a[i, i])
    return (result,)


def cofactor_derivative(a: Matrices, *directions: Matrices) -> tuple[Matrices]:
    """By Leibniz's formula, where the result and each direction claim a row, and `a` gives the others."""
    lanes, n = a.lanes, a.rows
    result = Matrices.of(lanes, n, n, a.dtype, lambda i, j: lanes.constant(0))
    for columns in permutations(range(n)):
        is_odd = sum(left > right for left, right in combinations(columns, 2)) % 2
        for row, *claimed in permutations(range(n), len(directions) + 1):
            sources = dict(zip(claimed, directions))
            term = reduce(mul, (sources.get(i, a)[i, columns[i]] for i in range(n) if i != row))
            result[row, columns[row]] += -term if is_odd else term
    return (result,)
