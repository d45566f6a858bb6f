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
from treadle.rewrites.composite import Composite


class Lowered(Primitive):
    """A primitive that the compiler makes for a routine. It is never transformed, and reads its operands in memory."""

    is_internal = True

    def needs_stored(self, node: Node, position: int) -> bool:
        return True


class LoweredBundle(Composite):
    """As `Lowered`, with several results."""

    is_internal = True

    def needs_stored(self, node: Node, position: int) -> bool:
        return True


class Blocking(NamedTuple):
    """How a kernel's rows are cut into tasks. No choice of it changes a result."""

    rows: Number
    block: Number  # the rows in one task
    is_parallel: Number
    #: Any further parameter that a routine's `own_blocking` passes to its code.
    detail: Number | None = None


def balanced(rows: Number, block: Number, threads: Number) -> Number:
    """A block size of about `block` at most, which gives each thread the same number of tasks."""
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
        """Whether the routine can compute this node. If not, a composite is decomposed."""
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
        """The preferred number of rows in a block, if the routine is compute bound."""
        return self.min_block(machine)

    def prefers_own_kernel(self, machine: Machine) -> bool:
        """Whether `own_blocking` parallelises the routine better than blocks of rows do."""
        return False

    def own_blocking(self, machine: Machine, measure: Measure, threads: Number) -> Blocking | None:
        """The blocking of a kernel that has only this stage, or None for the default."""
        return None
