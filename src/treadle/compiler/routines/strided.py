"""Routines that read their operands where they lie, through whatever views, by a stride for each loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.routines.routine import Routine
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import ZERO, Affine, Counter
from treadle.ir.shapes.sizes import Shape, Size, hint, product


class Operand(NamedTuple):
    tensor: Tensor
    address: Affine
    #: The stored scalars that the address depends on, as that of `cache[layer]` does, and the stride of each.
    shifts: tuple[tuple[Tensor, Size], ...] = ()

    def stride(self, axis: Affine) -> Size:
        """How far the address moves along an axis, or along its innermost loop if it has been split."""
        return next((self.address.terms.get(counter, 0) for counter, scale in axis.terms.items() if scale == 1), 0)

    def is_strided(self, *axes: Affine) -> bool:
        """Whether the address moves by one fixed stride along each of these axes."""
        terms = self.address.terms
        return all(terms.get(c, 0) == self.stride(axis) * scale for axis in axes for c, scale in axis.terms.items())


def addressed(builder: Builder, node: Node, at: Sequence[Affine]) -> Operand:
    """Where an element of a view lies. What it is a view of must be stored."""
    step = builder.body[builder.read(node, at)]
    if step.kind != "load" or step.operands:
        while node.op.is_view:
            node = node.inputs[0]
        raise NeedsMemory(node)
    tensor, address = step.detail
    loaded = [(builder.body[counter.position], scale) for counter, scale in address.terms.items() if counter.loaded]
    if any(x.kind != "load" or x.operands or x.detail[1] != ZERO for x, _ in loaded):
        raise NeedsMemory(node)
    return Operand(tensor, address, tuple((x.detail[0], scale) for x, scale in loaded))


def matrix(builder: Builder, node: Node, at: Sequence[Affine], *, axes: int = 2, by_rows: bool = False) -> Operand:
    """An operand with a stride for each of its last `axes`. With `by_rows`, the last stride is 0 or 1."""
    operand = addressed(builder, node, at)
    if not operand.is_strided(*at[-axes:]) or (by_rows and operand.stride(at[-1]) not in (0, 1)):
        raise NeedsMemory(node)
    return operand


def image(builder: Builder, node: Node, at: Sequence[Affine], axes: int = 3) -> Operand:
    """An operand with a stride for each of its last `axes`, of which the last is contiguous."""
    operand = matrix(builder, node, at, axes=axes)
    if at[-1] != ZERO and operand.stride(at[-1]) != 1:
        raise NeedsMemory(node)
    return operand


@dataclass(eq=False)
class StridedRoutine(Routine):
    """Its loops are any number of batch axes, and then the `core_axes`, which its code knows by name."""

    core_axes: ClassVar[int]
    #: The last accesses are int64 scalars. For each, which other access it moves, and by what stride.
    shifts: tuple[tuple[int, Size], ...] = ()

    @classmethod
    def over(
        cls, lowering: Lowering, node: Node, domain: Shape, locate: Callable[[Builder, list[Affine]], list[Operand]]
    ) -> Self:
        """The stage whose results and operands `locate` finds. It is called until what it needs is stored."""
        operands: list[Operand] = []
        core: list[Affine] = []

        def body(builder: Builder, at: list[Affine]) -> None:
            core[:], operands[:] = at[-cls.core_axes :], locate(builder, at)

        builder, loops = lowering.build(node, domain, body)
        first = len(domain) - cls.core_axes
        batch = [Counter(position, extent) for position, (axis, extent) in enumerate(loops) if axis < first]
        axes = [*(Affine({counter: 1}) for counter in batch), *core]
        accesses = [Access(x.tensor, Index(tuple(map(x.stride, axes)), x.address.offset)) for x in operands]
        accesses += [Access(tensor, Index((0,) * len(axes))) for x in operands for tensor, _ in x.shifts]
        stage = cls(tuple(builder.fused), (*(counter.extent for counter in batch), *domain[first:]), tuple(accesses))
        stage.shifts = tuple((number, stride) for number, x in enumerate(operands) for _, stride in x.shifts)
        return stage

    @property
    def operands(self) -> tuple[Access, ...]:
        """The accesses other than the shifts."""
        return self.accesses[: len(self.accesses) - len(self.shifts)]

    def alignment(self, access: Access) -> Size:
        """By default no block of rows is known to keep to its own part of a tensor."""
        return 1

    def touched(self, access: Access) -> Size:
        reached = product(extent for extent, stride in zip(self.extents, access.at.strides) if stride != 0)
        return min(reached, access.tensor.size, key=hint)
