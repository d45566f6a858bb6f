"""The loop language, in which a primitive says how its result is computed.

Every address is affine in the loop counters, plus any indices that were loaded from memory. There is
no division: where a reshape would need one, the compiler splits the loop instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from treadle.ir.dtypes import DType
from treadle.ir.shapes.sizes import Shape, Size, at_most, strides_of

if TYPE_CHECKING:
    from treadle.ir.graph.graph import Graph
    from treadle.ir.graph.leaves import Literal
    from treadle.ir.graph.node import Node, Primitive

#: One element's value in a nest's body: the position of the instruction that computes it.
Expression: TypeAlias = int


class Counter(NamedTuple):
    """An integer in `range(extent)`: a loop's counter or, if `loaded`, the value of an instruction."""

    position: int
    extent: Size
    loaded: bool = False


@dataclass(slots=True)
class Affine:
    """An offset plus multiples of counters. It never changes."""

    terms: dict[Counter, Size] = field(default_factory=dict)
    offset: Size = 0

    def __add__(self, other: Affine | Size) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.offset + other)
        terms = dict(self.terms)
        for counter, scale in other.terms.items():
            terms[counter] = terms.get(counter, 0) + scale
        return Affine({c: scale for c, scale in terms.items() if scale != 0}, self.offset + other.offset)

    def __mul__(self, factor: Size) -> Affine:
        if factor == 0:
            return ZERO
        return Affine({c: scale * factor for c, scale in self.terms.items()}, self.offset * factor)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.offset))

    def is_at_most(self, limit: Size) -> bool:
        """Whether the value is provably at most `limit`."""
        highest = self.offset
        for counter, scale in self.terms.items():
            if at_most(0, scale):
                highest = highest + scale * (counter.extent - 1)
            elif not at_most(scale, 0):
                return False
        return at_most(highest, limit)

    def within(self, extent: Size) -> bool:
        """Whether the value certainly lies in `range(extent)`."""
        return self.is_at_most(extent - 1) and (self * -1).is_at_most(0)


ZERO = Affine()


def flatten(at: Sequence[Affine], shape: Shape) -> Affine:
    """The row-major position of these coordinates."""
    terms: dict[Counter, Size] = {}
    offset: Size = 0
    for coordinate, stride in zip(at, strides_of(shape), strict=True):
        offset = offset + coordinate.offset * stride
        for counter, scale in coordinate.terms.items():
            terms[counter] = terms.get(counter, 0) + scale * stride
    return Affine({counter: scale for counter, scale in terms.items() if scale != 0}, offset)


class NestBuilder(Protocol):
    """What a primitive may ask of the loop nest that it is being lowered into."""

    def read(self, node: Node, at: Sequence[Affine]) -> Expression:
        """An operand's element, loaded or computed on the spot as the compiler sees fit."""

    def read_reshaped(self, node: Node, shape: Shape, at: Sequence[Affine]) -> Expression:
        """The element that `at` names when the operand is viewed with `shape`."""

    def read_padded(self, node: Node, at: Sequence[Affine], fill: Expression) -> Expression:
        """As `read`, but `fill` where the coordinates are out of range."""

    def divided(self, node: Node, value: Affine, divisor: int) -> tuple[Affine, Affine]:
        """A coordinate of `node` as a quotient and a rest, which is an int plus a value in `range(divisor)`."""

    def coordinate(self, node: Node, at: Sequence[Affine], extent: Size, padded: bool) -> Affine:
        """An integer operand's element as a coordinate, which unless `padded` is clamped to `range(extent)`."""

    def literal(self, literal: Literal) -> Expression: ...

    def position(self, value: Affine) -> Expression:
        """A coordinate as an int64."""

    def apply(self, op: Primitive, dtype: DType, operands: Sequence[Expression], *attrs: Any) -> Expression:
        """Apply an elementwise primitive."""

    def require(self, node: Node, holds: Expression, culprit: Expression) -> None:
        """Unless `holds`, report a failure of the node, on the int64 `culprit`."""

    def store(self, at: Sequence[Affine], value: Expression, combine: Primitive | None = None) -> None:
        """Write an element of the result, or `combine` the value with what is there. Out of range, do nothing."""

    def reduce(self, at: Sequence[Affine], value: Expression, combine: Primitive) -> None:
        """Write an element of the result: `value` combined over every loop that `at` does not use."""

    def carried(self, start: Literal) -> Expression:
        """What the previous step gave to `store_running`, or `start` if this is the first."""

    def store_running(self, at: Sequence[Affine], value: Expression, axis: int) -> None:
        """Write an element of the result, cast to its dtype. The steps along `axis` go in order."""


class StageBuilder(Protocol):
    """Where a primitive emits the stages that store its result."""

    def nest(self, node: Node, domain: Shape, body: Callable[[NestBuilder, list[Affine]], None]) -> None:
        """Loops over `domain` that write `node`. The compiler may call `body` more than once."""

    def host(self, node: Node) -> None:
        """Compute the node by its `reference`, in Python."""

    def loop(self, node: Node, body: Graph, constants: int, trips: Size | None, independent: bool) -> None:
        """Run the body while its first carry is true. `trips` is how often that is, if known.

        If its steps are `independent`, the second carry counts them, and each has its own part of the others.
        """

    def branch(self, node: Node, branches: Sequence[Graph]) -> None:
        """Run the branch that the node's first operand picks."""
