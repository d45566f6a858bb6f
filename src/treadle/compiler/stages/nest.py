"""Loop nests: what one computes, and apart from that, how its loops are walked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from treadle.compiler.machine import Machine
from treadle.compiler.stages.stage import Access, Index, Stage, Tensor
from treadle.ir.dtypes import DType, float64, is_inexact
from treadle.ir.graph.node import Node, Primitive
from treadle.ir.loops.language import Expression
from treadle.ir.memo import cached_property
from treadle.ir.shapes.sizes import Shape, Size, product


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
    | require  | condition, culprit | a position in `checks`    |
    """

    kind: Literal["load", "literal", "carried", "position", "negative", "apply", "require"]
    dtype: DType
    operands: tuple[Expression, ...]
    detail: Any = None

    @property
    def has_index(self) -> bool:
        return self.kind in ("position", "negative")


class Result(NamedTuple):
    """What a nest writes through one access. The reduced loops fold the value into one element by `combine`.

    With `combine` and nothing reduced, the value is combined with what the target already holds. With
    reduced loops and no `combine`, the nest is *running*: each step writes its value, and the next carries it.
    """

    value: Expression
    combine: Primitive | None = None


class Prefetch(NamedTuple):
    """Fetch what some `accesses` will touch when the loop `axis` is `steps` further on."""

    accesses: tuple[int, ...]
    #: The instructions that their addresses need, which are run a second time for that later step.
    instructions: frozenset[Expression]
    axis: int
    steps: int


class LoopSchedule(NamedTuple):
    """How a nest's loops are vectorised, tiled and unrolled, once they are in order. See `schedule/loops.py`."""

    #: The outer loops whose steps can be shared out.
    row_axes: int = 0
    #: Whether lanes run along the last reduced loop, rather than along the last other one.
    along_reduction: bool = False
    #: The vectorised loop, or None if lanes could conflict and have little to compute.
    vector_axis: int | None = None
    lanes: int = 1
    #: Whether lanes may conflict, and so are computed together but written one by one.
    stores_in_turn: bool = False
    #: The vectors in flight at once, to hide latency.
    interleave: int = 1
    #: Whether it reads along its last loop and writes along the one before, so that tiles should be transposed.
    is_tiled: bool = False
    #: If set, the reduced loop goes this many steps at a time across all the columns, whose sums wait in the target.
    strip: int | None = None
    #: Tests of position that change only at the ends of the vector loop, each with its value between those borders.
    peeled: tuple[tuple[Expression, bool], ...] = ()
    prefetch: Prefetch | None = None
    #: Accesses, each with a distance. With every vector that one loads, what lies that much further on is prefetched.
    lookahead: tuple[tuple[int, Size], ...] = ()


@dataclass(eq=False)
class Nest(Stage):
    """Computes its body at each point, and writes each result. The last `reduced` loops are those of a reduction."""

    body: tuple[Instruction, ...]
    results: tuple[Result, ...]
    reduced: int = 0
    #: Whether two points may write the same element.
    collides: bool = False
    #: For a reduction cut into uneven chunks: the first reduced loop stops where, with the loop
    #: `ragged[0]` counting chunks, it reaches `ragged[1]` in all.
    ragged: tuple[int, Size] | None = None
    #: The condition for writing, if there is one.
    guard: Expression | None = None
    checks: tuple[Node, ...] = ()
    walk: LoopSchedule = field(default=LoopSchedule())

    @classmethod
    def copying(cls, node: Node, extents: Shape, target: Access, source: Access) -> Nest:
        return cls((node,), extents, (target, source), (Instruction("load", target.tensor.dtype, (), 1),), (Result(0),))

    def with_indices(self, change: Callable[[Index], Index]) -> Nest:
        body = tuple(step._replace(detail=change(step.detail)) if step.has_index else step for step in self.body)
        return replace(self, accesses=tuple(Access(tensor, change(at)) for tensor, at in self.accesses), body=body)

    def with_loops(self, order: Sequence[int]) -> Nest:
        """The nest with only these loops, in this order."""
        nest = self.with_indices(lambda at: at._replace(strides=tuple([at.strides[axis] for axis in order])))
        nest.extents = tuple([self.extents[axis] for axis in order])
        return nest

    @property
    def kind(self) -> str:
        moves_only = self.reads and all(step.kind == "load" for step in self.body) and len(self.body) <= self.written
        return "reduce" if self.reduced else "copy" if moves_only else "map"

    @property
    def written(self) -> int:
        return len(self.results)

    @property
    def combine(self) -> Primitive | None:
        """The first result's `combine`. If that is None, so are the others."""
        return self.results[0].combine

    @property
    def free_axes(self) -> int:
        return len(self.extents) - self.reduced

    @property
    def row_axes(self) -> int:
        return self.walk.row_axes

    @property
    def checked(self) -> tuple[Node, ...]:
        return self.checks

    @property
    def arithmetic(self) -> int:
        """The vector instructions at each point, roughly."""
        return sum(step.detail[0].cost for step in self.body if step.kind == "apply")

    @cached_property
    def cycles(self) -> Size:
        traffic = sum(8 if access.at.loaded else 1 for access in self.accesses) * self.target.dtype.itemsize
        doubles = sum(step.detail[0].cost for step in self.body if step.kind == "apply" and step.dtype is float64)
        return product(self.extents) * (self.arithmetic + doubles + traffic) // 24

    @property
    def flops(self) -> Size:
        each = sum(step.kind == "apply" and is_inexact(step.dtype) and step.detail[0].cost > 0 for step in self.body)
        combining = sum(is_inexact(tensor.dtype) for tensor, _ in self.writes) if self.combine else 0
        return product(self.extents) * (each + combining)

    @property
    def is_ordered(self) -> bool:
        return self.collides and self.alignment(self.accesses[0]) != self.rows

    @property
    def is_running(self) -> bool:
        return bool(self.reduced) and self.combine is None

    @property
    def is_copy(self) -> bool:
        is_lone = len(self.body) == self.written == 1 and self.combine is None
        return is_lone and [a.at for a in self.reads] == [self.accesses[0].at]

    def min_block(self, machine: Machine) -> int:
        """If rows are vector lanes, enough of them to fill a few vectors."""
        if self.walk.along_reduction:
            return 1
        lanes = machine.enough_rows
        return 4 * lanes if self.walk.is_tiled else 16 * lanes if self.row_axes == self.free_axes else 1

    def separating_axes(self, access: Access, most: int) -> int:
        """The last chunk of a ragged reduction stops short, so the loops outside the chunks see one whole loop."""
        found = super().separating_axes(access, most)
        if self.ragged is None or found >= (chunks := self.ragged[0]):
            return found
        strides, extents = access.at.strides, list(self.extents)
        if strides[chunks] != strides[self.free_axes] * extents[self.free_axes]:
            return found
        extents[chunks], extents[self.free_axes] = 1, self.ragged[1]
        return replace(self, extents=tuple(extents), ragged=None).separating_axes(access, min(most, chunks))

    def reads_in_step(self, source: Tensor, target: Tensor) -> bool:
        """Whether `source` is read only at the elements being written. At each point, all loads precede any store."""
        if not (reads := [at for tensor, at in self.reads if tensor is source]):
            return True
        is_elementwise = self.combine is None and not self.collides
        written = [
            at for tensor, at in self.writes if tensor is target and tensor.dtype.itemsize == source.dtype.itemsize
        ]
        return is_elementwise and all(at in written for at in reads)

    def touched(self, access: Access) -> Size:
        strides, _, loaded, _ = access.at
        return product(extent for extent, stride in zip(self.extents, strides) if stride != 0 or loaded)


def loop_dependencies(body: Sequence[Instruction], accesses: Sequence[Index]) -> list[set[int]]:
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
