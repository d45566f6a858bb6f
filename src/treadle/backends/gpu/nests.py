"""Loop nests. Neighbouring threads take neighbouring elements, so that their accesses coalesce."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from treadle.backends.gpu.dialects import GROUP
from treadle.backends.gpu.source import Source
from treadle.backends.gpu.terms import Pointer, Term
from treadle.backends.gpu.work import Work
from treadle.compiler.schedule.costs import Value
from treadle.compiler.stages.nest import Instruction, Nest
from treadle.compiler.stages.stage import Index
from treadle.ir.dtypes import bool_, int64, is_narrow
from treadle.ir.shapes.sizes import Shape, Size, product
from treadle.primitives.indexing import Scatter
from treadle.primitives.reductions import starting_value

#: In a long map a thread loads for this many elements before it stores any, to hide the latency of memory.
_IN_FLIGHT = 4
_LONG_MAP, _SHORT_BODY = 1 << 18, 64
_TILE = 32
#: The threads that first combine the totals of a whole work-group.
_SECOND_ROUND = 16
#: Primes, so that no stride gives every element to one owner.
_OWNERS = (251, 61, 13, 3, 1)


def nest_work(nest: Nest, value: Value, threads: int, is_alone: bool) -> Work:
    """The `Work` for a nest. `threads` is how many it takes to fill the device."""
    node = nest.nodes[0]
    if nest.collides and not (isinstance(node.op, Scatter) and node.attrs[0]):
        return _Colliding(nest, value, threads)
    if nest.reduced:
        return _Reduction(nest, value)
    return _Transposing(nest) if nest.walk.is_tiled and is_alone else _Map(nest, value)


class _Point:
    """The body of a nest, at one step of its loops."""

    def __init__(self, source: Source, nest: Nest, operands: list[Pointer], counters: Sequence[str]) -> None:
        self.source, self.nest, self.operands, self.counters = source, nest, operands, counters
        self._values: dict[int, Term] = {}
        self.carried: Term | None = None

    def __getitem__(self, number: int) -> Term:
        """An instruction's value, after those of all before it."""
        for missing in range(len(self._values), number + 1):
            self._values[missing] = self._computed(self.nest.body[missing])
        return self._values[number]

    @property
    def value(self) -> Term:
        self[len(self.nest.body) - 1]  # which may be a check
        (result,) = self.nest.results
        return self[result.value]

    def address(self, access: int) -> str:
        at, value = self.nest.accesses[access].at, self.source.value
        self.source.reaches(2 * sum(abs(value(s)) * value(n) for s, n in zip(at.strides, self.nest.extents)))
        return " + ".join([self.source.dot(self.counters, at.strides), *self._loaded(at)])

    def _loaded(self, at: Index) -> list[str]:
        return [f"{self[number]} * {self._wide(scale)}" for number, scale in at.loaded]

    def _wide(self, size: Size) -> str:
        source = self.source
        return (
            str(Term.of(source, source.value(size), int64))
            if source.is_fixed(size)
            else source.ahead("i64", source.word(source.value(size)))
        )

    def _position(self, at: Index) -> str:
        steps = (
            f"{counter} * {self._wide(stride)}" for counter, stride in zip(self.counters, at.strides) if stride != 0
        )
        return " + ".join([self._wide(at.offset), *steps, *self._loaded(at)])

    def _computed(self, step: Instruction) -> Term:
        source, operands = self.source, [self[number] for number in step.operands]
        match step.kind:
            case "literal":
                return Term.of(source, step.detail.value, step.dtype)
            case "carried":
                assert self.carried is not None
                return self.carried.mutable()
            case "position":
                return Term.computed(source, int64, self._position(step.detail))
            case "negative":
                return Term.computed(source, bool_, f"{self._position(step.detail)} < 0")
            case "load":
                return self.operands[step.detail].load(self.address(step.detail), *operands)
            case "require":
                return self._required(step.detail, *operands)
        op, attrs = step.detail
        value: Term = op.scalar(*operands, *attrs)
        return value.cast(step.dtype) if is_narrow(step.dtype) else value

    def _required(self, check: int, holds: Term, culprit: Term) -> Term:
        fault = self.operands[len(self.nest.accesses) + check].name
        with self.source.block(f"if (!{holds} && EXCHANGE((GLOBAL u32*){fault}, 1u) == 0)"):
            self.source.do(f"{fault}[1] = {culprit};")
        return holds

    def store(self, value: Term, *conditions: str) -> None:
        nest, target = self.nest, self.operands[0]
        conditions += () if nest.guard is None else (str(self[nest.guard]),)
        address = self.address(0)
        with self.source.block(f"if ({' && '.join(conditions)})" if conditions else ""):
            target.store(address, _combined(nest, target.load(address), value) if nest.combine else value)


def _combined(nest: Nest, first: Term, second: Term) -> Term:
    combine: Any = nest.combine
    return combine.scalar(first, second)


class _Map(Work):
    def __init__(self, nest: Nest, value: Value) -> None:
        self.nest, self.items = nest, product(nest.extents)
        is_long = value(self.items) >= _LONG_MAP and len(nest.body) <= _SHORT_BODY and not nest.can_fail
        self.in_flight = _IN_FLIGHT if is_long else 1
        self.share = GROUP * self.in_flight

    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        if self.nest.is_copy and not (operands[0].is_shared or operands[1].is_shared):
            end = source.let("idx", f"{operands[0].name} == {operands[1].name} ? {begin} : {end}")
        with source.loop(f"{begin} + lane", end, self.share) as first:
            later = [f"{first} + {GROUP * turn}" for turn in range(1, self.in_flight)]
            items = [first, *(source.let("idx", f"{item} < {end} ? {item} : {first}") for item in later)]
            points = [_Point(source, self.nest, operands, source.digits(item, self.nest.extents)) for item in items]
            values = [point.value for point in points]
            for point, value, conditions in zip(points, values, [(), *((f"{item} < {end}",) for item in later)]):
                point.store(value, *conditions)


class _Transposing(Work):
    """A tiled transpose. An item is a tile, read along one loop into shared memory and written along the other."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.tiles = (*nest.extents[:-2], *((extent + _TILE - 1) // _TILE for extent in nest.extents[-2:]))
        self.items = product(self.tiles)

    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        nest, dtype = self.nest, self.nest.target.dtype
        square = Pointer.at(source, dtype, source.shared("scratch", _TILE * (_TILE + 1) * dtype.itemsize), True)
        with source.loop(begin, end) as item:
            *outer, down, across = source.digits(item, self.tiles)
            for is_writing in (False, True):
                with source.shared_out(0, str(_TILE * _TILE)) as step:
                    i, j = (f"{step} / {_TILE}", f"{step} % {_TILE}")[:: -1 if is_writing else 1]
                    inner = [source.let("idx", f"{tile} * {_TILE} + {at}") for tile, at in ((down, i), (across, j))]
                    inside = (f"{at} < {source.size(extent)}" for at, extent in zip(inner, nest.extents[-2:]))
                    with source.block(f"if ({' && '.join(inside)})"):
                        point, place = _Point(source, nest, operands, [*outer, *inner]), f"{i} * {_TILE + 1} + {j}"
                        if is_writing:
                            point.store(square.load(place))
                        else:
                            square.store(place, point.value)
                source.barrier()


class _Reduction(Work):
    """A reduction, with an item for each result. A team of threads shares one whose terms are consecutive."""

    def __init__(self, nest: Nest, value: Value) -> None:
        self.nest, self.free, self.reduced = nest, nest.extents[: -nest.reduced], nest.extents[-nest.reduced :]
        self.items, length = product(self.free), value(product(self.reduced))
        is_shared = nest.walk.along_reduction and not nest.is_running and length > 8
        self.team = 1 if not is_shared else 32 if length <= 512 else GROUP
        self.share = GROUP // self.team

    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        nest, team, dtype = self.nest, self.team, self.nest.target.dtype
        with source.loop(begin, end, self.share) as first:
            item, member = source.let("idx", f"{first} + lane / {team}"), source.let("idx", f"lane % {team}")
            outer, total = source.digits(item, self.free), self._start(source)
            with source.block(f"if ({item} < {end})"), source.loop(member, self._steps(source, outer), team) as step:
                point = _Point(source, nest, operands, [*outer, *source.digits(step, self.reduced)])
                point.carried = total
                total.assign(point.value if nest.is_running else _combined(nest, total, point.value))
                if nest.is_running:
                    point.store(total.cast(dtype))
            if team > 1:
                self._pool(source, total, member)
            if not nest.is_running:
                with source.block(f"if ({item} < {end} && {member} == 0)"):
                    operands[0].store(_Point(source, nest, operands, outer).address(0), total)

    def _start(self, source: Source) -> Term:
        if self.nest.combine is None:
            step = next(step for step in self.nest.body if step.kind == "carried")
            return Term.of(source, step.detail.value, step.dtype).mutable()
        dtype = self.nest.target.dtype
        return Term.of(source, starting_value(self.nest.combine, dtype), dtype).mutable()

    def _steps(self, source: Source, outer: Sequence[str]) -> str:
        whole = source.size(product(self.reduced))
        if not self.nest.ragged:
            return whole
        axis, length = self.nest.ragged
        left = source.let("idx", f"{source.size(length * product(self.reduced[1:]))} - {outer[axis]} * {whole}")
        return source.let("idx", f"{left} < {whole} ? {left} : {whole}")

    def _pool(self, source: Source, total: Term, member: str) -> None:
        """Combine the team's totals into that of its first member, in one round or two."""
        totals = Pointer.at(source, total.dtype, source.shared("scratch", GROUP * total.dtype.itemsize), True)
        totals.store("lane", total)
        source.barrier()
        for members, left in pairwise((self.team, _SECOND_ROUND, 1) if self.team == GROUP else (self.team, 1)):
            with source.block(f"if ({member} < {left})"):
                with source.loop(left, members, left) as other:
                    total.assign(_combined(self.nest, total, totals.load(f"lane + {other}")))
                totals.store("lane", total)
            source.barrier()


class _Colliding(Work):
    """A scatter whose writes may collide. Each element has one thread for its owner, which makes its updates in order.

    Threads take the loops at either end whose steps cannot meet. If those are too few, several threads follow
    the same steps, and each makes the updates whose address is its own modulo their number.
    """

    def __init__(self, nest: Nest, value: Value, threads: int) -> None:
        self.nest, lead = nest, 0 if nest.is_ordered else nest.row_axes
        trail = len(nest.extents) - _trailing_apart(nest, lead, value)
        self.lead, self.middle, self.trail = nest.extents[:lead], nest.extents[lead:trail], nest.extents[trail:]
        apart = product(self.lead + self.trail)
        most = min(threads // max(value(apart), 1), value(product(self.middle)) // 8)
        self.owners = next(count for count in _OWNERS if count <= max(most, 1))
        self.items, self.share = apart * self.owners, GROUP

    def emit(self, source: Source, operands: list[Pointer], begin: str, end: str) -> None:
        shape: Shape = (*self.lead, self.owners, *self.trail)
        with source.shared_out(begin, end) as item:
            digits = source.digits(item, shape)
            lead, owner, trail = digits[: len(self.lead)], digits[len(self.lead)], digits[len(self.lead) + 1 :]
            with source.loop(0, source.size(product(self.middle))) as step:
                point = _Point(source, self.nest, operands, [*lead, *source.digits(step, self.middle), *trail])
                is_mine = f"(u32)({point.address(0)}) % {self.owners}u == (u32){owner}"
                with source.block(f"if ({is_mine})"):
                    point.store(point.value)


def _trailing_apart(nest: Nest, lead: int, value: Value) -> int:
    """How many of the last loops are told apart by the address alone, as the columns of whole rows are."""
    at, span, found = nest.accesses[0].at, 1, 0
    strides, scales = list(map(value, at.strides)), [value(scale) for _, scale in at.loaded]
    for count, axis in enumerate(reversed(range(lead, len(strides))), 1):
        if strides[axis] != span:
            break
        span *= value(nest.extents[axis])
        if span and all(step % span == 0 for step in (*strides[:axis], *scales)):
            found = count
    return found
