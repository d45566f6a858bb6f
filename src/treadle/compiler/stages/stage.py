"""Tensors, and what every stage that writes them must tell the compiler."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from treadle.compiler.machine import Machine
from treadle.ir.dtypes import DType
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import Affine, Counter, Expression
from treadle.ir.shapes.sizes import Shape, Size, exact_quotient, product


@dataclass(eq=False)
class Tensor:
    """Contiguous memory for `size` elements."""

    dtype: DType
    size: Size

    @classmethod
    def for_node(cls, node: Node) -> Tensor:
        return cls(node.dtype, product(node.shape))

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize


class Index(NamedTuple):
    """An offset, plus a stride for each loop, plus multiples of values that the body computes."""

    strides: Shape
    offset: Size = 0
    loaded: tuple[tuple[Expression, Size], ...] = ()
    #: For a guarded access, as to padding: the strides that are multiples of this pick a block of as many elements,
    #: and wherever the guard holds, the offset and the other strides stay inside it.
    block: Size | None = None

    def picks_block(self, axis: int) -> bool:
        return self.block is None or exact_quotient(self.strides[axis], self.block) is not None


class Access(NamedTuple):
    tensor: Tensor
    at: Index


@dataclass(eq=False)
class Stage:
    """Loops over `extents` that write the first `written` accesses, and read the others.

    The first `row_axes` loops, taken together, number the stage's *rows*. A backend runs any range of
    rows, so that stages can take turns on a block that fits the cache, and threads can share the work.
    """

    nodes: tuple[Node, ...]  # the stored node, and then those fused into it
    extents: Shape
    accesses: tuple[Access, ...]

    #: Whether it does again what an earlier stage did, to save memory.
    is_repeated = False

    def on(self, tensors: Mapping[Tensor, Tensor]) -> Self:
        """A copy of the stage with its tensors replaced."""
        twin = copy.copy(self)
        twin.accesses = tuple([Access(tensors[tensor], at) for tensor, at in self.accesses])
        return twin

    @property
    def kind(self) -> str:
        """What `explain` calls it."""
        return type(self).__name__.lower()

    @property
    def written(self) -> int:
        return 1

    @property
    def row_axes(self) -> int:
        raise NotImplementedError

    @property
    def cycles(self) -> Size:
        """A rough measure of its time on one core."""
        raise NotImplementedError

    @property
    def flops(self) -> Size:
        return 0

    @property
    def is_compute_bound(self) -> bool:
        """Whether it reuses its operands so much that its own needs should decide the blocks of its kernel."""
        return False

    @property
    def is_ordered(self) -> bool:
        """Whether two rows may write the same element, so that they must run in order."""
        return False

    @property
    def is_copy(self) -> bool:
        """Whether it only copies elements to the same positions, and so has nothing to do in place."""
        return False

    @property
    def is_repeatable(self) -> bool:
        """Whether its result may be dropped, and recomputed by running it again."""
        return len(self.targets) == 1 and not self.can_fail

    @property
    def stands_alone(self) -> bool:
        """Whether it must have a kernel to itself."""
        return False

    @property
    def checked(self) -> tuple[Node, ...]:
        """The nodes whose failures its code reports. It is given a fault to write to for each."""
        return ()

    @property
    def can_fail(self) -> bool:
        return bool(self.checked)

    def min_block(self, machine: Machine) -> int:
        """The fewest rows that it runs well on."""
        return 1

    def scratch_bytes(self, machine: Machine) -> int:
        """The bytes that it uses at the start of its thread's scratch memory."""
        return 0

    def reads_in_step(self, source: Tensor, target: Tensor) -> bool:
        """Whether it reads each element of `source` only as it writes the same element of `target`, if at all."""
        return all(tensor is not source for tensor, _ in self.reads)

    def touched(self, access: Access) -> Size:
        """How many elements the access reads or writes, at most."""
        return access.tensor.size

    def alignment(self, access: Access) -> Size:
        """The most equal parts that the rows and the tensor split into, each touching only its own."""
        return product(self.extents[: self.separating_axes(access, self.row_axes)])

    def separating_axes(self, access: Access, most: int) -> int:
        """How many leading loops have steps that each keep to their own part of the tensor."""
        strides, offset, loaded, block = at = access.at
        start = Affine({}, offset) if block is None else Affine({Counter(-1, block): 1})
        parts: Size = 1
        best = 0
        for axis in range(0 if loaded else most):
            parts = parts * self.extents[axis]
            if exact_quotient(access.tensor.size, parts) != strides[axis] or not at.picks_block(axis):
                break
            inner = filter(at.picks_block, range(axis + 1, len(strides)))
            if (start + Affine({Counter(i, self.extents[i]): strides[i] for i in inner})).within(strides[axis]):
                best = axis + 1
        return best

    @property
    def rows(self) -> Size:
        return product(self.extents[: self.row_axes])

    @property
    def writes(self) -> tuple[Access, ...]:
        return self.accesses[: self.written]

    @property
    def reads(self) -> tuple[Access, ...]:
        return self.accesses[self.written :]

    @property
    def target(self) -> Tensor:
        return self.accesses[0].tensor

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,) if self.written == 1 else tuple(dict.fromkeys(tensor for tensor, _ in self.writes))
