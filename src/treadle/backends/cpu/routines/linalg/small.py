"""The code for stacks of small matrices: a vector's worth are read, worked on together and written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.shuffles import from_lanes, joined
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.linalg import elimination, householder, implicit_ql, jacobi
from treadle.backends.cpu.routines.linalg.lanes import Lanes, Matrices, Position
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.routines.small_matrices import Layout, Method, SmallMatrices
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import float64, is_complex, widest

#: The most `SmallMatrices.work` to unroll. More would take long to compile, and spill.
_MAX_UNROLLED = 512
_BYTES_AHEAD = 4096

#: Each takes the operands and then the method's options.
_METHODS: dict[str, Callable[..., Sequence[Any]]] = {
    method.__name__: method
    for method in (
        elimination.cholesky,
        elimination.lu,
        elimination.triangular,
        elimination.solve,
        elimination.det,
        elimination.slogdet,
        elimination.cofactors,
        elimination.cofactor_derivative,
        householder.qr,
        implicit_ql.symmetric_eigh,
        jacobi.eigh,
        jacobi.eigvalsh,
    )
}


@dataclass(frozen=True)
class SmallMatricesCode(RoutineCode, routine=SmallMatrices):
    method: Method
    layouts: tuple[Layout, ...]
    lanes: int
    is_unrolled: bool

    @classmethod
    def describe(
        cls, stage: SmallMatrices, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[SmallMatricesCode, Sequence[Number]]:
        """The sizes are the strides from one matrix to the next."""
        dtypes = tuple(tensor.dtype for tensor, _ in stage.accesses)
        is_unrolled = stage.work * (4 if is_complex(dtypes[-1]) else 1) <= _MAX_UNROLLED
        code = cls(dtypes, stage.method, stage.layouts, stage.lanes(machine), is_unrolled)
        return code, [measure(at.strides[0]) for _, at in stage.accesses]

    def emit(self, entry: Entry) -> None:
        """Lanes past the end do the last matrix again, so nothing needs a mask."""
        f, written = entry.f, len(self.method.results)
        lanes, pointers = Lanes(f, self.lanes, self.is_unrolled), self.pointers(entry)
        strides = [entry.sizes[position] for position in range(len(pointers))]
        with f.loop(entry.begin, entry.end, self.lanes) as first:
            numbers = [first, *((first + lane).at_most(entry.end - 1) for lane in range(1, self.lanes))]
            stacks = [
                _Stack([start + number * stride for number in numbers], layout)
                for start, stride, layout in zip(pointers, strides, self.layouts)
            ]
            for stack, stride in zip(stacks[written:], strides[written:]) if self.lanes > 1 else ():
                stack.prefetch(stride)
            operands = [stack.read(lanes) for stack in stacks[written:]]
            results = _METHODS[self.method.name](*operands, *self.method.options)
            if self.method.can_fail:
                with f.when(results[-1].any(), rarely=True):
                    for x in results[:-1]:
                        for at in lanes.grid(x.rows, x.columns):
                            x[at] = results[-1].select(math.nan, x[at])
            for stack, result in zip(stacks, results):
                for at in lanes.grid(*stack.layout[:2]):
                    stack[at] = result[at] if isinstance(result, Matrices) else result


@dataclass
class _Stack:
    """The matrices of the lanes, where they lie in memory."""

    starts: list[Pointer]
    layout: Layout

    def _places(self, i: Position, j: Position) -> list[Pointer]:
        offset = i * self.layout.row_stride + j * self.layout.column_stride
        return [start + offset for start in self.starts]

    def prefetch(self, stride: Value) -> None:
        """Ask for later matrices. The lanes read theirs side by side, which the hardware cannot follow."""
        elements, first = len(self.starts) * self.layout.rows * self.layout.columns, self.starts[0]
        if elements * first.dtype.itemsize <= _BYTES_AHEAD:
            (first + stride * len(self.starts) * (_BYTES_AHEAD // (elements * first.dtype.itemsize))).prefetch(elements)

    def read(self, lanes: Lanes) -> Matrices:
        def element(i: Position, j: Position) -> Value:
            return from_lanes([place.load() for place in self._places(i, j)])

        (rows, columns, *strides), dtype = self.layout, self.starts[0].dtype
        if not (lanes.is_unrolled and lanes.count > 2 and strides == [columns, 1] and dtype is float64):
            return Matrices.of(lanes, rows, columns, widest(dtype), element)
        elements = [x for first in range(0, rows * columns - 1, 2) for x in self._neighbours(first)]
        elements += [element(rows - 1, columns - 1)] * (rows * columns % 2)
        return Matrices.of(lanes, rows, columns, dtype, lambda i, j: elements[i * columns + j])

    def _neighbours(self, first: int) -> list[Value]:
        """Two elements that lie side by side, with half as many loads and shuffles as they would take apart."""
        count, pairs = len(self.starts), [(start + first).load(2) for start in self.starts]
        while len(pairs) > 2:  # one vector for the even lanes, and one for the odd
            pairs = [joined(pairs[n + odd], pairs[n + odd + 2]) for n in range(0, len(pairs), 4) for odd in (0, 1)]
        return [pairs[0].shuffle(pairs[1], [n - n % 2 + part + n % 2 * count for n in range(count)]) for part in (0, 1)]

    def __setitem__(self, at: tuple[Position, Position], value: Value) -> None:
        parts = value.cast(self.starts[0].dtype).parts
        for lane, place in enumerate(self._places(*at)):
            place.store(Value.of_parts(*(part.lane(lane) for part in parts)))
