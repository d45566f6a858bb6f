"""Building the body of one nest, by following coordinates back through the nodes fused into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.compiler.lowering.coordinates import divide, guarded_block, unflatten_reshape
from treadle.compiler.stages.nest import Instruction
from treadle.compiler.stages.stage import Tensor
from treadle.ir.dtypes import DType, bool_, int64
from treadle.ir.graph.leaves import Literal
from treadle.ir.graph.node import Node, Primitive
from treadle.ir.loops.language import ZERO, Affine, Counter, Expression, flatten
from treadle.ir.shapes.sizes import Shape, Size, at_most
from treadle.primitives.arithmetic import maximum, minimum
from treadle.primitives.checks import Clamp
from treadle.primitives.effects import checked
from treadle.primitives.elementwise import add, select
from treadle.primitives.logic import and_

#: A coordinate no further than this out of range gives an offset that cannot overflow.
_FAR = 1 << 20


class NeedsMemory(Exception):
    """The node is read in a way that only works once it is stored."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Write(NamedTuple):
    address: Affine
    value: Expression
    combine: Primitive | None = None
    reduces: bool = False
    #: The coordinate along which a value is carried.
    running: Affine | None = None
    #: The condition for writing, if there is one.
    guard: tuple[Expression, ...] = ()
    #: See `Index.block`.
    block: Size | None = None


class Builder:
    """Implements `NestBuilder`. Until the nest is finished, its addresses are `Affine`s."""

    write: Write

    def __init__(self, node: Node, tensor_of: Callable[[Node], Tensor | None]) -> None:
        self.node = node
        self.tensor_of = tensor_of
        self.body: list[Instruction] = []
        self.fused: dict[Node, None] = {node: None}
        #: The `Index.block` of each guarded load.
        self.blocks: dict[Expression, Size | None] = {}
        self._numbers: dict[Instruction, Expression] = {}
        self._elements: dict[tuple[Any, ...], Expression] = {}
        #: The integers that are known to be affine, and so need neither clamping nor a gather.
        self._affine: dict[Expression, Affine] = {}
        #: Inside padding: the condition under which a load is in range.
        self._guard: tuple[Expression, ...] = ()

    def _emit(self, instruction: Instruction) -> Expression:
        number = self._numbers.setdefault(instruction, len(self.body))
        if number == len(self.body):
            self.body.append(instruction)
        return number

    def _load(self, node: Node, tensor: Tensor, at: Sequence[Affine], shape: Shape) -> Expression:
        value = self._emit(Instruction("load", node.dtype, self._guard, (tensor, flatten(at, shape))))
        if self._guard:
            self.blocks[value] = guarded_block(at, shape)
        return self._bounded(node, value)

    def _bounded(self, node: Node, value: Expression) -> Expression:
        """Note the range of a node's element, if it has one that suits an address."""
        if isinstance(node.op, Clamp) and at_most(0, node.attrs[0]):
            self._affine[value] = Affine({Counter(value, node.attrs[1] + 1, loaded=True): 1})
        return value

    def read(self, node: Node, at: Sequence[Affine]) -> Expression:
        tensor = self.tensor_of(node)
        if tensor is not None:
            return self._load(node, tensor, at, node.shape)
        key = (node, self._guard, *at)
        if key not in self._elements:
            self.fused[node] = None
            self._elements[key] = self._bounded(node, node.op.element(self, node, at))
        return self._elements[key]

    def read_reshaped(self, node: Node, shape: Shape, at: Sequence[Affine]) -> Expression:
        tensor = self.tensor_of(node)
        if tensor is not None:
            return self._load(node, tensor, at, shape)
        if node.op is checked:
            return self.read_reshaped(node.inputs[0], shape, at)
        coordinates = unflatten_reshape(at, shape, node.shape)
        if coordinates is None:
            raise NeedsMemory(node)
        return self.read(node, coordinates)

    def read_padded(self, node: Node, at: Sequence[Affine], fill: Expression) -> Expression:
        outer, self._guard = self._guard, self._inside(at, node.shape)
        value, guard, self._guard = self.read(node, at), self._guard, outer
        return value if guard == outer else self.apply(select, node.dtype, [*guard, value, fill])

    def _inside(self, at: Sequence[Affine], shape: Shape) -> tuple[Expression, ...]:
        """The current guard, and-ed with the condition that the coordinates are in range."""
        guard = self._guard
        for coordinate, size in zip(at, shape):
            for excess in (coordinate * -1 + -1, coordinate + -size):
                if not excess.is_at_most(-1):
                    inside = self._emit(Instruction("negative", bool_, (), excess))
                    guard = (self.apply(and_, bool_, [*guard, inside]) if guard else inside,)
        return guard

    def divided(self, node: Node, value: Affine, divisor: int) -> tuple[Affine, Affine]:
        parts = divide(Affine(value.terms), divisor) if isinstance(value.offset, int) else None
        if parts is None:
            raise NeedsMemory(node)
        return parts[0], parts[1] + value.offset

    def coordinate(self, node: Node, at: Sequence[Affine], extent: Size, padded: bool) -> Affine:
        value = self.read(node, at)
        known = self._affine.get(value)
        if known is not None and ((known + _FAR).within(extent + 2 * _FAR) if padded else known.within(extent)):
            return known
        margin = int(padded)  # room to be out of range at either end
        value = self.apply(maximum, int64, [value, self.position(ZERO + -margin)])
        value = self.apply(minimum, int64, [value, self.position(ZERO + (extent - 1 + margin))])
        value = self.apply(add, int64, [value, self.position(ZERO + 1)]) if padded else value
        return Affine({Counter(value, extent + 2 * margin, loaded=True): 1}, -margin)

    def literal(self, literal: Literal) -> Expression:
        value = self._emit(Instruction("literal", literal.array.dtype, (), literal))
        if literal.array.dtype is int64:
            self._affine[value] = ZERO + literal.value
        return value

    def position(self, value: Affine) -> Expression:
        number = self._emit(Instruction("position", int64, (), value))
        self._affine[number] = value
        return number

    def apply(self, op: Primitive, dtype: DType, operands: Sequence[Expression], *attrs: Any) -> Expression:
        value = self._emit(Instruction("apply", dtype, tuple(operands), (op, attrs)))
        if op is add and all(operand in self._affine for operand in operands):
            self._affine[value] = self._affine[operands[0]] + self._affine[operands[1]]
        return value

    def require(self, node: Node, holds: Expression, culprit: Expression) -> None:
        self._emit(Instruction("require", bool_, (holds, culprit), node))

    def store(self, at: Sequence[Affine], value: Expression, combine: Primitive | None = None) -> None:
        shape = self.node.shape
        guard, block = self._inside(at, shape), guarded_block(at, shape)
        self.write = Write(flatten(at, shape), value, combine, guard=guard, block=block)

    def reduce(self, at: Sequence[Affine], value: Expression, combine: Primitive) -> None:
        self.write = Write(flatten(at, self.node.shape), value, combine, reduces=True)

    def carried(self, start: Literal) -> Expression:
        return self._emit(Instruction("carried", start.array.dtype, (), start))

    def store_running(self, at: Sequence[Affine], value: Expression, axis: int) -> None:
        self.write = Write(flatten(at, self.node.shape), value, running=at[axis])
