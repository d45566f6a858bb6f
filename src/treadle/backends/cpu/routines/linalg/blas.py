"""What the blocked factorisations are made of: operations on vectors, a GEMM that subtracts, and a triangular solve."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.driver import Driver, Matrix, Product
from treadle.backends.cpu.routines.linalg.lanes import Lanes, less_products
from treadle.compiler.routines.microkernels import CacheBlocks, Microkernel
from treadle.ir.dtypes import float64

#: A triangle of up to this many rows is not worth dividing.
LEAF = 16
#: The vectors in flight at once, which hide the latency of a sum.
_INTERLEAVE = 4


class _Solve(NamedTuple):
    triangle: Any
    row_stride: Any
    column_stride: Any
    is_unit: Any
    x: Any
    x_stride: Any
    rows: Any
    columns: Any
    scratch: Any


def first_half(size: Value, unit: int) -> Value:
    """Where a recursion divides a size: about half way, at a multiple of a power of two that is less than the size."""
    return ((size >> 1) + (unit - 1)) & -unit


class Blas:
    """Emits operations on float64. Every matrix that is written has contiguous rows."""

    def __init__(self, module: Module, blocks: CacheBlocks) -> None:
        self.module, self.blocks, self.lanes = module, blocks, blocks.lanes(float64)

    def along(self, count: Value, body: Callable[[Value, int, Value | None], object]) -> None:
        """Call `body(position, lanes, mask)` for wide vectors of `count` elements, and then for narrow ones."""
        f, wide = count.function, _INTERLEAVE * self.lanes
        with f.loop(0, whole := count & -wide, wide) as at:
            body(at, wide, None)
        f.vectors(count - whole, self.lanes, lambda at, mask: body(whole + at, self.lanes, mask))

    def reduced(
        self,
        count: Value,
        step: Callable[[Value, Callable[[Pointer], Value]], Value],
        combine: Callable[[Value, Value], Value],
    ) -> Value:
        """Fold `step(total, load)` over vectors, from zero. `load` reads the vector's elements of an array."""
        zero = count.function.constant(0, float64)
        totals = {lanes: Variable(zero.spread(lanes)) for lanes in (_INTERLEAVE * self.lanes, self.lanes)}
        self.along(count, lambda at, n, mask: totals[n].set(step(totals[n].get(), lambda x: (x + at).load(n, mask))))
        wide, narrow = (total.get() for total in totals.values())
        return combine(wide.folded(combine, self.lanes), narrow).folded(combine)

    def dot(self, x: Pointer, y: Pointer, count: Value) -> Value:
        return self.reduced(count, lambda total, load: load(x).apply("fmuladd", load(y), total), Value.__add__)

    def largest(self, x: Pointer, count: Value) -> Value:
        """The largest magnitude. NaN is passed over."""
        return self.reduced(count, lambda total, load: total.at_least(abs(load(x))), Value.at_least)

    def subtract_rows(
        self, y: Pointer, weights: Matrix, x: Matrix, rows: Value | int, count: Value, divisor: Value | None = None
    ) -> None:
        """`y = (y - weights[0] @ x) / divisor`, for a row `y` of `count` elements and a few `rows` of `x`."""
        f = count.function

        def vector(at: Value, lanes: int, mask: Value | None) -> None:
            steps = Lanes(f, 1, is_unrolled=False).steps(0, rows)
            products = ((weights.at(0, k).start.load(), x.at(k, at).start.load(lanes, mask)) for k in steps)
            rest = less_products((y + at).load(lanes, mask), products)
            (y + at).store(rest if divisor is None else rest / divisor, mask)

        self.along(count, vector)

    def mapped(self, y: Pointer, x: Pointer, count: Value, function: Callable[[Value], Value]) -> None:
        """`y = function(x)`."""
        count.function.vectors(
            count, self.lanes, lambda at, mask: (y + at).store(function((x + at).load(self.lanes, mask)), mask)
        )

    @cached_property
    def _gemm(self) -> Function:
        return Driver(Microkernel(float64, float64), float64, float64, self.blocks, subtracts=True).emit(self.module)

    def subtract_product(self, c: Matrix, a: Matrix, b: Matrix, m: Value, n: Value, k: Value, scratch: Value) -> None:
        """`c -= a @ b`. The whole row decides the order of additions, so that it is the same for any share of one."""
        with m.function.when(n > 0):
            m.function.call(
                self._gemm, *Product(*c[:2], *a, *b, m, n, k, scratch, accumulates=1, all_columns=c.row_stride)
            )

    def solve(self, lower: Matrix, x: Matrix, rows: Value, columns: Value, scratch: Value, *, unit: Any) -> None:
        """`x = inverse(lower) @ x`. An upper triangle is given backwards, as are the rows of `x`."""
        rows.function.call(self._solver, *_Solve(*lower, unit, *x[:2], rows, columns, scratch))

    @cached_property
    def _solver(self) -> Function:
        f, p = self.module.helper("solve", _Solve)
        lower = Matrix(p.triangle.pointer(float64), p.row_stride, p.column_stride)
        x = Matrix(p.x.pointer(float64), p.x_stride, 1)
        with f.when(p.rows <= LEAF):
            self._substitute(lower, x, p)
            f.ret()
        half, is_upper = first_half(p.rows, LEAF // 2), p.x_stride < 0
        rest = p.rows - half
        f.call(f, *p._replace(rows=half))
        # GEMM packs faster in the order of memory, so an upper triangle's blocks are turned the right way up again.
        first, inner = is_upper.select(p.rows - 1, half), is_upper.select(half - 1, 0)
        c, b = (Matrix(x.at(row).start, abs(p.x_stride), 1) for row in (first, inner))
        a = Matrix(lower.at(first, inner).start, abs(p.row_stride), abs(p.column_stride))
        self.subtract_product(c, a, b, rest, p.columns, half, p.scratch)
        f.call(f, *p._replace(triangle=lower.at(half, half).start, x=x.at(half).start, rows=rest))
        return f

    def _substitute(self, lower: Matrix, x: Matrix, p: _Solve) -> None:
        """Forward substitution, on as many columns at a time as stay in L1."""
        f, width = p.rows.function, 4 * _INTERLEAVE * self.lanes
        with f.loop(0, p.columns, width) as column, f.loop(0, p.rows) as i:
            divisor = p.is_unit.ne(0).select(1, lower.at(i, i).start.load())
            count = (p.columns - column).at_most(width)
            self.subtract_rows(x.at(i, column).start, lower.at(i), x.at(0, column), i, count, divisor)
