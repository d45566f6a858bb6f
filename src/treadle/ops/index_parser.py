"""NumPy's index expressions, reduced to one selector for each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.core.array import Operand, wrap
from treadle.core.convert import as_node, leaf_types, promote, stack_nodes, weak_kind
from treadle.core.evaluation import read
from treadle.ir import dtypes
from treadle.ir.dtypes import bool_, int64
from treadle.ir.errors import ShapeError, TraceError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import (
    Size,
    Symbolic,
    example,
    is_empty_unlike,
    is_supposed,
    larger,
    may_be_empty,
    plain,
    ranges_from_zero,
    require,
    same,
    smaller,
)
from treadle.ops.arguments import as_int, as_shape, as_size
from treadle.primitives.arithmetic import minimum
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.logic import lt
from treadle.primitives.views import broadcast_shapes, iota


@dataclass(frozen=True, eq=False)
class DynamicSlice:
    start: Any
    size: int


def ds(start: Any, size: int) -> DynamicSlice:
    """In an index, `size` elements from `start`, which may be computed. All must be in range."""
    return DynamicSlice(start, *as_shape("ds", as_size("ds", size)))


class Window(NamedTuple):
    """The positions of a dynamic slice."""

    positions: Node


class Span(NamedTuple):
    """A `range`, whose numbers may be dynamic sizes."""

    start: int
    length: int
    step: int = 1

    def covers(self, size: int) -> bool:
        return same(self.start, 0) and same(self.length, size) and self.step == 1


#: A position or a span, checked positions, a dynamic slice, or None for a new axis.
Selector = Size | Span | Node | Window | None


class ParsedIndex(NamedTuple):
    selectors: list[Selector]
    #: The shape that the index arrays broadcast to, and how many of the other result axes come before it.
    arrays_shape: tuple[int, ...]
    arrays_at: int


class IndexTypeError(IndexError, TypeError):
    """NumPy raises IndexError for an index of the wrong type, and Python TypeError."""


def parse_index(index: Any, shape: tuple[int, ...], checked: bool = True) -> ParsedIndex:
    """Parse an index into an array of this shape. Unless it is `checked`, positions may be out of range."""
    items = [_classified(item) for item in (index if isinstance(index, tuple) else (index,))]
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(f"An array of shape {shape} cannot take {used} indices.{here()}")
    ellipses = sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise IndexError(f"An index can have only one ellipsis.{here()}")

    selectors: list[Selector] = []
    arrays: list[tuple[int, ...]] = []  # the shapes of the index arrays
    joined: list[int] = []  # the items that count as index arrays, which ints do when there is any
    axis = before = 0
    for number, item in enumerate(items if ellipses else [*items, Ellipsis]):
        if isinstance(item, Size | np.ndarray | Node):
            if not joined:
                before = len(selectors)
            joined.append(number)
        if item is None:
            selectors.append(None)
        elif item is Ellipsis:
            selectors += [Span(0, size) for size in shape[axis : axis + len(shape) - used]]
            axis += len(shape) - used
        elif isinstance(item, np.ndarray) and item.dtype == bool_:
            if any(side not in (size, 0) for side, size in zip(item.shape, shape[axis:])):
                raise IndexError(f"A mask of shape {item.shape} does not match {shape} from axis {axis}.{here()}")
            selectors += [as_node(positions, int64) for positions in (np.nonzero(item) if item.ndim else ())]
            arrays.append((int(np.count_nonzero(item)),))
            axis += item.ndim
        else:
            selectors.append(_selector(item, axis, shape[axis]) if checked else _unchecked(item, shape[axis]))
            arrays += [item.shape] if isinstance(item, np.ndarray | Node) else []  # type: ignore[list-item]
            axis += 1

    met: Any = ()
    for array in arrays:
        met = broadcast_shapes(met, array)
        if met is None:
            raise IndexError(f"Index arrays must broadcast together, but have the shapes {arrays}.{here()}")
    is_adjacent = not joined or joined[-1] - joined[0] == len(joined) - 1
    return ParsedIndex(selectors, met, before if is_adjacent else 0)


def _classified(item: Any) -> Any:
    """An int, a NumPy array, a node of integers, or whatever else may stand in an index."""
    if item is None or item is Ellipsis or isinstance(item, slice | DynamicSlice) or type(item) is int:
        return item
    if isinstance(item, Symbolic):
        return plain(item)
    if isinstance(item, list | tuple) and _holds_arrays(item):
        item = wrap(_stacked(item))
    if isinstance(item, Operand):
        node = as_node(item, int64) if weak_kind(item) == "i" else as_node(item)
        if node.dtype is bool_:
            return _mask(node)
        if dtypes.is_integer(node.dtype):
            return node
        found: object = item.dtype
    else:
        array = np.asarray(item)
        if array.dtype.kind in "biu" or (isinstance(item, list | tuple) and array.size == 0):
            return int(array) if array.ndim == 0 and array.dtype != bool_ else array
        found = array.dtype if array.ndim else type(item).__name__
    raise IndexTypeError(f"An index must be integers, booleans, a slice, None or ..., but got {found}.{here()}")


def _holds_arrays(items: Sequence[Any]) -> bool:
    return any(issubclass(kind, Operand | Symbolic) for kind in leaf_types(items))


def _stacked(item: Any) -> Node:
    """Nested sequences as one array. Integers become int64, so that each keeps its value whatever the others are."""
    if isinstance(item, list | tuple) and _holds_arrays(item):
        parts = [_stacked(part) for part in item]
        return stack_nodes(promote("An index", list(map(wrap, parts))), 0)
    if weak_kind(item) == "i":
        return _positions(item if isinstance(item, Size) else as_node(item, int64))
    node = as_node(item)
    return as_int64(node) if dtypes.is_integer(node.dtype) else node


def _mask(node: Node) -> Any:
    try:
        return read(node)
    except TraceError:
        raise TraceError(
            "A boolean mask gives a shape that depends on values, which a traced function does not have. "
            f"Use td.where(mask, x, y) instead.{here()}"
        ) from None


def _axes_used(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool_:
        return item.ndim
    return item is not None and item is not Ellipsis


def _selector(item: Any, axis: int, size: int) -> Selector:
    message = f"Index {{}} is out of range for axis {axis}, of size {size}."
    if isinstance(item, slice):
        return span_of(item, size)
    if isinstance(item, DynamicSlice):
        return _window(item, axis, size)
    if isinstance(item, Node):
        return checked_positions(item, size, message)
    for extreme in (item,) if isinstance(item, Size) else (int(item.min()), int(item.max())) if item.size else ():
        if not (require(-size, extreme) and require(extreme + 1, size)):
            raise IndexError(message.format(extreme) + here())
    if isinstance(item, Size):
        return item + size if item < 0 else item
    return _from_the_front(_positions(item), size) if (item < 0).any() else _positions(item)


def _unchecked(item: Any, size: int) -> Selector:
    if isinstance(item, slice):
        return span_of(item, size)
    if isinstance(item, DynamicSlice):
        return Window(add(_start(item), iota(item.size)))
    return _from_the_front(_positions(item), size)


def _positions(item: Any) -> Node:
    if isinstance(item, Symbolic):
        return as_node(item, int64)
    if isinstance(item, int):
        return as_node(max(-(2**62), min(item, 2**62)), int64)
    return as_int64(item if isinstance(item, Node) else as_node(item, None if item.size else int64))


def _start(item: DynamicSlice) -> Node:
    start = _classified(item.start)
    if not (isinstance(start, Size) or (isinstance(start, Node) and not start.shape)):
        raise ShapeError(f"ds needs one integer to start from, but got {item.start!r}.{here()}")
    return _positions(start)


def span_of(item: slice, size: int) -> Span:
    try:
        start, stop = (None if end is None else as_size("A slice", end) for end in (item.start, item.stop))
        step = 1 if item.step is None else as_int("A slice", item.step)
    except TraceError:
        raise TraceError(
            f"The bounds of a slice cannot be traced, as they fix its shape. Use x[td.ds(start, size)].{here()}"
        ) from None
    if step == 0:
        raise ValueError(f"A slice cannot have a step of zero.{here()}")
    # The ends as positions, in rising order. Going backwards, the span runs from `high` down to just above `low`.
    least, most = (0, size) if step > 0 else (-1, size - 1)
    low, high = (
        default if end is None else end + size if end < 0 else end
        for end, default in zip((start, stop) if step > 0 else (stop, start), (least, most))
    )
    if type(size) is type(low) is type(high) is int:
        low, high = max(low, least), min(high, most)
    else:
        low, high = _clamped(low, high, least, most)
    if not (may_be_empty(high - low) or require(low + 1, high)):
        return Span(0, 0)
    length = (high - low + (abs(step) - 1)) // abs(step)
    return Span(low if step > 0 else high, length, 1 if same(length, 1) else step)


def _clamped(low: int, high: int, least: int, most: int) -> tuple[int, int]:
    """The ends of a slice within those of its axis, where some of them are dynamic."""
    if any(map(ranges_from_zero, (low, high, most))):
        low = smaller(larger(low, least), most)
        return low, larger(smaller(high, most), low)
    inner = least if example(low) < example(least) else low, most if example(high) > example(most) else high
    # A constant length makes better code, and is worth a guard. A made-up example is moved to where the slice fits.
    if isinstance(inner[1] - inner[0], int) or is_supposed(low - least) or is_supposed(most - high):
        return low if require(least, low) else least, high if require(high, most) else most
    if not (require(low + 1, high) and require(low + 1, most) and require(least + 1, high)):
        return 0, 0
    return larger(low, least), smaller(high, most)


def _window(item: DynamicSlice, axis: int, size: int) -> Selector:
    message = f"ds({{}}, {item.size}) is out of range for axis {axis}, of size {size}."
    start = _classified(item.start)
    if isinstance(start, Size):
        if not (require(0, start) and require(start + item.size, size)):
            raise IndexError(message.format(start) + here())
        return Span(as_size("ds", start), item.size)
    if not require(item.size, size):
        raise IndexError(message.format("...") + here())
    return Window(add(in_range(_start(item), 0, size - item.size, "index", message), iota(item.size)))


def as_int64(positions: Node) -> Node:
    """Positions as int64. A uint64 too large to convert saturates, instead of turning negative."""
    return cast.to(minimum(positions, 2**63 - 1) if positions.dtype is dtypes.uint64 else positions, int64)


def checked_positions(positions: Node, size: int, message: str) -> Node:
    """Positions that may count from the end, checked when they are computed."""
    if is_empty_unlike(size, positions.shape):
        raise IndexError(message.format("...") + here())
    return _from_the_front(in_range(as_int64(positions), -size, size - 1, "index", message), size)


def _from_the_front(positions: Node, size: int) -> Node:
    return select(lt(positions, 0), add(positions, size), positions)
