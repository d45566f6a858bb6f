"""Matrix products and convolutions. An item is a tile of the result, whose operands pass through shared memory."""

from __future__ import annotations

from typing import NamedTuple

from treadle.backends.gpu.blas import BlasCall, blas_call_for
from treadle.backends.gpu.driver import Driver
from treadle.backends.gpu.routines.registry import RoutineWork
from treadle.backends.gpu.source import Source, c_type
from treadle.backends.gpu.terms import Pointer
from treadle.backends.gpu.work import Work
from treadle.compiler.routines.gemm import Gemm, Loops
from treadle.compiler.routines.microkernels import PANEL_BYTES
from treadle.compiler.schedule.costs import Value
from treadle.ir.dtypes import float32
from treadle.ir.shapes.sizes import Shape, Size, product, strides_of

#: A work-group is a square of this side, which is also the depth of one pass.
_SIDE = 16
#: From this many tiles of the larger size on, there are enough to go round.
_MANY_TILES = 256


class _Axis(NamedTuple):
    """The loops that make up the rows, the columns or the inner axis, and their strides in its two operands."""

    extents: Shape
    strides: tuple[Shape, Shape]

    @classmethod
    def of(cls, loops: Loops, other_stride: Size, value: Value) -> _Axis:
        """An axis from the first operand's loops, sorted to follow that operand's memory."""
        extents, strides = zip(*loops)
        rows = zip(extents, strides, (other_stride * weight for weight in strides_of(extents)))
        extents, own, other = zip(*sorted(rows, key=lambda row: -abs(value(row[1]))))
        return cls(extents, (own, other))

    def offset(self, source: Source, position: str, operand: int) -> str:
        return source.dot(source.digits(position, self.extents), self.strides[operand])


class GemmWork(RoutineWork, routine=Gemm):
    def __init__(self, stage: Gemm, value: Value) -> None:
        *batch, m, n, k = stage.extents
        result, left, right = (access.at.strides for access in stage.accesses[:3])
        rows, inner = stage.left_loops or (((m, left[-3]),), ((k, left[-1]),))
        columns: Loops = ((n, right[-2]),)
        if stage.panel_stride is not None:
            width = PANEL_BYTES // stage.target.dtype.itemsize
            columns = (n // width, stage.panel_stride), (width, right[-2])
        self.rows, self.columns = _Axis.of(rows, result[-3], value), _Axis.of(columns, result[-2], value)
        self.inner = _Axis.of(inner, right[-1], value)

        is_large = min(value(m), value(n)) >= 128 and value(product((*batch, m, n))) >= _MANY_TILES * 128**2
        #: A thread computes this many rows of this many columns.
        self.each = 8 if is_large and stage.target.dtype is float32 else 4
        self.side = _SIDE * self.each
        self.stage, self.tiles = stage, (*batch, *((size + self.side - 1) // self.side for size in (m, n)))
        self.items = product(self.tiles)

    @classmethod
    def launches(cls, stage: Gemm, value: Value, driver: Driver) -> list[Work | BlasCall]:
        return [(driver.has_blas and blas_call_for(stage, value)) or cls(stage, value)]

    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        stage, each, dtype = self.stage, self.each, self.stage.target.dtype
        for tensor, _ in stage.accesses:
            source.reaches(tensor.size)
        tile = _SIDE * (self.side + 1)
        shared = Pointer.at(source, dtype, source.shared("scratch", 2 * tile * dtype.itemsize), True).name
        x, y = source.let("idx", f"lane % {_SIDE}"), source.let("idx", f"lane / {_SIDE}")
        with source.loop(begin, end) as item:
            *batch, down, across = source.digits(item, self.tiles)
            result, left, right = (self._matrix(source, operands, batch, number) for number in range(3))
            row, column = (source.let("idx", f"{number} * {self.side}") for number in (down, across))
            fetchers = [
                _Fetcher(source, self, left, self.rows, row, 0, (x, y)),
                _Fetcher(source, self, right, self.columns, column, 1, (x, y)),
            ]
            source.do(f"{c_type(dtype)} totals[{each * each}] = {{0}};")
            with source.loop(0, source.size(stage.extents[-1]), _SIDE) as first:
                for number, fetcher in enumerate(fetchers):
                    fetcher.fetch(f"({shared} + {number * tile})", first)
                source.barrier()
                with source.loop(0, _SIDE) as k, source.loop(0, each) as i, source.loop(0, each) as j:
                    line, total = f"{k} * {self.side + 1}", f"totals[{i} * {each} + {j}]"
                    a, b = f"{line} + {y} + {_SIDE} * {i}", f"{tile} + {line} + {x} + {_SIDE} * {j}"
                    source.do(f"{total} = fma({shared}[{a}], {shared}[{b}], {total});")
                source.barrier()
            self._write(source, result, f"{row} + {y}", f"{column} + {x}")

    def _matrix(self, source: Source, operands: list[Pointer], batch: list[str], number: int) -> str:
        """A pointer to one operand of this item's product."""
        moves = [
            f"{operands[3 + position].name}[0] * {source.size(stride)}"
            for position, (operand, stride) in enumerate(self.stage.shifts)
            if operand == number
        ]
        start = " + ".join([source.dot(batch, self.stage.accesses[number].at.strides), *moves])
        return source.let(f"GLOBAL {c_type(self.stage.target.dtype)}*", f"{operands[number].name} + ({start})")

    def _write(self, source: Source, result: str, first_row: str, first_column: str) -> None:
        m, n = map(source.size, self.stage.extents[-3:-1])
        with source.loop(0, self.each) as i:
            row = source.let("idx", f"{first_row} + {_SIDE} * {i}")
            start = source.let("idx", self.rows.offset(source, row, 1))
            with source.loop(0, self.each) as j:
                column = source.let("idx", f"{first_column} + {_SIDE} * {j}")
                with source.block(f"if ({row} < {m} && {column} < {n})"):
                    offset = self.columns.offset(source, column, 1)
                    source.do(f"{result}[{start} + {offset}] = totals[{i} * {self.each} + {j}];")


class _Fetcher:
    """Copies one operand's part of each pass, with neighbouring threads along whichever axis is closer in memory."""

    def __init__(
        self,
        source: Source,
        work: GemmWork,
        matrix: str,
        outer: _Axis,
        first: str,
        operand: int,
        xy: tuple[str, str],
    ) -> None:
        self.source, self.work, self.matrix, self.first, self.operand = source, work, matrix, first, operand
        along_inner = abs(source.value(work.inner.strides[operand][-1])) < abs(source.value(outer.strides[0][-1]))
        self.depth, self.place = xy if along_inner else xy[::-1]
        self.length, self.offsets = source.size(product(outer.extents)), source.name()
        source.do(f"idx {self.offsets}[{work.each}];")
        with source.loop(0, work.each) as i:
            position = source.let("idx", f"{first} + {self.place} + {_SIDE} * {i}")
            source.do(f"{self.offsets}[{i}] = {outer.offset(source, position, 0)};")

    def fetch(self, tile: str, first: str) -> None:
        source, work = self.source, self.work
        k = source.let("idx", f"{first} + {self.depth}")
        offset = source.let("idx", work.inner.offset(source, k, self.operand))
        with source.loop(0, work.each) as i:
            place = source.let("idx", f"{self.place} + {_SIDE} * {i}")
            inside = f"{k} < {source.size(work.stage.extents[-1])} && {self.first} + {place} < {self.length}"
            element = f"{self.matrix}[{self.offsets}[{i}] + {offset}]"
            source.do(f"{tile}[{self.depth} * {work.side + 1} + {place}] = {inside} ? {element} : 0;")
