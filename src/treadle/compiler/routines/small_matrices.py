"""Stacks of matrices so small that the code is made for their sizes: factorisations, solves and products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from treadle.compiler.lowering.coordinates import NeedsSplit
from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import LoweredBundle, Routine
from treadle.compiler.routines.strided import Operand, matrix
from treadle.compiler.stages.stage import Access, Index
from treadle.ir.dtypes import DType, bool_, float64
from treadle.ir.graph.node import Node, Type
from treadle.ir.loops.language import Affine, Counter
from treadle.ir.shapes.sizes import Shape, Size, hint, product, same

#: The work of solving a 4x4 system for one column.
_TINY = 80
#: The limits of a small product.
_MAX_SIDE, _MAX_MULTIPLICATIONS = 16, 512


class Method(NamedTuple):
    """An algorithm that the backend knows by name, and what it gives for one matrix."""

    name: str
    results: tuple[Type, ...]
    options: tuple[Any, ...] = ()
    #: How many times as long as an elimination it takes.
    cost: int = 1
    #: Whether it branches so much that it takes one matrix at a time.
    is_scalar: bool = False

    @property
    def can_fail(self) -> bool:
        """Whether its last result says which matrices failed. Their other results are NaN."""
        return self.results[-1].dtype is bool_


class OnSmall(LoweredBundle):
    """A method, applied to stacks of the shape `(count, rows, columns)`. Only the count may be dynamic."""

    attr_names = ("method",)

    def __init__(self, name: str) -> None:
        self.name = name

    def infer_results(self, inputs: Sequence[Node], method: Method) -> list[Type]:
        return [Type((inputs[0].shape[0], *shape), dtype) for shape, dtype in method.results]

    def label(self, node: Node) -> str:
        name: str = node.attrs[0].name
        return name


lanewise, small_matmul = OnSmall("small_matrices"), OnSmall("small_matmul")


class Layout(NamedTuple):
    """The sizes and strides of a stack's matrices."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int


@dataclass(eq=False)
class SmallMatrices(Routine):
    """Its one loop is over the stack. The operands are read through their views."""

    op = lanewise
    #: Those of the results, and then of the operands.
    layouts: tuple[Layout, ...] = ()

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        stage = cls((node,), node.inputs[0].shape[:1], ())
        for tensor, (shape, _) in zip(lowering.results_of(node), node.attrs[0].results):
            rows, columns = (1, 1, *shape)[-2:]
            stage.accesses += (Access(tensor, Index((rows * columns,))),)
            stage.layouts += (Layout(rows, columns, columns, 1),)
        for x in node.inputs:
            operand, (step, *strides) = _located(lowering, node, x)
            stage.accesses += (Access(operand.tensor, Index((step,), operand.address.offset)),)
            stage.layouts += (Layout(*map(hint, (*x.shape[1:], *strides))),)
        return stage

    @property
    def method(self) -> Method:
        method: Method = self.nodes[0].attrs[0]
        return method

    @property
    def kind(self) -> str:
        return f"small {self.method.name}"

    @property
    def row_axes(self) -> int:
        return 1

    @property
    def work(self) -> int:
        """About how many multiplications one matrix takes."""
        operands = self.layouts[self.written :]
        return min(operands[0][:2]) * sum(rows * columns for rows, columns, *_ in operands)

    @property
    def cycles(self) -> Size:
        return self.rows * (self.work * self.method.cost // 8 + 4)

    def lanes(self, machine: Machine) -> int:
        """The smallest matrices have so little to do at once that two vectors of them go together."""
        if self.method.is_scalar or same(self.rows, 1):
            return 1
        return machine.lanes(float64) * (1 + (self.work <= _TINY and hint(self.rows) > 64))

    def min_block(self, machine: Machine) -> int:
        return 4 * self.lanes(machine)

    def alignment(self, access: Access) -> Size:
        """A matrix keeps to its own part of the tensor unless the stack's axis is not the outermost in memory."""
        (step,), offset, *_ = access.at
        layouts = (layout for own, layout in zip(self.accesses, self.layouts) if own == access)
        reach = (Affine({Counter(0, m): down, Counter(1, n): across}, offset) for m, n, down, across in layouts)
        is_apart = same(step * self.rows, access.tensor.size) and all(each.within(step) for each in reach)
        return self.rows if is_apart else 1


class SmallProducts(SmallMatrices):
    """Matrix products, for which GEMM's driver would take longer to start than to multiply."""

    op = small_matmul

    @classmethod
    def suits(cls, machine: Machine, node: Node) -> bool:
        """Whether a `matmul` has fixed sizes, and few enough multiplications of vectors to unroll."""
        m, n, k = sizes = (*node.shape[-2:], node.inputs[0].shape[-1])
        is_small = all(isinstance(size, int) and size <= _MAX_SIDE for size in sizes)
        return is_small and hint(m * k) * -(-hint(n) // machine.lanes(node.dtype)) <= _MAX_MULTIPLICATIONS

    @property
    def flops(self) -> Size:
        return 2 * self.target.size * self.layouts[1].columns

    @property
    def cycles(self) -> Size:
        return self.flops // 32 + 4 * self.rows


def _located(lowering: Lowering, node: Node, x: Node) -> tuple[Operand, Shape]:
    """Where an operand lies, and its three strides. It is stored if the two of a matrix are not constants."""
    found: list[tuple[Operand, Shape]] = []

    def locate(builder: Builder, at: list[Affine]) -> None:
        try:
            operand = matrix(builder, x, at, axes=3)
        except NeedsSplit:
            raise NeedsMemory(x) from None
        strides = tuple(map(operand.stride, at))
        if operand.shifts or not all(isinstance(stride, int) for stride in strides[1:]):
            raise NeedsMemory(x)
        found.append((operand, strides))

    lowering.build(node, x.shape, locate)
    return found[-1]


def fits_lanes(machine: Machine, shapes: Sequence[Shape], dtype: DType) -> bool:
    """Whether matrices of these shapes, one for each lane, stay close to L1 together."""
    elements = sum(map(product, shapes))
    return isinstance(elements, int) and elements * machine.lanes(float64) * dtype.itemsize <= 2 * machine.l1_budget
