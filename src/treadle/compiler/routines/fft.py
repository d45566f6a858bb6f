"""The FFT of a *group* of lines at once, one in each lane of a vector, so that a butterfly needs no shuffle.

A group is loaded into a *buffer* of vectors, with real and imaginary parts apart, transformed there in place, and
stored. All that depends on the length is data, in a *plan*: the radices, the digit reversal and the twiddle factors.
So one function for each dtype serves every length. The first call makes the plan. For a fixed length it is kept in
static memory, and otherwise each task makes its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Lowered
from treadle.compiler.routines.static import is_worth_keeping, static_memory
from treadle.compiler.routines.strided import Operand, StridedRoutine, addressed
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.dtypes import DType, complex_dtype, is_complex, real_dtype, uint8
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import ZERO, Affine, flatten
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, hint, product, smaller

#: A length with a larger prime factor is transformed as a convolution, by Bluestein's algorithm.
MAX_RADIX = 61
#: The length of that convolution is one of these times a power of two, which is never more than a fifth too long.
PADDED_LENGTHS = (16, 18, 20, 24, 25, 28, 30)
#: Room for a plan's header, with a record for each pass of any length.
_HEADER_BYTES = 2048
_ALIGNMENT = 64


def is_smooth(length: int) -> bool:
    """Whether butterflies alone can transform this length."""
    for radix in range(2, MAX_RADIX + 1):
        while length % radix == 0:
            length //= radix
    return length == 1


class Lines(NamedTuple):
    """A transform along axis 1 of `(before, points, after)`."""

    length: Size
    #: Whether the signal is real, so that its spectrum is cut to `length // 2 + 1` points.
    is_real: bool
    inverse: bool
    lanes: int
    #: The axis whose neighbouring lines make a group: 0 or 2.
    across: int = 2
    #: The result is divided by this, or by its square root.
    divisor: Size = 1
    takes_root: bool = False
    #: For the first half of a four-step transform, the whole length. Point `k` of line `j` of the result is multiplied
    #: by `exp(-2 pi i j k / twist)`, or by its conjugate, and the result is `(before, after, points)`.
    twist: int = 0
    #: For the half of a real four-step transform that meets the spectrum, the whole length. That side is
    #: `(before, fold // 2 + 1)`, and the points beyond its end are the conjugates of their mirror images.
    fold: int = 0

    @property
    def points(self) -> tuple[Size, Size]:
        """How many a line of the operand has, and a line of the result."""
        half = self.length // 2 + 1 if self.is_real else self.length
        return (half, self.length) if self.inverse else (self.length, half)


class Layout(NamedTuple):
    """Offsets in bytes: of the tables in a plan, and then of the parts of a task's working memory."""

    order: Any
    twiddles: Any
    real_twiddles: Any
    chirp: Any
    response: Any
    lane_twists: Any
    group_twists: Any
    plan_bytes: Any
    second_buffer: Any
    own_twists: Any
    own_plan: Any
    work_bytes: Any


def layout_for(lines: Lines, dtype: DType, machine: Machine) -> Layout:
    length, number = lines.length, complex_dtype(dtype).itemsize
    core = length // 2 if lines.is_real and isinstance(length, int) and length % 2 == 0 else length
    may_convolve = not (isinstance(core, int) and is_smooth(core))
    padded = 5 * core // 2 * may_convolve
    slots = (padded if may_convolve else core) + 1
    twisted = hint(lines.points[1]) if lines.twist else 0
    twists = twisted * number * -(-lines.twist // hint(length) // lines.lanes)
    tables = [
        _HEADER_BYTES,
        slots * 8,
        (slots + 16 * MAX_RADIX) * number,
        (length // 4 + 1) * number * lines.is_real,
        core * number * may_convolve,
        padded * number,
        twisted * lines.lanes * number,
        twists if twists <= machine.l2_bytes else 0,
    ]
    plan = _offsets(tables)
    own_plan = 0 if is_worth_keeping(plan[-1], machine) else plan[-1]
    work = [slots * lines.lanes * number, padded * lines.lanes * number, twisted * number, own_plan]
    return Layout(*plan, *_offsets(work))


def _offsets(sizes: Sequence[Size]) -> list[Size]:
    return list(accumulate((size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT for size in sizes))


class TransformLines(Lowered):
    """The operands are the lines, and the address of their plan if it is kept."""

    name = "fft_lines"
    attr_names = (*Lines._fields, "layout", "scratch")

    def __call__(self, x: Node, lines: Lines, machine: Machine) -> Node:
        layout, operands = layout_for(lines, x.dtype, machine), [x]
        if is_worth_keeping(layout.plan_bytes, machine):
            form = ("fft", lines.length, int(lines.is_real), lines.lanes, lines.twist, real_dtype(x.dtype))
            operands.append(static_memory.bind([], ".".join(map(str, form)), layout.plan_bytes))
        most = machine.scratch_bytes * 3 // 4
        scratch = min(layout.work_bytes, most) if isinstance(layout.work_bytes, int) else most
        return self.bind(operands, *lines, tuple(layout), scratch)

    def infer(self, inputs: Sequence[Node], *attrs: Any) -> tuple[Shape, DType]:
        x, lines = inputs[0], Lines(*attrs[:-2])
        dtype = real_dtype(x.dtype) if lines.is_real and lines.inverse else complex_dtype(x.dtype)
        if lines.fold and not lines.inverse:
            return (x.shape[0], lines.fold // 2 + 1), dtype
        after = lines.fold // lines.length // 2 + 1 if lines.fold else x.shape[2]
        return (x.shape[0], *((after, lines.points[1]) if lines.twist else (lines.points[1], after))), dtype


transform_lines = TransformLines()


@dataclass(eq=False)
class Fft(StridedRoutine):
    """The loops are any batch axes, the lines and their points, and a row is a group of lines.

    The accesses are the result, the operand, the plan's address and *spare* memory, for work that does not fit in
    scratch. Where either of the last two is not needed, the operand stands in for it.
    """

    op = transform_lines
    core_axes = 2

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        (x, *plan), (*fields, layout, scratch) = node.inputs, node.attrs
        lines, work = Lines(*fields), Layout(*layout).work_bytes
        outer = (x.shape[0], node.shape[1] if len(x.shape) == 2 else x.shape[2])
        batch, count = outer if lines.across else outer[::-1]
        overflow = work * smaller(work // (scratch + 1), 1) * batch * ((count + lines.lanes - 1) // lines.lanes)
        spare = [] if isinstance(overflow, int) and not overflow else [Tensor(uint8, overflow + 1)]

        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            (before, after), point = at[:2] if lines.across else at[1::-1], at[2]

            def side(tensor: Tensor, shape: Shape) -> Operand:
                if len(shape) == 2:
                    return Operand(tensor, flatten([before, point * (lines.fold // lines.length) + after], shape))
                return Operand(
                    tensor, flatten([before, after, point] if lines.twist else [before, point, after], shape)
                )

            if len(x.shape) == 2:
                source = side(lowering.in_memory(x), x.shape)
            elif not (source := addressed(builder, x, [before, point, after])).is_strided(*at[1:]):
                raise NeedsMemory(x)
            others = [[Operand(y, ZERO) for y in ys] or [source] for ys in (map(lowering.in_memory, plan), spare)]
            return [side(lowering.results_of(node)[0], node.shape), source, *others[0], *others[1]]

        return cls.over(lowering, node, (batch, count, lines.points[0]), locate)

    @property
    def lines(self) -> Lines:
        return Lines(*self.nodes[0].attrs[:-2])

    @property
    def layout(self) -> Layout:
        return Layout(*self.nodes[0].attrs[-2])

    @property
    def has_kept_plan(self) -> bool:
        return self.accesses[2].tensor is not self.accesses[1].tensor

    @property
    def groups(self) -> Size:
        return (self.extents[-2] + self.lines.lanes - 1) // self.lines.lanes

    @property
    def rows(self) -> Size:
        return product(self.extents[:-2]) * self.groups

    @property
    def cycles(self) -> Size:
        length = self.lines.length
        each = (hint(length).bit_length() + 4) * (1 if is_smooth(hint(length)) else 4)
        return self.rows * length * each // (2 if self.lines.is_real else 1)

    @property
    def is_repeatable(self) -> bool:
        """No stage writes the spare memory beforehand, so a second run would keep it live in between."""
        return self.accesses[3].tensor is self.accesses[1].tensor

    def in_reals(self) -> Self:
        """The stage with its strides counted in real numbers, two to a complex one."""
        widths = [1 + is_complex(tensor.dtype) for tensor, _ in self.accesses]
        accesses = [Access(x, Index(tuple(s * n for s in at.strides))) for (x, at), n in zip(self.accesses, widths)]
        return replace(self, accesses=tuple(accesses), shifts=tuple((n, s * widths[n]) for n, s in self.shifts))

    def scratch_bytes(self, machine: Machine) -> int:
        return int(self.nodes[0].attrs[-1])

    def min_block(self, machine: Machine) -> int:
        """A task that makes its own plan should have much to use it for."""
        return 1 if self.has_kept_plan else -(-hint(self.rows) // machine.threads)

    def alignment(self, access: Access) -> Size:
        lines, is_result = self.lines, access is self.accesses[0]
        points = (lines.length + 1) // 2 if lines.fold and is_result != lines.inverse else lines.points[is_result]
        axes = replace(self, extents=(*self.extents[:-1], points)).separating_axes(access, self.row_axes)
        if axes == self.row_axes and not lines.fold and exact_quotient(self.extents[-2], lines.lanes) is not None:
            return self.rows
        return product(self.extents[: min(axes, self.row_axes - 1)])
