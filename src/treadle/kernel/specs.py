"""How a kernel's operands are cut into blocks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.array import wrap_argument
from treadle.core.convert import as_node, weak_kind
from treadle.ir.dtypes import int64, is_integer
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Shape, hint
from treadle.ir.trace import stage
from treadle.ops.arguments import as_int
from treadle.ops.index_parser import as_int64
from treadle.rewrites.grid.index_maps import survey
from treadle.rewrites.grid.launch import PROGRAM_ID, Role, Tiling, whole


class BlockSpec:
    """Cuts an array into blocks of `block_shape`, of which `index_map(*program_ids)` picks one by its numbers.

    A size of None is an axis of 1 that the body does not see. By default, the block is the whole array.
    """

    def __init__(
        self, block_shape: Sequence[int | None] | None = None, index_map: Callable[..., Any] | None = None
    ) -> None:
        if callable(block_shape) or not (index_map is None or callable(index_map)):
            raise TypeError(f"BlockSpec takes the block's shape first, and then a function of the program ids.{here()}")
        sizes = block_shape if isinstance(block_shape, Sequence | None) else [block_shape]
        self.block_shape = sizes and tuple([None if size is None else as_int("BlockSpec", size) for size in sizes])
        self.index_map = index_map

    def __repr__(self) -> str:
        return f"BlockSpec({self.block_shape}, {self.index_map})"


def tiled(operand: str, role: Role, shape: Shape, spec: object, grid: tuple[int, ...]) -> Tiling:
    """The tiling that a spec asks for. `operand` is what errors call the array."""
    if not isinstance(spec, BlockSpec | None):
        raise TypeError(f"{operand} needs a BlockSpec or None, but got {spec!r}.{here()}")
    shape = shape if spec is None else tuple(map(int, shape))  # the blocks are counted now
    block = shape if spec is None or spec.block_shape is None else tuple(spec.block_shape)
    if len(block) != len(shape) or any(
        size != length and size is not None and hint(size) < 1 for size, length in zip(block, shape)
    ):
        raise ShapeError(f"{operand} has the shape {shape}, which cannot be cut into blocks of {block}.{here()}")
    tiling = whole(role, shape, grid)._replace(block=block)
    if spec is not None and spec.index_map is not None:
        tiling = tiling._replace(index_map=_traced(operand, spec.index_map, shape, grid))
    ranges = [] if 0 in grid else survey(tiling.index_map, grid).ranges
    for axis, ((least, greatest), count) in enumerate(zip(ranges, tiling.counts(shape))):
        if least < 0 or greatest >= hint(count):
            raise BlockIndexError(
                f"The index map of {operand} picks block {least if least < 0 else greatest} of axis {axis}, which is "
                f"outside the array: {shape} has {count} blocks of {block} there. Count in blocks.{here()}"
            )
    return tiling


class BlockIndexError(IndexError, ValueError):
    """A block is wholly outside its array."""


def _traced(operand: str, function: Callable[..., Any], shape: Shape, grid: tuple[int, ...]) -> Graph:
    if not accepts(function, len(grid)):
        raise ShapeError(
            f"The index map of {operand} must take one program id for each axis of the grid {grid}.{here()}"
        )

    def numbers(ids: list[Node]) -> list[Node]:
        returned = function(*map(wrap_argument, ids))
        items = returned if isinstance(returned, tuple | list) else [returned]
        if len(items) != len(shape):
            raise ShapeError(
                f"The index map of {operand} must return a block number for each axis of {shape}, "
                f"but it returned {len(items)}.{here()}"
            )
        nodes = [as_node(item, int64 if weak_kind(item) == "i" else None) for item in items]
        if any(node.shape or not is_integer(node.dtype) for node in nodes):
            found = ", ".join(str(node.type) for node in nodes)
            raise DTypeError(f"The index map of {operand} must return integers, but it returned {found}.{here()}")
        return list(map(as_int64, nodes))

    closure = stage("an index map", (), [PROGRAM_ID] * len(grid), numbers)
    if closure.needs:
        raise ValueError(
            f"The index map of {operand} captures an array, but may use only the program ids and Python ints. "
            f"To choose a block by data, pass the array whole and index it with td.ds in the body.{here()}"
        )
    return closure.graph


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether the function can be called with this many positional arguments, as far as its signature tells."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)
    return True
