"""The eigenvectors of one real symmetric matrix: reduction to a tridiagonal one, and the implicit QL algorithm.

Each sign of a vector follows from choices along the way: which end to work from, how a rotation is signed, and how a
last 2x2 block is solved. All are made as LAPACK makes them, so the signs are NumPy's.
"""

from __future__ import annotations

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.linalg.householder import Reflection
from treadle.backends.cpu.routines.linalg.lanes import EPSILON, Matrices, less_product, normalized
from treadle.ir.dtypes import float64

#: An eigenvalue takes two or three steps as a rule.
_MAX_STEPS_EACH = 30
_TINY = 2.0**-1022


def symmetric_eigh(a: Matrices) -> tuple[Matrices, Matrices, Value]:
    lanes, n, f = a.lanes, a.rows, a.lanes.f
    (scale, is_finite), vectors = normalized(a), Matrices.identity(lanes, n, n, float64)
    for c in lanes.steps(0, n - 2):
        reflection = Reflection.clearing(a, c + 1, c)
        for x, first in (a, c + 1), (a.T, c + 1), (vectors.T, 1):
            reflection.apply(x, first)
    solver = _Tridiagonal(a, vectors)
    with f.when(is_finite):
        solver.diagonalize()
    values = Matrices.of(lanes, 1, n, float64, lambda _, i: a[i, i] / scale)
    with f.loop(0, n) as i:
        least = Variable(i)
        with f.loop(i + 1, n) as j:
            least.set((values[0, j] < values[0, least.get()]).select(j, least.get()))
        for x in (values, vectors):
            for row in lanes.steps(0, x.rows):
                x[row, i], x[row, least.get()] = x[row, least.get()], x[row, i]
    return values, vectors, ~is_finite | (solver.budget.get() <= 0)


class _Tridiagonal:
    """The diagonal of `a` and the one below it, which rotations make diagonal. They are applied to `vectors` too."""

    def __init__(self, a: Matrices, vectors: Matrices) -> None:
        self.f, self.a, self.vectors = a.lanes.f, a, vectors
        self.budget = Variable(self.f.constant(_MAX_STEPS_EACH * a.rows))

    @staticmethod
    def between(i: Value, j: Value) -> tuple[Value, Value]:
        """Where the element lies that couples two neighbours."""
        return i.at_least(j), i.at_most(j)

    def reach(self, start: Value, end: Value, direction: Value) -> Value:
        """How far a block goes toward `end`, before a coupling that is negligible. That is made zero."""
        a, f, at = self.a, self.f, Variable(start)

        def is_coupled() -> Value:
            i = at.get()
            j = i.eq(end).select(i, i + direction)
            coupling = a[self.between(i, j)]
            return i.ne(end) & (coupling * coupling > abs(a[i, i]) * EPSILON**2 * abs(a[j, j]) + _TINY)

        with f.repeat(is_coupled):
            at.set(at.get() + direction)
        with f.when(at.get().ne(end)):
            a[self.between(at.get(), at.get() + direction)] = f.constant(0, float64)
        return at.get()

    def diagonalize(self) -> None:
        """Each block gives up its eigenvalues at the end whose diagonal element is the smaller."""
        a, f, following = self.a, self.f, Variable(self.f.constant(0))
        with f.repeat(lambda: following.get() < a.rows):
            low = following.get()
            high = self.reach(low, f.constant(a.rows - 1), f.constant(1))
            following.set(high + 1)
            is_up = abs(a[high, high]) < abs(a[low, low])
            near, end, direction = (
                Variable(is_up.select(high, low)),
                is_up.select(low, high),
                1 - is_up.cast(low.dtype) * 2,
            )
            with f.repeat(lambda: ((end - near.get()) * direction > 0) & (self.budget.get() > 0)):
                first = near.get()
                last = self.reach(first, end, direction)
                length = (last - first) * direction
                with f.when(length.eq(1)):
                    self.solve_pair(first.at_most(last))
                f.either(length > 1, lambda: self.step(first, last, direction), lambda: near.set(last + direction))

    def rotate(self, i: Value, j: Value, cosine: Value, sine: Value) -> None:
        x = self.vectors
        for row in x.lanes.steps(0, x.rows):
            p, q = x[row, i], x[row, j]
            x[row, i], x[row, j] = less_product(cosine * p, -sine, q), less_product(cosine * q, sine, p)

    def step(self, first: Value, last: Value, direction: Value) -> None:
        """Chase a bulge from the last element to the first, with Wilkinson's shift."""
        a, f = self.a, self.f
        self.budget.set(self.budget.get() - 1)
        corner, coupling = a[first, first], a[self.between(first, first + direction)]
        ratio = (a[first + direction, first + direction] - corner) / (coupling * 2)
        shift = corner - coupling / (ratio + ratio.apply("hypot", 1).apply("copysign", ratio))
        lead = Variable(a[last, last] - shift)
        cosine, sine, moved = (Variable(f.constant(x, float64)) for x in (1, 1, 0))
        with f.loop(0, (last - first) * direction) as count:
            i = last - count * direction
            j = i - direction
            bulge, kept = (factor.get() * a[self.between(i, j)] for factor in (sine, cosine))
            length = lead.get().apply("hypot", bulge)
            length = (lead.get() < 0).select(-length, length)
            c, s = length.eq(0).select(1, lead.get() / length), length.eq(0).select(0, bulge / length)
            with f.when(count > 0):
                a[self.between(i, i + direction)] = length
            diagonal = a[i, i] - moved.get()
            mixed = (a[j, j] - diagonal) * s + c * kept * 2
            a[i, i] = diagonal + s * mixed
            for variable, value in (cosine, c), (sine, s), (moved, s * mixed), (lead, c * mixed - kept):
                variable.set(value)
            self.rotate(i, j, c, s)
        a[first, first] = corner - moved.get()
        a[self.between(first, first + direction)] = lead.get()

    def solve_pair(self, i: Value) -> None:
        """Diagonalise a 2x2 block, with the eigenvalue of the larger magnitude first."""
        a = self.a
        p, q, b = a[i, i], a[i + 1, i + 1], a[i + 1, i]
        total, difference = p + q, p - q
        spread = difference.apply("hypot", b * 2)
        larger = (total + (total < 0).select(-spread, spread)) * 0.5
        a[i, i], a[i + 1, i + 1], a[i + 1, i] = larger, p / larger * q - b / larger * b, b.literal(0)
        x, y = b * -2, difference + (difference < 0).select(-spread, spread)
        length = x.apply("hypot", y).apply("copysign", (abs(y) > abs(x)).select(y, x))
        x, y, is_other = x / length, y / length, (total < 0).eq(difference < 0)
        self.rotate(i, i + 1, is_other.select(-y, x), is_other.select(x, y))
