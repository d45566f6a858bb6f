"""The steps of the blocked Cholesky, LU and QR factorisations. A panel is factored by halves, so as to use GEMM."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.driver import Matrix, fill
from treadle.backends.cpu.routines.linalg.blas import LEAF, Blas, first_half
from treadle.backends.cpu.routines.linalg.lanes import Lanes, less_products, scale_for_squares
from treadle.compiler.routines.factorization import BlockedLu
from treadle.ir.dtypes import float64, int64

#: Fewer reflections than this are applied by dot products.
_FEW_REFLECTIONS = 8


class Factorization(ABC):
    """Emits the steps for one matrix, each of which is given the numbers of blocks."""

    def __init__(
        self,
        blas: Blas,
        scratch: Value,
        block: Value,
        rows: Value,
        columns: Value,
        sizes: Sequence[Value],
        a: Pointer,
        *others: Pointer,
    ) -> None:
        """`sizes` are the elements in each of the `others`."""
        self.f, self.blas, self.scratch, self.block = a.function, blas, scratch, block
        self.a, self.rows, self.columns, self.sizes, self.others = Matrix(a, columns, 1), rows, columns, sizes, others
        self.blocks, self.panels = self.blocks_in(rows), self.blocks_in(rows.at_most(columns))

    def blocks_in(self, size: Value) -> Value:
        return (size + self.block - 1) // self.block

    def span(self, number: Value, size: Value | None = None) -> tuple[Value, Value]:
        """Where a block starts, and its length, within `size` or else within the rows."""
        start = number * self.block
        return start, ((self.rows if size is None else size) - start).at_most(self.block)

    @abstractmethod
    def factor(self, panel: Value) -> None: ...

    @abstractmethod
    def update(self, panel: Value, block: Value) -> None: ...

    @property
    def finishes(self) -> Value | int:
        """How many tasks follow the last panel."""
        return 0

    def finish(self, block: Value) -> None:  # noqa: B027
        """One of those tasks."""


class _Square(NamedTuple):
    a: Any
    stride: Any
    size: Any
    scratch: Any


class Cholesky(Factorization):
    """`a = u.T @ u`, by blocks of rows. A matrix that is not positive definite leaves 0 or NaN on the diagonal."""

    def factor(self, panel: Value) -> None:
        start, size = self.span(panel)
        corner = self.a.at(start, start)
        self.f.call(self._square(), *_Square(*corner[:2], size, self.scratch))
        self.blas.solve(corner.T, corner.at(0, size), size, self.columns - start - size, self.scratch, unit=0)

    def update(self, panel: Value, block: Value) -> None:
        """In two parts, which leave out the largest square below the diagonal."""
        (start, size), half = self.span(block), (self.block >> 1).at_most(self.span(block)[1])
        u, corner = self.a.at(panel * self.block, start), self.a.at(start, start)
        self.blas.subtract_product(corner, u.T, u, half, half, self.block, self.scratch)
        rest = self.columns - start - half
        self.blas.subtract_product(corner.at(0, half), u.T, u.at(0, half), size, rest, self.block, self.scratch)

    def _square(self) -> Function:
        blas, (f, p) = self.blas, self.blas.module.helper("cholesky", _Square)
        a = Matrix(p.a.pointer(float64), p.stride, 1)
        with f.when(p.size <= LEAF):
            with f.loop(0, p.size) as i:
                row, above = a.at(i, i).start, (a.at(k, i).start.load() for k in Lanes(f, 1, False).steps(0, i))
                row[0] = root = less_products(row[0], ((x, x) for x in above)).apply("sqrt")
                blas.subtract_rows(row + 1, a.T.at(i), a.at(0, i + 1), i, p.size - i - 1, root)
            f.ret()
        half = first_half(p.size, LEAF // 2)
        rest, beside = p.size - half, a.at(0, half)
        f.call(f, *p._replace(size=half))
        blas.solve(a.T, beside, half, rest, p.scratch, unit=0)
        blas.subtract_product(a.at(half, half), beside.T, beside, rest, rest, half, p.scratch)
        f.call(f, *p._replace(a=a.at(half, half).start, size=rest))
        return f


class _Columns(NamedTuple):
    """The columns from `first` to `end` of a square matrix, which the panel from `start` to `stop` acts on."""

    a: Any
    size: Any
    pivots: Any
    strip: Any
    scratch: Any
    start: Any
    stop: Any
    first: Any = 0
    end: Any = 0


class Lu(Factorization):
    """Elimination with partial pivoting, by blocks of columns. The others are the pivots, the order and the strip."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._swap = self._swapper()
        self._update = self._updater()

    def _columns(self, panel: Value, block: Value) -> _Columns:
        (start, width), (first, count), (pivots, _, strip) = self.span(panel), self.span(block), self.others
        return _Columns(
            self.a.start, self.rows, pivots, strip, self.scratch, start, start + width, first, first + count
        )

    def factor(self, panel: Value) -> None:
        (pivots, order, _), columns = self.others, self._columns(panel, panel)
        self.f.call(self._factorer(), *columns)
        with self.f.loop(columns.start, columns.stop) as row:
            other = pivots[row]
            order[row], order[other] = order[other], order[row]

    def update(self, panel: Value, block: Value) -> None:
        self.f.call(self._update, *self._columns(panel, block))

    @property
    def finishes(self) -> Value:
        return self.blocks - 1

    def finish(self, block: Value) -> None:
        """The swaps of later panels, which had to wait while other tasks read this one."""
        self.f.call(self._swap, *self._columns(block + 1, block)._replace(stop=self.rows))

    def _helper(self, name: str) -> tuple[Function, _Columns, Matrix]:
        f, p = self.blas.module.helper(name, _Columns)
        return f, p, Matrix(p.a.pointer(float64), p.size, 1)

    def _swapper(self) -> Function:
        (f, p, a), lanes = self._helper("swap"), self.blas.lanes
        with f.loop(p.start, p.stop) as row, f.when((other := p.pivots.pointer(int64)[row]).ne(row)):

            def exchange(at: Value, mask: Value | None) -> None:
                places = [a.at(each, p.first + at).start for each in (row, other)]
                for place, value in zip(places[::-1], [place.load(lanes, mask) for place in places]):
                    place.store(value, mask)

            f.vectors(p.end - p.first, lanes, exchange)
        return f

    def _updater(self) -> Function:
        f, p, a = self._helper("update")
        width, count, u = p.stop - p.start, p.end - p.first, a.at(p.start, p.first)
        f.call(self._swap, *p)
        self.blas.solve(a.at(p.start, p.start), u, width, count, p.scratch, unit=1)
        below = a.at(p.stop, p.first)
        self.blas.subtract_product(below, a.at(p.stop, p.start), u, p.size - p.stop, count, width, p.scratch)
        return f

    def _factorer(self) -> Function:
        f, p, a = self._helper("lu")
        with f.when(p.stop - p.start <= BlockedLu.STRIP):
            self._strip(f, p, a.at(p.start, p.start))
            f.ret()
        middle = p.start + first_half(p.stop - p.start, BlockedLu.STRIP)
        f.call(f, *p._replace(stop=middle))
        f.call(self._update, *p._replace(stop=middle, first=middle, end=p.stop))
        f.call(f, *p._replace(start=middle))
        f.call(self._swap, *p._replace(start=middle, first=p.start, end=middle))
        return f

    def _strip(self, f: Function, p: _Columns, a: Matrix) -> None:
        """A few columns, which are copied so that each is contiguous. Each is brought up to date as its turn comes."""
        blas, width, height = self.blas, p.stop - p.start, p.size - p.start
        strip, steps = Matrix(p.strip.pointer(float64), height, 1), Lanes(f, 1, is_unrolled=False).steps
        with f.loop(0, height) as i, f.loop(0, width) as j:
            strip.at(j, i).start.store(a.at(i, j).start.load())
        with f.loop(0, width) as j:
            column, count = strip.at(j).start, height - j
            with f.loop(1, j) as i:
                column[i] = less_products(column[i], ((strip.at(k, i).start.load(), column[k]) for k in steps(0, i)))
            blas.subtract_rows(column + j, strip.at(j), strip.at(0, j), j, count)
            chosen = j + self._position(column + j, count, blas.largest(column + j, count))
            p.pivots.pointer(int64)[p.start + j] = p.start + chosen
            with f.loop(0, width) as k:
                line = strip.at(k).start
                line[j], line[chosen] = line[chosen], line[j]
            with f.when((pivot := column[j]).ne(0)):
                blas.mapped(column + (j + 1), column + (j + 1), count - 1, lambda x: x / pivot)
        with f.loop(0, height) as i, f.loop(0, width) as j:
            a.at(i, j).start.store(strip.at(j, i).start.load())

    def _position(self, x: Pointer, count: Value, size: Value) -> Value:
        """Where the first element of this magnitude is, or 0 if all are NaN."""
        f, lanes, found = x.function, self.blas.lanes, Variable(count)

        def look(at: Value, mask: Value | None) -> None:
            with f.when((bits := abs((x + at).load(lanes, mask)).eq(size).bits()).ne(0)):
                found.set(found.get().at_most(at + bits.trailing_zeros()))

        f.vectors(count, lanes, look)
        return (found.get() < count).select(found.get(), 0)


class _Reflections(NamedTuple):
    """`c += (c @ x.T) @ z`, for `rows` of `c` and `count` of the others, which are all `length` long."""

    c: Any
    x: Any
    z: Any
    stride: Any
    rows: Any
    count: Any
    length: Any
    scratch: Any


class Qr(Factorization):
    """Householder's reflections, on the transpose, so that a block of columns is one of rows.

    The product of a panel's reflections is `I + y.T @ v`, in Bischof and Van Loan's WY form. The others are the
    transpose of Q, `v` and `y`.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.q, self.v, self.y = (Matrix(start, self.columns, 1) for start in self.others)
        self._reflect = self._reflector()

    def _reflections(self, panel: Value, c: Matrix, rows: Value, x: Matrix, z: Matrix) -> _Reflections:
        start, count = self.span(panel, self.rows.at_most(self.columns))
        corners = c.at(0, start).start, x.at(start, start).start, z.at(start, start).start
        return _Reflections(*corners, self.columns, rows, count, self.columns - start, self.scratch)

    def factor(self, panel: Value) -> None:
        start, rows = self.span(panel)
        own = self._reflections(panel, self.a.at(start), rows, self.y, self.v)
        self.f.call(self._factorer(), *own)
        self.f.call(self._reflect, *own._replace(c=own.c + own.count * self.columns, rows=rows - own.count))

    def update(self, panel: Value, block: Value) -> None:
        start, rows = self.span(block)
        self.f.call(self._reflect, *self._reflections(panel, self.a.at(start), rows, self.y, self.v))

    @property
    def finishes(self) -> Value:
        return self.blocks_in(self.sizes[0] // self.columns)

    def finish(self, block: Value) -> None:
        """Make a block of Q's columns, of which the last takes longest and so goes first."""
        block = self.finishes - 1 - block
        (start, rows), last = self.span(block, self.sizes[0] // self.columns), block.at_most(self.panels - 1)
        with self.f.loop(0, last + 1) as step:
            self.f.call(self._reflect, *self._reflections(last - step, self.q.at(start), rows, self.v, self.y))

    def _helper(self, name: str) -> tuple[Function, _Reflections, Matrix, Matrix, Matrix]:
        f, p = self.blas.module.helper(name, _Reflections)
        c, x, z = (Matrix(start.pointer(float64), p.stride, 1) for start in p[:3])
        return f, p, c, x, z

    def _reflector(self) -> Function:
        blas, (f, p, c, x, z) = self.blas, self._helper("reflect")
        w = Matrix((p.scratch + blas.blocks.scratch_bytes).pointer(float64), p.count, 1)
        with f.when(p.count < _FEW_REFLECTIONS):
            with f.loop(0, p.rows) as i:
                with f.loop(0, p.count) as k:
                    w.start[k] = -blas.dot(c.at(i).start, x.at(k).start, p.length)
                blas.subtract_rows(c.at(i).start, w, z, p.count, p.length)
            f.ret()
        fill(w, p.rows, p.count, blas.lanes)
        blas.subtract_product(w, c, x.T, p.rows, p.count, p.length, p.scratch)
        blas.subtract_product(c, w, z, p.rows, p.length, p.count, p.scratch)
        return f

    def _factorer(self) -> Function:
        f, p, a, y, v = self._helper("qr")
        with f.when(p.count.eq(1)):
            self._householder(a.start, y.start, v.start, p.length)
            f.ret()
        half = (p.count > _FEW_REFLECTIONS).select(first_half(p.count, _FEW_REFLECTIONS), p.count >> 1)
        first, rest = p._replace(count=half, rows=p.count - half), p.count - half
        f.call(f, *first)
        f.call(self._reflect, *first._replace(c=a.at(half).start))
        c, x, z = (each.at(half, half).start for each in (a, y, v))
        f.call(f, *p._replace(c=c, x=x, z=z, count=rest, length=p.length - half))
        f.call(self._reflect, *first._replace(c=y.at(half).start, x=p.z, z=p.x))
        return f

    def _householder(self, a: Pointer, y: Pointer, v: Pointer, count: Value) -> None:
        """The reflection that leaves only the first element. If the others are zeros, `v` and `y` stay zeros."""
        blas, head = self.blas, a[0]
        below = blas.reduced(count - 1, lambda total, load: total + abs(load(a + 1)), Value.__add__)
        with a.function.when(below.ne(0)):
            scale = scale_for_squares(below.at_least(abs(head)))
            blas.mapped(v, a, count, lambda x: x * scale)
            length = -blas.dot(v, v, count).apply("sqrt").apply("copysign", head)
            v[0] = gap = head * scale - length
            blas.mapped(y, v, count, lambda x: x / length)
            blas.mapped(v, v, count, lambda x: x / gap)
            a[0] = length / scale
