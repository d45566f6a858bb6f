"""The vector loops of a nest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.shuffles import from_lanes, interleaved, transposed
from treadle.backends.cpu.llvm.values import Prefix, Value, both
from treadle.compiler.schedule.transposition import NEAR_STRIDES
from treadle.compiler.stages.nest import Instruction, Prefetch, Result, index_dependencies, loop_dependencies
from treadle.compiler.stages.stage import Index
from treadle.ir.dtypes import UNSIGNED, bool_, is_narrow
from treadle.primitives.elementwise import Elementwise, select
from treadle.primitives.logic import and_
from treadle.primitives.reductions import starting_value

if TYPE_CHECKING:
    from treadle.backends.cpu.loops.nest_code import NestCode

#: The most instructions in a reduction whose loops are fully unrolled.
_MAX_UNROLLED = 160
#: Up to this many lanes, a strided vector is loaded a lane at a time, which is quicker than a gather.
_MAX_INSERTED = 8


class Parameter(NamedTuple):
    """A size, or the bits of a literal, that the function reads when it runs."""

    position: int


@dataclass(frozen=True)
class _Point:
    """Where the code being emitted stands: the counters of the loops around it, and the values in reach."""

    counters: tuple[Value, ...]
    values: dict[int, Value]
    lanes: int = 1
    mask: Value | None = None
    #: Whether it is between the borders that are peeled off.
    is_interior: bool = False
    #: The values in reach at the later step that is being prefetched for.
    ahead: dict[int, Value] = field(default_factory=dict)


class NestEmitter:
    carried: Variable

    def __init__(
        self,
        function: Function,
        code: NestCode,
        pointers: Sequence[Pointer],
        sizes: Pointer,
        faults: Sequence[Pointer],
    ) -> None:
        self.function = function
        self.code, self.walk = code, code.walk
        self.pointers = pointers
        self.faults = faults
        self.true, self.false = (function.constant(value, bool_) for value in (True, False))
        self.free_axes = len(code.extents) - code.reduced
        # Each instruction runs in the outermost loop that it can.
        self.axes = loop_dependencies(code.body, [at for _, at in code.accesses])
        self.depths = [max(dependencies, default=-1) + 1 for dependencies in self.axes]
        self.parameters = {parameter: sizes[parameter.position] for parameter in _parameters(code)}
        #: Where each loop that has been begun stops. Beyond that, an operand may not be in memory.
        self.stops: dict[int, Value] = {}
        #: The bounds of the reduced loop, inside the loop over its strips.
        self.strip: tuple[Value, Value] | None = None

    @property
    def has_short_reduction(self) -> bool:
        """Whether the reduction has so few steps, as a pooling window has, that it should be fully unrolled."""
        extents = self.code.extents[self.free_axes :]
        is_known = all(isinstance(extent, int) for extent in extents) and not (self.code.ragged or self.walk.strip)
        return is_known and math.prod(extents) * len(self.code.body) <= _MAX_UNROLLED

    def size(self, size: Any) -> Value:
        return self.parameters[size] if isinstance(size, Parameter) else self.function.constant(size)

    def emit_whole(self) -> None:
        self.free_loops(self.evaluated(_Point((), {})))

    def emit(self, begin: Value, end: Value) -> None:
        point = self.evaluated(_Point((), {}))
        last = self.walk.row_axes - 1
        if last < 0:
            self.free_loops(point)
        elif last == 0:
            self.loop(point, (begin, end), self.free_loops)
        else:
            # The rows are runs along the last row axis, and each run costs a division to locate.
            length = self.size(self.code.extents[last])
            with self.function.loop(begin // length, (end + length - 1) // length) as run:
                counters = [run]
                for extent in map(self.size, reversed(self.code.extents[1:last])):
                    counters[:1] = counters[0] // extent, counters[0] % extent
                for counter in counters:
                    point = self.evaluated(replace(point, counters=(*point.counters, counter)))
                first = run * length
                self.loop(point, ((begin - first).at_least(0), (end - first).at_most(length)), self.free_loops)

    def stop(self, point: _Point, axis: int) -> Value:
        """A loop's extent, or less in the last chunk of a ragged reduction."""
        extent = self.size(self.code.extents[axis])
        if not self.code.ragged or axis != self.free_axes:
            return extent
        chunk, total = self.code.ragged
        return (self.size(total) - point.counters[chunk] * extent).at_most(extent)

    def loop(self, point: _Point, bounds: tuple[Value, Value] | None, body: Callable[[_Point], None]) -> None:
        """Emit the next loop, over `bounds` or else its whole extent."""
        function, code, axis = self.function, self.code, len(point.counters)
        if self.walk.strip and axis == self.walk.vector_axis and self.strip is None:
            rows = self.stop(point, axis + 1)
            with function.loop(0, rows, self.walk.strip) as first:
                self.strip = first, (first + self.walk.strip).at_most(rows)
                self.loop(point, bounds, body)
            self.strip = None
            return
        extent = code.extents[axis]
        start, stop = bounds or (function.constant(0), self.stop(point, axis))
        known = stop.known if bounds is None else None
        self.stops[axis] = stop

        def enter(counter: Value, lanes: int, mask: Value | None, is_interior: bool = point.is_interior) -> None:
            body(
                self.evaluated(_Point((*point.counters, counter), point.values, lanes, mask, is_interior, point.ahead))
            )

        if self.walk.is_tiled and axis == len(code.extents) - 2:
            with (
                function.loop(start, stop, self.walk.lanes) as first,
                function.loop(0, self.size(code.extents[-1]), self.walk.lanes) as other,
            ):
                self.tile(point, (first, other), (stop - first).at_most(self.walk.lanes))
            return
        if axis != self.walk.vector_axis and axis >= self.free_axes and self.has_short_reduction:
            for step in range(extent):
                enter(function.constant(step), point.lanes, point.mask)
            return
        if axis != self.walk.vector_axis:
            with function.loop(start, stop) as counter:
                enter(counter, point.lanes, point.mask)
            return
        wide = self.walk.lanes * self.walk.interleave
        if self.walk.peeled:
            self.peeled_loop(point, start, stop, enter)
            return
        rest = stop - ((stop - start) & (wide - 1))
        if known is None or known >= wide:
            with function.loop(start, rest, wide) as counter:
                enter(counter, wide, None)
        tail = None if known is None else known % wide
        if tail and axis < self.free_axes:  # as one vector, of a length that is known
            lanes = max(self.walk.lanes, 1 << (tail - 1).bit_length())
            enter(function.hidden(rest), lanes, None if tail == lanes else function.constant(tail).first_lanes(lanes))
        elif tail != 0:
            with function.loop(rest, stop, self.walk.lanes) as counter:
                whole = tail is not None and tail % self.walk.lanes == 0
                enter(counter, self.walk.lanes, None if whole else (stop - counter).first_lanes(self.walk.lanes))

    def peeled_loop(self, point: _Point, start: Value, stop: Value, enter: Callable[..., None]) -> None:
        """Wide vectors with no tests of position in the interior, and narrow, masked ones before and after it."""
        function, lanes, wide = self.function, self.walk.lanes, self.walk.lanes * self.walk.interleave
        low, high = start, stop
        for number, holds in self.walk.peeled:
            at = self.code.body[number].detail
            offset, holds_first = self.offset(at, point, 0), at.strides[self.walk.vector_axis] == 1
            change = -offset if holds_first else offset + 1
            low, high = (low, high.at_most(change)) if holds == holds_first else (low.at_least(change), high)
        low = low.at_most(stop)
        high = high.at_least(low)
        high = high - ((high - low) & (wide - 1))
        with function.loop(0, 2) as side:  # so that both borders share their code
            first, end = side.eq(0).select(start, high), side.eq(0).select(low, stop)
            with function.loop(first, end, lanes) as counter:
                enter(counter, lanes, (end - counter).first_lanes(lanes))
            with function.loop(end, high, wide) as counter:
                enter(counter, wide, None, True)

    def tile(self, outer: _Point, corner: tuple[Value, Value], height: Value) -> None:
        """Compute a square a row at a time, and write it a column at a time."""
        function, lanes = self.function, self.walk.lanes
        width = self.size(self.code.extents[-1]) - corner[1]
        dtype = self.code.accesses[0][0]
        square, bits = function.array(dtype, lanes * lanes), UNSIGNED[dtype.itemsize] if dtype.itemsize < 4 else dtype

        def emit(is_whole: bool) -> None:
            with function.loop(0, height) as row:
                point = self.evaluated(replace(outer, counters=(*outer.counters, corner[0] + row)))
                mask = None if is_whole else width.first_lanes(lanes)
                point = self.evaluated(_Point((*point.counters, corner[1]), point.values, lanes, mask))
                (square + row * lanes).store(point.values[self.code.results[0].value].spread(lanes))
            rows = [(square.of(bits) + row * lanes).load(lanes) for row in range(lanes)]
            mask = None if is_whole else height.first_lanes(lanes)
            for number, column in enumerate(transposed(rows)):
                place = self.address(0, replace(outer, counters=(*outer.counters, corner[0], corner[1] + number)))
                # An empty mask would do, but takes hundreds of cycles if the page is not mapped.
                with nullcontext() if is_whole else function.when(width > number):
                    place.of(bits).store(column, mask)

        function.either(height.eq(lanes) & (width >= lanes), lambda: emit(True), lambda: emit(False))

    def free_loops(self, point: _Point) -> None:
        if len(point.counters) < self.free_axes:
            self.loop(point, None, self.free_loops)
            return
        code = self.code
        if code.reduced and code.results[0].combine is None:
            self.running(point)
            return
        values = self.reduction(point) if code.reduced else [point.values[result.value] for result in code.results]
        if code.guard is None:
            self.store(point, values, point.mask)
        elif (guard := point.values[code.guard]).lanes > 1:
            self.store(point, values, both(point.mask, guard))
        else:
            with self.function.when(guard):
                self.store(point, values, point.mask)

    def store(self, point: _Point, values: Sequence[Value], mask: Value | None) -> None:
        code, lanes = self.code, point.lanes
        runs = code.interleaves if lanes > 1 else ()
        for run in runs:
            start = self.pointers[run[0]] + self.offset(code.accesses[run[0]][1], point, 0)
            for number, vector in enumerate(interleaved([values[access].spread(lanes) for access in run])):
                own = None if mask is None else _for_components(mask.spread(lanes), len(run), number)
                (start + number * lanes).store(vector, own)
        for access, (result, value) in enumerate(zip(code.results, values)):
            if any(access in run for run in runs):
                continue
            target = self.address(access, point)
            if self.walk.stores_in_turn:
                self.store_in_turn(target, result, value, mask, lanes)
                continue
            if result.combine and not code.reduced:
                value = _combined(result, target.load(lanes, mask), value)
            target.store(value.spread(lanes), mask)

    def store_in_turn(self, target: Pointer, result: Result, value: Value, mask: Value | None, lanes: int) -> None:
        """Write one lane after another, since two may have the same address."""
        for lane in range(lanes):
            with nullcontext() if mask is None else self.function.when(mask.lane(lane)):
                place, own = target.lane(lane), Value.of_parts(*(part.lane(lane) for part in value.parts))
                place.store(_combined(result, place.load(), own) if result.combine else own)

    def running(self, outer: _Point) -> None:
        code = self.code
        start = next(step for step in code.body if step.kind == "carried")
        self.carried = Variable(self.function.constant(start.detail.value, start.dtype).spread(outer.lanes))

        def steps(point: _Point) -> None:
            if len(point.counters) < len(code.extents):
                self.loop(point, None, steps)
                return
            value = point.values[code.results[0].value]
            self.carried.set(value)
            self.address(0, point).store(value.cast(code.accesses[0][0]).spread(point.lanes), point.mask)

        steps(outer)

    def reduction(self, outer: _Point) -> list[Value]:
        code, walk = self.code, self.walk
        along = walk.vector_axis is not None and walk.vector_axis >= self.free_axes
        widths = sorted({walk.lanes * walk.interleave, walk.lanes} if along else {outer.lanes}, reverse=True)
        dtypes = (dtype for dtype, _ in code.accesses)
        starts = [
            self.function.constant(starting_value(x.combine, dtype), dtype)
            for x, dtype in zip(code.results, dtypes)
            if x.combine
        ]
        totals = [{lanes: Variable(start.spread(lanes)) for lanes in widths} for start in starts]
        used: set[int] = set()
        if self.strip:
            with self.function.when(self.strip[0].ne(0)):
                for access, by_width in enumerate(totals):
                    by_width[outer.lanes].set(self.address(access, outer).load(outer.lanes, outer.mask))

        def reduced_loops(point: _Point) -> None:
            if len(point.counters) < len(code.extents):
                self.loop(point, self.strip, reduced_loops)
                return
            used.add(point.lanes)
            for result, start, by_width in zip(code.results, starts, totals):
                value, total = point.values[result.value], by_width[point.lanes]
                if along and point.mask is not None:
                    value = point.mask.select(value, start)
                total.set(_combined(result, total.get(), value))

        def folded(result: Result, by_width: dict[int, Variable]) -> Value:
            value, *narrower = (total.get() for lanes, total in by_width.items() if lanes in used)
            while value.lanes > outer.lanes:
                value = _combined(result, *value.halves())
                if narrower and narrower[0].lanes == value.lanes:
                    value = _combined(result, value, narrower.pop())
            return value

        reduced_loops(outer)
        return list(map(folded, code.results, totals))

    def evaluated(self, point: _Point) -> _Point:
        """The point, after emitting the instructions that belong in its innermost loop."""
        point = replace(point, values=dict(point.values))
        known = {n: self.true if holds else self.false for n, holds in self.walk.peeled if point.is_interior}
        for number, step in enumerate(self.code.body):
            if self.depths[number] == len(point.counters):
                point.values[number] = known[number] if number in known else self.instruction(step, point)
        plan = self.walk.prefetch
        return (
            self.prefetched(point, plan)
            if plan and plan.axis in self.stops and plan.axis < len(point.counters)
            else point
        )

    def prefetched(self, point: _Point, plan: Prefetch) -> _Point:
        """The point, after emitting as much of the prefetching as belongs in its innermost loop."""
        counters, depth = list(point.counters), len(point.counters)
        counters[plan.axis] = (counters[plan.axis] + plan.steps).at_most(self.stops[plan.axis] - 1)
        later = replace(point, counters=tuple(counters), values=point.values | point.ahead)
        ahead = dict(point.ahead)
        for number in sorted(plan.instructions):
            if self.depths[number] == depth:
                ahead[number] = later.values[number] = self.instruction(self.code.body[number], later)
        for access in plan.accesses:
            _, at = self.code.accesses[access]
            if max(index_dependencies(at, self.axes)) == depth - 1:
                self.address(access, later).prefetch(point.lanes, level=2)  # which can wait for more lines than L1
        return replace(point, ahead=ahead)

    def instruction(self, step: Instruction, point: _Point) -> Value:
        operands = [point.values[operand] for operand in step.operands]
        if isinstance(step.detail, Parameter):
            return self.parameters[step.detail].from_word(step.dtype)
        if step.kind == "literal":
            return self.function.constant(step.detail.value, step.dtype)
        if step.kind == "carried":
            return self.carried.get()
        if step.kind == "position":
            return self.offset(step.detail, point, self.stride(step.detail, point))
        if step.kind == "negative":
            return self.is_negative(step.detail, point)
        if step.kind == "load" and any(guard is self.false for guard in operands):
            return self.function.constant(0, step.dtype)
        if step.kind == "load":
            return self.load(step.detail, point, *(guard for guard in operands if guard is not self.true))
        if step.kind == "require":
            return self.require(self.faults[step.detail], point, *operands)
        op, attrs = step.detail
        if op is select and (operands[0] is self.true or operands[0] is self.false):
            return operands[1 + (operands[0] is self.false)]
        if op is and_ and any(operand is self.false for operand in operands):
            return self.false
        if op is and_ and any(operand is self.true for operand in operands):
            return operands[operands[0] is self.true]
        value: Value = op.scalar(*operands, *attrs)
        return value.cast(step.dtype) if is_narrow(step.dtype) else value

    def is_negative(self, at: Index, point: _Point) -> Value:
        """The mask of lanes whose index is negative. With a stride of 1 or -1, it compares only 32-bit lane numbers."""
        stride = self.stride(at, point)
        if stride not in (1, -1) or any(point.values[value].lanes > 1 for value, _ in at.loaded):
            return self.offset(at, point, stride) < 0
        first = self.offset(at, point, 0)
        return (-first).first_lanes(point.lanes) if stride == 1 else ~(first + 1).first_lanes(point.lanes)

    def stride(self, at: Index, point: _Point) -> Any:
        """How far the index moves from one lane to the next, apart from its loaded terms."""
        return at.strides[self.walk.vector_axis] if self.walk.vector_axis is not None and point.lanes > 1 else 0

    def offset(self, at: Index, point: _Point, lane_stride: Any) -> Value:
        total = self.size(at.offset)
        for counter, stride in zip(point.counters, at.strides):
            if stride != 0:
                total = total + counter * self.size(stride)
        for value, scale in at.loaded:
            total = total + point.values[value] * self.size(scale)
        if lane_stride != 0:
            total = total + Value.lane_numbers(self.function, point.lanes) * self.size(lane_stride)
        return total

    def address(self, access: int, point: _Point) -> Pointer:
        """One address if the lanes read one element or consecutive ones, and otherwise one for each."""
        at = self.code.accesses[access][1]
        stride = self.stride(at, point)
        consecutive = stride == 1 and all(point.values[value].lanes == 1 for value, _ in at.loaded)
        return self.pointers[access] + self.offset(at, point, 0 if consecutive else stride)

    def load(self, access: int, point: _Point, guard: Value | None = None) -> Value:
        at = self.code.accesses[access][1]
        stride, is_affine = self.stride(at, point), all(point.values[value].lanes == 1 for value, _ in at.loaded)
        if is_affine and stride == 0:
            return self.address(access, point).load(1, None if guard is None else guard.any())
        mask = both(point.mask, guard)
        if is_affine and stride in NEAR_STRIDES:
            return (self.pointers[access] + self.offset(at, point, 0)).load_every(stride, point.lanes, mask)
        if is_affine and stride != 1 and mask is None and point.lanes <= _MAX_INSERTED:
            first = self.pointers[access] + self.offset(at, point, 0)
            return from_lanes([first[self.size(stride) * lane] for lane in range(point.lanes)])
        if (distance := dict(self.walk.lookahead).get(access)) is not None:
            (self.in_memory_order(access, point) + self.size(distance)).prefetch(point.lanes, level=2)
        return self.address(access, point).load(point.lanes, mask)

    def in_memory_order(self, access: int, point: _Point) -> Pointer:
        """How far an access would have come by now, had it gone through a strip's rows one after another."""
        if self.strip is None or self.walk.strip is None or len(point.counters) < len(self.code.extents):
            return self.address(access, point)
        (*outer, column, row), first = point.counters, self.strip[0]
        corner = replace(point, counters=(*outer, self.function.constant(0), first))
        return self.address(access, corner) + (column * self.walk.strip + (row - first) * point.lanes)

    def return_if_failed(self) -> None:
        for fault in self.faults:
            with self.function.when(fault.atomic_load().ne(0), rarely=True):
                self.function.ret(1)

    def require(self, fault: Pointer, point: _Point, holds: Value, culprit: Value) -> Value:
        function = self.function
        fails = ~holds if point.mask is None else ~holds & point.mask
        with (
            function.when(fails.any(), rarely=True),
            function.loop(0, fails.lanes) as lane,
            function.when(fails.lane(lane)),
            function.when(fault.atomic("xchg", 1).eq(0)),  # the first culprit is the one to report
        ):
            fault[1] = culprit.lane(lane)
        return holds


def _for_components(mask: Value, count: int, number: int) -> Value:
    """The mask for one of `count` vectors into which as many were interleaved."""
    if isinstance(mask, Prefix):
        return (mask.count * count - number * mask.lanes).first_lanes(mask.lanes)
    return mask.shuffle(mask, [(number * mask.lanes + lane) // count for lane in range(mask.lanes)])


def _combined(result: Result, first: Value, second: Value) -> Value:
    assert isinstance(result.combine, Elementwise)
    value: Any = result.combine.scalar(first, second)
    assert isinstance(value, Value)
    return value


def _parameters(item: Any) -> list[Parameter]:
    if isinstance(item, Parameter):
        return [item]
    return [found for part in item for found in _parameters(part)] if isinstance(item, tuple) else []
