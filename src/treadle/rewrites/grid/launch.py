"""The attributes of a `kernel` node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from treadle.ir.dtypes import int64
from treadle.ir.graph.graph import Graph, build_graph
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape, Size

#: The body reads the blocks of an "in" operand, and gives new ones for the others, which are its *state*.
#: The last value of each is a result, unless it is "scratch". Under `vmap`, lanes take turns with a "shared" one.
Role = Literal["in", "out", "scratch", "shared"]

PROGRAM_ID = Type((), int64)


class Tiling(NamedTuple):
    """How an operand is cut into blocks."""

    role: Role
    #: The block's shape. None is an axis of 1 that the body does not see.
    block: tuple[Size | None, ...]
    #: Maps the program ids to the block's number along each axis.
    index_map: Graph

    @property
    def sizes(self) -> Shape:
        return tuple([1 if size is None else size for size in self.block])

    @property
    def seen(self) -> Shape:
        return tuple([size for size in self.block if size is not None])

    @property
    def is_state(self) -> bool:
        return self.role != "in"

    @property
    def is_result(self) -> bool:
        return self.role in ("out", "shared")

    def counts(self, shape: Shape) -> list[Size]:
        """How many blocks there are along each axis, the last of which may be ragged."""
        return [1 if size == length else (length + size - 1) // size for size, length in zip(self.sizes, shape)]

    def is_ragged(self, shape: Shape) -> bool:
        return any(n * size != length for n, size, length in zip(self.counts(shape), self.sizes, shape))


class Launch(NamedTuple):
    """A kernel launch. The body maps the program ids and a block of each operand to a block of each state."""

    body: Graph
    tilings: tuple[Tiling, ...]
    grid: tuple[int, ...]
    interpret: bool

    @classmethod
    def of(cls, attrs: tuple[Any, ...]) -> Launch:
        (body, *index_maps), roles, blocks, grid, interpret = attrs
        return cls(body, tuple(map(Tiling, roles, blocks, index_maps)), grid, interpret)

    @property
    def attrs(self) -> tuple[Any, ...]:
        """The launch as node attributes, with the graphs first, where passes look for them."""
        roles, blocks, index_maps = ([tiling[field] for tiling in self.tilings] for field in range(3))
        return (self.body, *index_maps), tuple(roles), tuple(blocks), self.grid, self.interpret

    @property
    def states(self) -> list[int]:
        return [position for position, tiling in enumerate(self.tilings) if tiling.is_state]

    @property
    def results(self) -> list[int]:
        return [position for position, tiling in enumerate(self.tilings) if tiling.is_result]

    @property
    def blocks(self) -> tuple[Node, ...]:
        """The body's inputs that are blocks, one for each operand."""
        return self.body.inputs[len(self.grid) :]


def index_map(rank: int, function: Callable[[list[Node]], Iterable[Node | int]]) -> Graph:
    """The graph of a function of the program ids of a grid of this rank."""
    return build_graph(
        [PROGRAM_ID] * rank, lambda ids: [x if isinstance(x, Node) else constant(x, int64) for x in function(ids)]
    )


def whole(role: Role, shape: Shape, grid: Sequence[int]) -> Tiling:
    return Tiling(role, shape, index_map(len(grid), lambda _: [0] * len(shape)))
