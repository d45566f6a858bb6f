"""Reading and writing parts of arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, as_written, scalar_node, weak_kind
from treadle.ir.dtypes import bool_, int64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.node import Node
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, as_axis, sizes_of
from treadle.ops.index_parser import ParsedIndex, Window, ds, parse_index
from treadle.primitives.elementwise import add, select
from treadle.primitives.indexing import gather, scatter, scatter_add
from treadle.primitives.views import broadcast, broadcast_shapes, iota, reshape, slice_

__all__ = ["ds", "take", "take_along_axis"]


class _Selection(NamedTuple):
    """An index as `gather` and `scatter` take it: positions along each axis up to the last that is cut."""

    positions: list[Node]
    gathered: tuple[int, ...]  # the shape that they select
    shape: tuple[int, ...]  # the same, with any new axes


def _length(selector: Any) -> int:
    return 1 if selector is None else len(selector) if isinstance(selector, range) else selector.positions.shape[0]


def _selection(x: Node, parsed: ParsedIndex) -> _Selection:
    selectors, arrays_shape, arrays_at = parsed
    kept = [number for number, s in enumerate(selectors) if not isinstance(s, int | Node)]
    lengths = [_length(selectors[number]) for number in kept]
    shape = (*lengths[:arrays_at], *arrays_shape, *lengths[arrays_at:])

    # Whole axes at the end of both the array and the result need no positions.
    whole = 0
    while whole < len(kept) - arrays_at * bool(arrays_shape) and whole < len(x.shape):
        if selectors[-1 - whole] != range(sizes_of(x)[-1 - whole]):
            break
        whole += 1
    leading = shape[: len(shape) - whole]

    positions = []
    for number, selector in enumerate(selectors[: len(selectors) - whole]):
        if isinstance(selector, int):
            positions.append(scalar_node(selector, int64))
        elif isinstance(selector, Node):
            trailing = len(leading) - arrays_at - len(arrays_shape)
            positions.append(reshape(selector, selector.shape + (1,) * trailing) if selector.shape else selector)
        elif selector is not None:
            place = kept.index(number)
            place += len(arrays_shape) * (place >= arrays_at)
            along = selector.positions if isinstance(selector, Window) else _ramp(selector)
            positions.append(reshape(along, along.shape + (1,) * (len(leading) - place - 1)))
    if positions:
        positions[0] = broadcast(positions[0], leading)
    return _Selection(positions, leading + sizes_of(x)[len(positions) :], shape)


def _ramp(span: range) -> Node:
    return slice_.along(iota(max(span[0], span[-1]) + 1 if span else 0), 0, span.start, len(span), span.step)


def get_item(x: Node, index: Any) -> Node:
    if index is Ellipsis:
        return x
    parsed = parse_index(index, sizes_of(x))
    selectors = parsed.selectors
    # One row of evaluated data is gathered, since its number is then an input and not part of the plan.
    picks_row = x.data is not None and type(index) is int
    if parsed.arrays_shape or picks_row or any(isinstance(s, Node | Window) for s in selectors):
        positions, gathered, shape = _selection(x, parsed)
        return reshape(gather(x, positions) if positions else broadcast(x, gathered), shape)
    spans = [range(s, s + 1) if isinstance(s, int) else s for s in selectors if isinstance(s, int | range)]
    sliced = slice_(x, [span.start for span in spans], [span.step for span in spans], list(map(len, spans)))
    return reshape(sliced, tuple([_length(s) for s in selectors if not isinstance(s, int)]))


def set_item(x: Node, index: Any, value: ArrayLike, *, accumulate: bool = False) -> Node:
    updates = as_written(value, x.dtype)
    is_mask = isinstance(index, Operand) and index.dtype is bool_ and index.shape == x.shape[: index.ndim]
    if is_mask and not updates.shape:  # which needs no shape that depends on values
        chosen = reshape(as_node(index), index.shape + (1,) * (len(x.shape) - index.ndim))
        return select(chosen, add(x, updates) if accumulate else updates, x)
    parsed = parse_index(index, sizes_of(x))
    positions, gathered, shape = _selection(x, parsed)
    given = updates.shape
    while len(updates.shape) > len(shape) and updates.shape[0] == 1:
        updates = reshape(updates, updates.shape[1:])
    if broadcast_shapes(updates.shape, shape) != shape:
        raise ShapeError(f"Cannot write a value of shape {given} into a selection of shape {shape}.{here()}")
    if 0 in shape:
        return x
    updates = reshape(broadcast(updates, shape), gathered)
    if not positions:
        updates = reshape(updates, x.shape)
        return add(x, updates) if accumulate else updates
    return (scatter_add if accumulate else scatter)(x, updates, positions, not parsed.arrays_shape)


@dataclass(frozen=True)
class At:
    """`x.at[index]`: functional updates, which give a new array and leave `x` as it is."""

    _array: Operand
    _index: Any = Ellipsis

    def __getitem__(self, index: Any) -> At:
        return At(self._array, index)

    def get(self) -> Array:
        """`x[index]`."""
        return wrap(get_item(as_node(self._array), self._index))

    def set(self, value: ArrayLike) -> Array:
        """With the selected elements replaced. Of duplicate indices, the last wins."""
        return wrap(set_item(as_node(self._array), self._index, value))

    def add(self, value: ArrayLike) -> Array:
        """With the value added to the selected elements. Duplicate indices each add."""
        return wrap(set_item(as_node(self._array), self._index, value, accumulate=True))


def _refuse_mask(name: str, indices: Node) -> None:
    if indices.dtype is bool_:
        raise DTypeError(f"{name} needs integer indices, but got booleans. To apply a mask, use x[mask].{here()}")


def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Array:
    """The elements at these positions along an axis, or in the flattened array."""
    node = as_node(x) if axis is not None else wrap(as_node(x)).flatten()._node
    before = as_axis("take", axis or 0, node)
    _refuse_mask("take", as_node(indices, int64 if weak_kind(indices) == "i" else None))
    return wrap(get_item(node, (*[slice(None)] * before, indices)))


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int = -1) -> Array:
    """For each position on the other axes, the elements at `indices` along this one."""
    node, chosen = as_node(x), as_node(indices)
    _refuse_mask("take_along_axis", chosen)
    axis, rank = as_axis("take_along_axis", axis, node), len(node.shape)
    others = [shape[:axis] + shape[axis + 1 :] for shape in (node.shape, chosen.shape)]
    if len(chosen.shape) != rank or broadcast_shapes(*others) is None:
        raise ShapeError(
            f"take_along_axis needs indices whose other axes match, but got {node.shape} and {chosen.shape}.{here()}"
        )
    along = parse_index((*[slice(None)] * axis, wrap(chosen)), sizes_of(node)).selectors[axis]
    assert isinstance(along, Node)
    return wrap(gather(node, [along if a == axis else iota(n, rank - 1 - a) for a, n in enumerate(node.shape)]))
