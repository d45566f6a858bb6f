"""The code that solves triangular systems of any size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.routines.driver import Matrix
from treadle.backends.cpu.routines.linalg.blas import Blas
from treadle.backends.cpu.routines.registry import RoutineCode, read_sizes
from treadle.compiler.machine import Machine
from treadle.compiler.routines.factorization import InPlaceRoutine, Substitution, TriangularSolve
from treadle.compiler.routines.microkernels import CacheBlocks
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import float64


class _Sizes(NamedTuple):
    rows: Any
    columns: Any
    tasks: Any
    is_lower: Any
    is_unit: Any
    is_transposed: Any


@dataclass(frozen=True)
class _SolverCode(RoutineCode):
    blocks: CacheBlocks

    @classmethod
    def describe(
        cls, stage: InPlaceRoutine, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        tasks, *flags = stage.nodes[0].attrs
        code = cls((float64, float64), CacheBlocks.of(machine))
        return code, [*map(measure, (*stage.matrix, tasks)), *map(int, flags)]


@dataclass(frozen=True)
class TriangularCode(_SolverCode, routine=TriangularSolve):
    def emit(self, entry: Entry) -> None:
        """An upper triangle is a lower one that is read backwards."""
        f, blas, (xs, triangles) = entry.f, Blas(entry.f.module, self.blocks), self.pointers(entry)
        n, k, tasks, is_lower, is_unit, is_transposed = read_sizes(entry, _Sizes)[0]
        nr, direction, first = self.blocks.nr(float64), is_lower * 2 - 1, (n - 1) * (1 - is_lower)
        width = ((k + tasks - 1) // tasks + (nr - 1)) & -nr
        strides = is_transposed.ne(0).select(1, n), is_transposed.ne(0).select(n, 1)
        with f.loop(entry.begin, entry.end) as row:
            number, column = row // tasks, row % tasks * width
            lower = Matrix(triangles + (number * n * n + first * (n + 1)), *(step * direction for step in strides))
            x = Matrix(xs + ((number * n + first) * k + column), k * direction, 1)
            blas.solve(lower, x, n, (k - column).at_most(width), entry.scratch, unit=is_unit)


@dataclass(frozen=True)
class SubstitutionCode(_SolverCode, routine=Substitution):
    def emit(self, entry: Entry) -> None:
        """The triangle is read along its memory: by dot products with its rows, or by subtracting its columns."""
        f, blas, (xs, triangles) = entry.f, Blas(entry.f.module, self.blocks), self.pointers(entry)
        _, n, tasks, is_lower, is_unit, is_transposed = read_sizes(entry, _Sizes)[0]
        with f.loop(entry.begin, entry.end) as row, f.loop(0, n) as step:
            i, is_left = is_lower.ne(0).select(step, n - 1 - step), is_lower.ne(is_transposed)
            x, line = xs + row * n, triangles + (row // tasks * n + i) * n
            start, count, rest = is_left.select(0, i + 1), is_left.select(i, n - 1 - i), Variable(x[i])
            with f.when(is_transposed.eq(0)):
                rest.set(rest.get() - blas.dot(line + start, x + start, count))
            x[i] = rest.get() / is_unit.ne(0).select(1, line[i])
            with f.when(is_transposed.ne(0)):
                blas.subtract_rows(x + start, Matrix(x + i, 0, 0), Matrix(line + start, 0, 1), 1, count)
