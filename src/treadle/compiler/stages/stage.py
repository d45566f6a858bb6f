"""Stages: the loops that write one tensor. They are all that a backend must generate code for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from treadle.ir.dtypes import DType
from treadle.ir.graph.node import Node, Primitive
from treadle.ir.loops.language import Affine, Counter, Expression
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, hint, product

#: A last axis up to this long stays whole inside a row, where its trip count is a constant.
_WHOLE_AXIS = 4096
#: Fewer rows than this do not keep the threads busy.
ENOUGH_ROWS = 16
#: The width of the strips in which a product likes its right operand.
PANEL_BYTES = 256


@dataclass(eq=False)
class Tensor:
    """Contiguous memory for `size` elements."""

    dtype: DType
    size: Size

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize


class Index(NamedTuple):
    """An offset, plus a stride for each loop, plus multiples of values that the body computes."""

    strides: Shape
    offset: Size = 0
    loaded: tuple[tuple[Expression, Size], ...] = ()


#: The (extent, stride) of each, outermost first.
Loops = tuple[tuple[Size, Size], ...]


class Access(NamedTuple):
    tensor: Tensor
    at: Index


class Instruction(NamedTuple):
    """One step of a nest's body.

    | kind     | operands           | detail                    |
    |----------|--------------------|---------------------------|
    | load     | a guard, or none   | a position in `accesses`  |
    | literal  |                    | the `Literal`             |
    | carried  |                    | the first step's `Literal`|
    | position |                    | an `Index`, as an int64   |
    | negative |                    | an `Index`: is it below 0?|
    | apply    | the arguments      | (primitive, attributes)   |
    | require  | condition, culprit |                           |
    """

    kind: Literal["load", "literal", "carried", "position", "negative", "apply", "require"]
    dtype: DType
    operands: tuple[Expression, ...]
    detail: Any = None

    @property
    def has_index(self) -> bool:
        return self.kind in ("position", "negative")


@dataclass(eq=False)
class Stage:
    """Loops over `extents` that write `accesses[0]` and read the other accesses.

    The first `row_axes` loops, taken together, number the stage's *rows*. A backend runs any range of
    rows, so that stages can take turns on a block that fits the cache, and threads can share the work.
    """

    nodes: tuple[Node, ...]  # the stored node, and then those fused into it
    extents: Shape
    accesses: tuple[Access, ...]

    #: Whether it does again what an earlier stage did, to save memory.
    is_repeated = False

    def on(self, tensors: Mapping[Tensor, Tensor]) -> Self:
        """The same work on other tensors."""
        twin = copy.copy(self)
        twin.accesses = tuple([Access(tensors[tensor], at) for tensor, at in self.accesses])
        return twin

    @property
    def row_axes(self) -> int:
        raise NotImplementedError

    @property
    def cycles(self) -> Size:
        """A rough measure of its time on one core."""
        raise NotImplementedError

    @property
    def is_ordered(self) -> bool:
        """Whether two rows may write the same element, so that they must run in order."""
        return False

    @property
    def rows(self) -> Size:
        return product(self.extents[: self.row_axes])

    @property
    def target(self) -> Tensor:
        return self.accesses[0].tensor

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)

    @property
    def stands_alone(self) -> bool:
        return False

    @property
    def reads(self) -> tuple[Access, ...]:
        return self.accesses[1:]

    @property
    def can_fail(self) -> bool:
        return self.nodes[0].op.can_fail

    def alignment(self, access: Access) -> Size:
        """The most equal parts that the rows and the tensor split into, each touching only its own."""
        return product(self.extents[: self._separating(access, self.row_axes)])

    def _separating(self, access: Access, most: int) -> int:
        """How many leading loops have steps that each keep to their own part of the tensor."""
        strides, offset, loaded = access.at
        parts: Size = 1
        best = 0
        for axis in range(0 if loaded else most):
            parts = parts * self.extents[axis]
            if exact_quotient(access.tensor.size, parts) != strides[axis]:
                break
            inner = range(axis + 1, len(strides))
            if Affine({Counter(i, self.extents[i]): strides[i] for i in inner}, offset).within(strides[axis]):
                best = axis + 1
        return best


@dataclass(eq=False)
class Nest(Stage):
    """Computes `value` at each point. The last `reduced` loops fold it into one element by `combine`.

    With `combine` and nothing reduced, the value is combined with what the target already holds. With
    reduced loops and no `combine`, the nest is *running*: each step writes its value, and the next carries it.
    """

    body: tuple[Instruction, ...]
    value: Expression
    combine: Primitive | None = None
    reduced: int = 0
    #: Whether memory is more nearly contiguous along the last reduced loop than along the last other one.
    along_reduction: bool = False
    #: Whether two points may write the same element.
    collides: bool = False
    #: For a reduction cut into uneven chunks: the first reduced loop stops where, with the loop
    #: `ragged[0]` counting chunks, it reaches `ragged[1]` in all.
    ragged: tuple[int, Size] | None = None
    #: The condition for writing, if there is one.
    guard: Expression | None = None
    #: Whether it reads along its last loop and writes along the one before, so that squares should be transposed.
    is_tiled: bool = False
    #: Whether it only copies an operand for the nest that computes its node.
    is_preparing: bool = False

    def with_indices(self, change: Callable[[Index], Index]) -> Nest:
        body = tuple(step._replace(detail=change(step.detail)) if step.has_index else step for step in self.body)
        return replace(self, accesses=tuple(Access(tensor, change(at)) for tensor, at in self.accesses), body=body)

    @property
    def can_fail(self) -> bool:
        return super().can_fail and not self.is_preparing

    @property
    def vector_axis(self) -> int | None:
        """The loop along which lanes should run."""
        axis = len(self.extents) - 1 - (0 if self.along_reduction else self.reduced)
        return None if axis < 0 or (self.is_running and self.along_reduction) else axis

    @cached_property
    def row_axes(self) -> int:
        free = self.extents[: len(self.extents) - self.reduced]
        if self.is_tiled:
            return len(free) - 1
        if self.collides and (separate := self._separating(self.accesses[0], len(free) - 1)):
            return separate
        if len(free) < 2 or self.along_reduction or hint(free[-1]) > _WHOLE_AXIS:
            return len(free)
        is_small = hint(self.cycles) < 50_000
        return len(free) - (is_small or hint(product(free[:-1])) >= ENOUGH_ROWS)

    @cached_property
    def cycles(self) -> Size:
        arithmetic = sum(step.detail[0].cost for step in self.body if step.kind == "apply")
        traffic = sum(8 if access.at.loaded else 1 for access in self.accesses) * self.target.dtype.itemsize
        return product(self.extents) * (arithmetic + traffic) // 24

    @property
    def is_ordered(self) -> bool:
        return self.collides and self.alignment(self.accesses[0]) != self.rows

    @property
    def is_running(self) -> bool:
        return bool(self.reduced) and self.combine is None

    @property
    def is_copy(self) -> bool:
        """Whether it only copies elements to the same positions, and so has nothing to do in place."""
        return len(self.body) == 1 and self.combine is None and [a.at for a in self.reads] == [self.accesses[0].at]


@dataclass(eq=False)
class Gemm(Stage):
    """A matrix product. The loops are `(*batch, m, n, k)`, and the accesses are result, left, right."""

    #: If the left operand is a view that no two strides describe, as the windows of a convolution are:
    #: the loops that its rows are made of, and those of its inner axis.
    left_loops: tuple[Loops, Loops] | None = None
    #: If the right operand lies in panels of `PANEL_BYTES` of columns, the stride from one panel to the next.
    panel_stride: Size | None = None
    #: Any further accesses are int64 scalars. For each, which operand it moves, and by what stride.
    shifts: tuple[tuple[int, Size], ...] = ()

    def alignment(self, access: Access) -> Size:
        moved = [operand for operand, _ in self.shifts]
        moved += [1] * bool(self.left_loops) + [2] * (self.panel_stride is not None)
        return 1 if any(access is self.accesses[operand] for operand in moved) else super().alignment(access)

    @property
    def row_axes(self) -> int:
        return len(self.extents) - 2

    @cached_property
    def cycles(self) -> Size:
        return product(self.extents) * self.target.dtype.itemsize // 96


@dataclass(eq=False)
class Sort(Stage):
    """The loops are (rows, length), and the accesses are the positions, the uint32 keys and spare memory."""

    @property
    def row_axes(self) -> int:
        return 1

    @cached_property
    def cycles(self) -> Size:
        return product(self.extents) * 20
