"""The code of flash attention. The GEMM driver does the products, and a tile of scores lies in scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.batches import batch_words, located
from treadle.backends.cpu.routines.driver import Driver, Matrix, fill
from treadle.backends.cpu.routines.registry import ROUTINES, RoutineCode, read_sizes
from treadle.backends.cpu.routines.scores import kept_terms, modified_scores, weights_and_slopes
from treadle.backends.cpu.routines.streaming import BYTES_AHEAD
from treadle.compiler.machine import Machine
from treadle.compiler.routines.attention import Attention, AttentionBackward, TileSizes
from treadle.compiler.routines.microkernels import FEW_ROWS, ROW_PADDING, CacheBlocks, Microkernel
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.shapes.sizes import at_most
from treadle.rewrites.attention import Form


class _Sizes(NamedTuple):
    """The function's sizes. Each operand's strides along these five loops follow, and then the `batch_words`."""

    tasks: Any
    queries: Any
    keys: Any
    width: Any
    value_width: Any
    block: Any


_TASKS, _QUERIES, _KEYS, _WIDTH, _VALUE_WIDTH = range(5)


@dataclass(frozen=True)
class AttentionCode(RoutineCode, routine=Attention):
    form: Form
    active: tuple[bool, ...]
    driver: Driver
    tile: TileSizes
    #: For each operand that broadcasts to the scores, whether it varies along the keys.
    varies: tuple[bool, ...]
    #: The vectors of scores in flight at once.
    interleave: int

    @classmethod
    def describe(
        cls, stage: Any, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        plan, dtype, queries = stage.plan, stage.target.dtype, stage.extents[-4]
        _, keys, _, *others = stage.operands[stage.written :]
        streams = not plan.active and not at_most(FEW_ROWS + 1, queries)
        driver = Driver(
            Microkernel(dtype, dtype),
            dtype,
            keys.tensor.dtype,
            CacheBlocks.of(machine),
            is_strided=bool(plan.active),
            streams="right" if streams else None,
            sweeps=streams,
        )
        varies = tuple(at.strides[-3] != 0 for _, at in others[bool(plan.active) :])
        dtypes = tuple(tensor.dtype for tensor, _ in stage.operands)
        sizes = [*stage.extents[-5:], plan.block, *(stride for _, at in stage.operands for stride in at.strides[-5:])]
        form = Form(plan.form.modifiers, dropout=plan.form.dropout, is_literal=plan.form.is_literal)
        interleave = 2 if form.dropout or machine.vector_bytes >= 64 else 4  # without AVX-512, `exp` has more steps
        code = cls(dtypes, form, plan.active, driver, TileSizes.of(machine), varies, interleave)
        return code, [*map(measure, sizes), *batch_words(stage, measure)]

    def emit(self, entry: Entry) -> None:
        (_Backward if self.active else _Forward)(self, entry).emit()


ROUTINES[AttentionBackward] = AttentionCode


class _Tile(NamedTuple):
    """The scores of some queries and keys."""

    query: Value
    queries: Value
    key: Value
    keys: Value
    #: False for the first tile of these queries.
    follows: Value


class _Pass:
    def __init__(self, code: AttentionCode, entry: Entry) -> None:
        self.code, self.entry, self.f, self.form = code, entry, entry.f, code.form
        self.dtype, self.lanes = code.driver.kernel.accumulator, code.driver.lanes
        self.multiply = code.driver.caller(entry)
        self.size, self.strides = read_sizes(entry, _Sizes)
        first = entry.scratch + code.driver.blocks.scratch_bytes
        stride = (code.tile.row_bytes + ROW_PADDING) // self.dtype.itemsize
        self.tiles = [Matrix((first + n * code.tile.nbytes).pointer(self.dtype), stride, 1) for n in range(2)]

    def emit(self) -> None:
        dtypes, count = self.code.dtypes, len(self.code.varies)
        with self.f.loop(self.entry.begin, self.entry.end) as row:
            self.starts = located(self.entry, self.strides + 5 * len(dtypes), dtypes, row // self.size.tasks)
            self.first, self.end, *self.others = (self.matrix(n, _QUERIES, _KEYS) for n in range(len(dtypes))[-count:])
            self.task(row % self.size.tasks)

    def task(self, number: Value) -> None:
        raise NotImplementedError

    def matrix(self, operand: int, rows: int, columns: int) -> Matrix:
        return Matrix(self.starts[operand], self.strides[5 * operand + rows], self.strides[5 * operand + columns])

    def visible(self, query: Value, start: Value | int, count: Value) -> tuple[Value, Value]:
        """The range that a query sees of `count` keys from `start` on, counted from there."""
        first, end = ((x.at(query).start.load() - start).at_least(0).at_most(count) for x in (self.first, self.end))
        return (first < end).select(first, 0), (first < end).select(end, 0)

    @contextmanager
    def tiles_of(self, query: Value, queries: Value, output: Matrix | None, width: Value) -> Iterator[_Tile]:
        """Loop over the keys that any of these queries sees. If there are none, clear their rows of the `output`."""
        f, step = self.f, self.code.tile.row_bytes // self.dtype.itemsize
        low, high = Variable(self.size.keys), Variable(f.constant(0))
        with f.loop(query, query + queries) as row:
            first, end = self.visible(row, 0, self.size.keys)
            low.set((first < end).select(low.get().at_most(first), low.get()))
            high.set(high.get().at_least(end))
        if output:
            fill(output.at(query), high.get().eq(0).select(queries, 0), width, self.lanes)
        with f.loop(low.get(), high.get(), step) as key:
            yield _Tile(query, queries, key, (high.get() - key).at_most(step), key.ne(low.get()))

    def whole_vectors(self, low: Value, high: Value, body: Callable[[Value, int], None]) -> None:
        """Call `body(position, lanes)` for several vectors at a time, whose exponentials overlap, and then singly."""
        wide = self.lanes * self.code.interleave
        rest = high - ((high - low) & (wide - 1))
        for start, stop, lanes in (low, rest, wide), (rest, high, self.lanes):
            with self.f.loop(start, stop, lanes) as at:
                body(at, lanes)

    def across(self, first: Value, end: Value, body: Callable[[Value, int, Value | None], None]) -> None:
        """Go over the vectors of a row that hold the range. Those at its ends get a mask."""
        f, lanes = self.f, self.lanes
        low = (first + (lanes - 1)) & -lanes
        high = (end & -lanes).at_least(low)
        self.whole_vectors(low, high, lambda at, width: body(at, width, None))
        with f.loop((first < low).select(f.constant(0), 1), (high < end).select(f.constant(2), 1)) as side:
            at = side.eq(0).select(low - lanes, high)
            body(at, lanes, (end - at).first_lanes(lanes) & ~(first - at).first_lanes(lanes))

    def clear_around(self, row: Pointer, first: Value, end: Value, count: Value) -> None:
        """Zero the vectors of a row that `across` leaves out."""
        for start, stop in ((0, first & -self.lanes), ((end + (self.lanes - 1)) & -self.lanes, count)):
            with self.f.loop(start, stop, self.lanes) as at:
                (row + at).store(self.f.constant(0, self.dtype).spread(self.lanes))

    def arguments(self, tile: _Tile, row: Value) -> Callable[[Value, int, Value | None], list[Value]]:
        """For a row of a tile: a function that reads the operands after the bounds, but dropout's, at a position."""
        starts = [x.at(tile.query + row).start for x in self.others[: -2 if self.form.dropout else None]]
        fixed = [None if varies else start.load() for start, varies in zip(starts, self.code.varies[2:])]
        return lambda at, lanes, mask: [
            (start + (tile.key + at)).load(lanes, mask) if x is None else x for start, x in zip(starts, fixed)
        ]

    def draw(self, tile: _Tile, row: Value, at: Value, lanes: int) -> list[Value]:
        """What dropout needs, if there is any: the seed, the row's counter and the keys."""
        if not self.form.dropout:
            return []
        keys = Value.lane_numbers(self.f, lanes) + (tile.key + at)
        return [*(x.at(tile.query + row).start.load() for x in self.others[-2:]), keys]


class _Forward(_Pass):
    """A task is one block of queries. Its output is rescaled whenever a tile raises a query's peak."""

    def task(self, number: Value) -> None:
        f, size, scores = self.f, self.size, self.tiles[0]
        output, q = self.matrix(0, _QUERIES, _VALUE_WIDTH), self.matrix(2, _QUERIES, _WIDTH)
        k, v = self.matrix(3, _WIDTH, _KEYS), self.matrix(4, _KEYS, _VALUE_WIDTH)
        query = number * size.block
        queries = (size.queries - query).at_most(size.block)
        self.largest, self.earlier, self.totals = (f.array(self.dtype, self.code.tile.queries) for _ in range(3))
        with f.loop(0, queries) as row:
            self.largest[row], self.totals[row] = -math.inf, 0
        with self.tiles_of(query, queries, output, size.value_width) as tile:
            for first in (k.at(0, tile.key), v.at(tile.key)) if self.code.driver.streams else ():
                first.start.prefetch(BYTES_AHEAD // first.start.dtype.itemsize)  # the products fetch what follows
            self.multiply(scores, q.at(query), k.at(0, tile.key), queries, tile.keys, size.width)
            with f.loop(0, queries + 1) as row:  # a row ahead, so that no exponential waits for its peak
                with f.when(row < queries):
                    self.modify(tile, row)
                with f.when(row > 0):
                    self.exponentiate(tile, row - 1, output.at(query + row - 1).start)
            self.multiply(output.at(query), scores, v.at(tile.key), queries, size.value_width, tile.keys, tile.follows)
        with f.loop(0, queries) as row:
            total, statistics = self.totals[row], self.starts[1] + (query + row) * 2
            statistics[0], statistics[1] = _peak(self.largest[row]), total
            self.scale(
                output.at(query + row).start, 1 / (total if self.form.is_literal else total.eq(0).select(1, total))
            )

    def modify(self, tile: _Tile, row: Value) -> None:
        scores, read = self.tiles[0].at(row).start, self.arguments(tile, row)
        self.earlier[row] = self.largest[row]
        largest = Variable(self.largest[row].spread(self.lanes))

        def body(at: Value, lanes: int, mask: Value | None) -> None:
            x = modified_scores(self.form, (scores + at).load(lanes), read(at, lanes, mask))
            x = x if mask is None else mask.select(x, -math.inf)
            (scores + at).store(x)
            largest.set(largest.get().at_least(x.folded(Value.at_least, self.lanes)))

        self.across(*self.visible(tile.query + row, tile.key, tile.keys), body)
        self.largest[row] = largest.get().folded(Value.at_least)

    def exponentiate(self, tile: _Tile, row: Value, output: Pointer) -> None:
        f, lanes, scores = self.f, self.lanes, self.tiles[0].at(row).start
        first, end = self.visible(tile.query + row, tile.key, tile.keys)
        peak, total = _peak(self.largest[row]), Variable(f.constant(0, self.dtype).spread(lanes))

        def body(at: Value, width: int) -> None:
            terms = ((scores + at).load(width) - peak).apply("exp")
            total.set(total.get() + terms.folded(Value.__add__, lanes))
            (scores + at).store(kept_terms(self.form, terms, self.draw(tile, row, at, width)))

        self.whole_vectors(first & -lanes, (end + (lanes - 1)) & -lanes, body)
        self.clear_around(scores, first, end, tile.keys)
        with f.when(tile.follows & (self.earlier[row] < self.largest[row])):
            shrinkage = (self.earlier[row] - peak).apply("exp")
            self.totals[row] = self.totals[row] * shrinkage
            self.scale(output, shrinkage)
        self.totals[row] = self.totals[row] + total.get().folded(Value.__add__)

    def scale(self, row: Pointer, factor: Value) -> None:
        def body(at: Value, mask: Value | None) -> None:
            (row + at).store((row + at).load(self.lanes, mask) * factor, mask)

        self.f.vectors(self.size.value_width, self.lanes, body)


class _Backward(_Pass):
    """A task takes every so many blocks of one head's queries, and has cotangents of the keys to itself."""

    def task(self, part: Value) -> None:
        f, size, (weights, slopes), active = self.f, self.size, self.tiles, self.code.active
        axes = (_QUERIES, _WIDTH), (_KEYS, _WIDTH), (_KEYS, _VALUE_WIDTH), (_QUERIES, _VALUE_WIDTH)
        q, k, v, cotangent = (self.matrix(sum(active) + n, *pair) for n, pair in enumerate(axes))
        dq, dk, dv = (self.own(sum(active[:n]), part, *axes[n]) if active[n] else None for n in range(3))
        for result, width in ((dk, size.width), (dv, size.value_width)):
            if result:
                fill(result, size.keys, width, self.lanes)
        with f.loop(part * size.block, size.queries, size.tasks * size.block) as query:
            queries = (size.queries - query).at_most(size.block)
            with self.tiles_of(query, queries, dq, size.width) as tile:
                self.multiply(weights, q.at(query), k.at(tile.key).T, queries, tile.keys, size.width)
                self.multiply(slopes, cotangent.at(query), v.at(tile.key).T, queries, tile.keys, size.value_width)
                with f.loop(0, queries) as row:
                    self.differentiate(tile, row)
                if dv:
                    self.multiply(
                        dv.at(tile.key), weights.T, cotangent.at(query), tile.keys, size.value_width, queries, 1
                    )
                if dk:
                    self.multiply(dk.at(tile.key), slopes.T, q.at(query), tile.keys, size.width, queries, 1)
                if dq:
                    self.multiply(dq.at(query), slopes, k.at(tile.key), queries, size.width, tile.keys, tile.follows)

    def own(self, operand: int, part: Value, rows: int, columns: int) -> Matrix:
        whole = self.matrix(operand, rows, columns)
        return whole._replace(start=whole.start + part * self.strides[5 * operand + _TASKS])

    def differentiate(self, tile: _Tile, row: Value) -> None:
        rows, read = [x.at(row).start for x in self.tiles], self.arguments(tile, row)

        def body(at: Value, lanes: int, mask: Value | None) -> None:
            scores, cotangents = ((x + at).load(lanes) for x in rows)
            others, draw = read(at, lanes, mask), self.draw(tile, row, at, lanes)
            for place, x in zip(rows, weights_and_slopes(self.form, scores, cotangents, others[:3], others[3:], draw)):
                (place + at).store(x if mask is None else mask.select(x, 0))

        first, end = self.visible(tile.query + row, tile.key, tile.keys)
        self.across(first, end, body)
        for place in rows:
            self.clear_around(place, first, end, tile.keys)


def _peak(largest: Value) -> Value:
    """What is subtracted from the scores, as in `softmax_terms`."""
    return (abs(largest) < math.inf).select(largest, 0)
