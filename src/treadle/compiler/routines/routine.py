"""Routines: stages that are hand-written algorithms, and what the compiler must know to schedule one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.machine import Machine
from treadle.compiler.stages.counts import Measure, Number, ceiling, larger, less, rounded_up, select
from treadle.compiler.stages.stage import Access, Index, Stage, Tensor
from treadle.ir.graph.node import Bundle, Node, Primitive
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, product, strides_of


class Blocking(NamedTuple):
    """How a kernel's rows are cut into tasks. No choice of it changes a result."""

    rows: Number
    block: Number  # the rows in one task
    is_parallel: Number
    #: Whatever else a routine that chose its own blocking must tell its code.
    detail: Number | None = None


def balanced(rows: Number, block: Number, threads: Number) -> Number:
    """A block no larger than about this, that gives each thread the same number of tasks."""
    block = ceiling(rows, larger(rounded_up(ceiling(rows, block), threads), 1))
    return select(less(1024, block), rounded_up(block, 64), larger(block, 1))


@dataclass(eq=False)
class Routine(Stage):
    """The stage for the nodes of a primitive `op`, on each backend that has registered code for it.

    A subclass gives its `cycles`. By default its loops are the axes of its first operand, its rows are all but the
    last of those, and each operand and result is divided evenly among the rows. It may also override `min_block`,
    `scratch_bytes`, `alignment` and whatever else `Stage` declares.
    """

    op: ClassVar[Primitive]
    #: The positions of the operands that every row may read in full.
    shared_operands: ClassVar[tuple[int, ...]] = ()

    @classmethod
    def accepts(cls, node: Node) -> bool:
        """Whether it can compute this node. A composite that it cannot is decomposed."""
        return True

    @classmethod
    def domain(cls, node: Node) -> Shape:
        return node.inputs[0].shape

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        stage = cls((node,), cls.domain(node), ())
        operands = [(lowering.in_memory(x), n in cls.shared_operands) for n, x in enumerate(node.inputs)]
        results = [(tensor, False) for tensor in lowering.results_of(node)]
        stage.accesses = tuple(stage.by_rows(*pair) for pair in results + operands)
        return stage

    def by_rows(self, tensor: Tensor, is_shared: bool = False) -> Access:
        """An access in which each row has an equal part of the tensor to itself, unless it `is_shared`."""
        part = 0 if is_shared else exact_quotient(tensor.size, self.rows)
        assert part is not None, f"The {self.rows} rows of {self.kind} do not divide {tensor.size} elements."
        strides = [stride * part for stride in strides_of(self.extents[: self.row_axes])]
        return Access(tensor, Index((*strides, *[0] * (len(self.extents) - self.row_axes))))

    @property
    def kind(self) -> str:
        return self.op.name

    @property
    def written(self) -> int:
        node = self.nodes[0]
        return len(node.types) if isinstance(node, Bundle) else 1

    @property
    def row_axes(self) -> int:
        return len(self.extents) - 1

    @property
    def points(self) -> Size:
        return product(self.extents)

    def best_block(self, machine: Machine) -> int:
        """If it is compute bound, the rows that it would like at a time."""
        return self.min_block(machine)

    def prefers_own_kernel(self, machine: Machine) -> bool:
        """Whether it shares out its work better by `own_blocking` than by rows."""
        return False

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking | None:
        """For a kernel of this stage alone, if it has a better way than that of any other."""
        return None
