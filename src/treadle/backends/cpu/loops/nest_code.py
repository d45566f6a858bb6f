"""What the code of a nest depends on. Nests that agree in this share one compiled function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.loops.nest_emitter import NestEmitter, Parameter
from treadle.compiler.schedule.transposition import NEAR_STRIDES
from treadle.compiler.stages.nest import Instruction, LoopSchedule, Nest, Result
from treadle.compiler.stages.stage import Index
from treadle.ir.dtypes import SIGNED, DType, int64, is_complex, is_float
from treadle.ir.shapes.sizes import Size, hint


class NestCode(NamedTuple):
    """A `Nest` without its tensors and offsets. Each size in it is an int or a `Parameter`."""

    extents: tuple[Any, ...]
    reduced: int
    accesses: tuple[tuple[DType, Index], ...]
    body: tuple[Instruction, ...]
    results: tuple[Result, ...]
    guard: int | None
    ragged: tuple[int, Any] | None
    walk: LoopSchedule
    is_copy: bool
    #: The runs of results that alternate in one tensor and fill it, so that whole vectors of them can be stored.
    interleaves: tuple[range, ...]

    def emit(self, entry: Entry) -> None:
        f, operands = entry.f, entry.operands
        pointers = [operands[position].pointer(dtype) for position, (dtype, _) in enumerate(self.accesses)]
        if self.is_copy:
            with f.when(operands[0].eq(operands[1])):
                f.ret()
        checks = len({step.detail for step in self.body if step.kind == "require"})
        faults = [operands[len(pointers) + number].pointer(int64) for number in range(checks)]
        emitter = NestEmitter(f, self, pointers, entry.sizes, faults)
        emitter.emit(entry.begin, entry.end)
        emitter.return_if_failed()


def describe_nest(nest: Nest, specialize: bool) -> tuple[NestCode, list[Size]]:
    """The nest's code, and the values of its parameters."""
    parameters: list[Size] = []
    walk = nest.walk

    def size(value: Size, built_in: tuple[int, ...] = (-1, 0, 1)) -> Any:
        if isinstance(value, int) and (specialize or value in built_in):
            return value
        parameters.append(value)
        return Parameter(len(parameters) - 1)

    def index(at: Index) -> Index:
        loaded = tuple([(value, size(scale)) for value, scale in at.loaded])
        strides = (
            size(s, (0, 1, *NEAR_STRIDES)) if n == walk.vector_axis else size(s) for n, s in enumerate(at.strides)
        )
        return Index(tuple(strides), size(at.offset), loaded)

    def instruction(step: Instruction) -> Instruction:
        # LLVM gains from knowing an integer, such as a divisor, but only if there is much to do.
        is_parameter = is_float(step.dtype) or (hint(nest.cycles) < 1000 and not is_complex(step.dtype))
        if step.kind == "literal" and is_parameter:
            parameters.append(int(step.detail.array.view(SIGNED[step.dtype.itemsize])))
            return step._replace(detail=Parameter(len(parameters) - 1))
        return step._replace(detail=index(step.detail)) if step.has_index else step

    extents = tuple(map(size, nest.extents))
    if walk.vector_axis is not None and isinstance(extent := extents[walk.vector_axis], int):
        lanes, interleave = min(walk.lanes, 1 << (max(extent, 2) - 1).bit_length()), walk.interleave
        most = extent if walk.along_reduction else 2 * extent - 1  # a free loop's tail is one wide vector
        while interleave > 1 and interleave * lanes > most:
            interleave //= 2
        walk = walk._replace(lanes=lanes, interleave=interleave)
    walk = walk._replace(lookahead=tuple([(access, size(distance)) for access, distance in walk.lookahead]))
    code = NestCode(
        extents,
        nest.reduced,
        tuple([(tensor.dtype, index(at._replace(offset=0))) for tensor, at in nest.accesses]),
        tuple(map(instruction, nest.body)),
        nest.results,
        nest.guard,
        nest.ragged and (nest.ragged[0], size(nest.ragged[1])),
        walk,
        nest.is_copy,
        tuple(_interleaved_runs(nest)),
    )
    return code, parameters


def _interleaved_runs(nest: Nest) -> Iterator[range]:
    axis, start = nest.walk.vector_axis, 0
    while axis is not None and start < nest.written and (nest.reduced or not nest.combine):
        tensor, first = nest.writes[start]
        count = step if isinstance(step := first.strides[axis], int) and 1 < step <= nest.written else 1
        run = tuple((tensor, first._replace(offset=first.offset + n)) for n in range(count))
        if count > 1 and nest.writes[start : start + count] == run:
            yield range(start, start + count)
            start += count - 1
        start += 1
