"""What the code of a nest depends on. Nests that agree in this share one compiled function."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.target import Target
from treadle.compiler.stages.stage import Index, Instruction, Nest
from treadle.ir.dtypes import SIGNED, DType, float32, is_complex, is_float, real_dtype
from treadle.ir.graph.node import Primitive
from treadle.ir.shapes.sizes import Size, hint


class Parameter(NamedTuple):
    """A size, or the bits of a literal, that the function reads when it runs."""

    position: int


class NestCode(NamedTuple):
    """A `Nest` without its tensors and offsets. Each size in it is an int or a `Parameter`."""

    extents: tuple[Any, ...]
    row_axes: int
    reduced: int
    accesses: tuple[tuple[DType, Index], ...]
    body: tuple[Instruction, ...]
    value: int
    guard: int | None
    combine: Primitive | None
    ragged: tuple[int, Any] | None
    is_copy: bool
    is_tiled: bool
    vector_axis: int | None
    lanes: int
    unroll: int  # vectors in flight at once, to hide latency
    has_avx512: bool


def describe(nest: Nest, target: Target, specialize: bool) -> tuple[NestCode, list[Size]]:
    """The nest's code, and the values of its parameters."""
    parameters: list[Size] = []

    def size(value: Size) -> Any:
        if isinstance(value, int) and (specialize or value in (-1, 0, 1)):
            return value
        parameters.append(value)
        return Parameter(len(parameters) - 1)

    def index(at: Index) -> Index:
        loaded = tuple([(value, size(scale)) for value, scale in at.loaded])
        return Index(tuple(map(size, at.strides)), size(at.offset), loaded)

    def instruction(step: Instruction) -> Instruction:
        # LLVM gains from knowing an integer, such as a divisor, but only if there is much to do.
        is_parameter = is_float(step.dtype) or (hint(nest.cycles) < 1000 and not is_complex(step.dtype))
        if step.kind == "literal" and is_parameter:
            parameters.append(int(step.detail.array.view(SIGNED[step.dtype.itemsize])))
            return step._replace(detail=Parameter(len(parameters) - 1))
        return step._replace(detail=index(step.detail)) if step.has_index else step

    axes = loop_dependencies(nest.body, [access.at for access in nest.accesses])
    vector_axis = _vector_axis(nest, axes)
    extents = tuple(map(size, nest.extents))
    varying = [real_dtype(tensor.dtype) for tensor, at in nest.accesses if vector_axis in index_dependencies(at, axes)]
    lanes = target.lanes(max([float32, *varying], key=lambda dtype: dtype.itemsize))
    cost = sum(step.detail[0].cost for step in nest.body if step.kind == "apply")
    unroll = _unroll(cost, bool(nest.reduced), target)
    if vector_axis is not None and isinstance(extent := extents[vector_axis], int):
        lanes = min(lanes, 1 << (max(extent, 2) - 1).bit_length())
        while unroll > 1 and unroll * lanes > extent:
            unroll //= 2
    code = NestCode(
        extents,
        nest.row_axes,
        nest.reduced,
        tuple([(tensor.dtype, index(at._replace(offset=0))) for tensor, at in nest.accesses]),
        tuple(map(instruction, nest.body)),
        nest.value,
        nest.guard,
        nest.combine,
        nest.ragged and (nest.ragged[0], size(nest.ragged[1])),
        nest.is_copy,
        nest.is_tiled,
        vector_axis,
        lanes,
        unroll,
        target.vector_bytes == 64,
    )
    return code, parameters


def _unroll(cost: int, is_reduction: bool, target: Target) -> int:
    """A reduction, or the polynomial of an elementary function, is a chain of steps that each wait for the last."""
    if cost > 100:
        return 1
    if cost > 12:
        return 2 if target.vector_bytes == 64 else 4
    return 4 if is_reduction else 2


def _vector_axis(nest: Nest, axes: list[set[int]]) -> int | None:
    axis, written = nest.vector_axis, nest.accesses[0].at
    if (
        axis is not None
        and nest.collides
        and (written.strides[axis] == 0 or any(axis in axes[x] for x, _ in written.loaded))
    ):
        return None  # two lanes might write one element
    return axis


def loop_dependencies(body: tuple[Instruction, ...], accesses: list[Index]) -> list[set[int]]:
    """For each instruction, the loops whose counters its value depends on."""
    axes: list[set[int]] = []
    for step in body:
        at = accesses[step.detail] if step.kind == "load" else step.detail if step.has_index else Index(())
        at = Index((1,) * len(accesses[0].strides)) if step.kind == "carried" else at
        axes.append(index_dependencies(at, axes).union(*(axes[operand] for operand in step.operands)))
    return axes


def index_dependencies(at: Index, axes: list[set[int]]) -> set[int]:
    own = {axis for axis, stride in enumerate(at.strides) if stride != 0}
    return own.union(*(axes[value] for value, _ in at.loaded))
