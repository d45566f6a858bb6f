"""Reading and writing parts of arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, as_written, scalar_node, weak_kind
from treadle.core.lost_updates import wrap_update
from treadle.core.ref import Ref
from treadle.ir.dtypes import KIND, bool_, bounds, int64, is_inexact
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size, product
from treadle.ops.arguments import ArrayLike, as_axis, as_size, require_kind, sizes_of
from treadle.ops.index_parser import ParsedIndex, Span, Window, ds, parse_index
from treadle.primitives.arithmetic import maximum, minimum, neg
from treadle.primitives.elementwise import select
from treadle.primitives.indexing import Scatter, gather, indices_along, scatter, scatter_add
from treadle.primitives.logic import and_, ge, lt
from treadle.primitives.reductions import starting_value
from treadle.primitives.updates import scatter_max, scatter_min, scatter_mul
from treadle.primitives.views import broadcast, broadcast_shapes, common_shape, iota, reshape, slice_

__all__ = ["ds", "put_along_axis", "take", "take_along_axis"]

_LOST_PUT = (
    "This update is lost: unlike NumPy's, put_along_axis gives a changed copy, and nothing uses that. "
    "Keep the result, or pass inplace=True with a ref."
)


class _Selection(NamedTuple):
    """An index as `gather` and `scatter` take it: positions along each axis up to the last that is cut."""

    positions: list[Node]
    gathered: tuple[int, ...]  # the shape that they select
    shape: tuple[int, ...]  # the same, with any new axes


def _length(selector: Any) -> int:
    return 1 if selector is None else selector.length if isinstance(selector, Span) else selector.positions.shape[0]


def _selection(x: Node, parsed: ParsedIndex) -> _Selection:
    selectors, arrays_shape, arrays_at = parsed
    kept = [number for number, s in enumerate(selectors) if not isinstance(s, Size | Node)]
    lengths = [_length(selectors[number]) for number in kept]
    shape = (*lengths[:arrays_at], *arrays_shape, *lengths[arrays_at:])

    # Whole axes at the end of both the array and the result need no positions.
    whole = 0
    while whole < len(kept) - arrays_at * bool(arrays_shape) and whole < len(x.shape):
        if not (isinstance(last := selectors[-1 - whole], Span) and last.covers(sizes_of(x)[-1 - whole])):
            break
        whole += 1
    leading = shape[: len(shape) - whole]

    positions = []
    for number, selector in enumerate(selectors[: len(selectors) - whole]):
        if isinstance(selector, Size):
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


def _ramp(span: Span) -> Node:
    start, length, step = span
    return slice_.along(iota(start + 1 + max(step, 0) * (length - 1) if length else 0), 0, *span)


def _inside(x: Node, positions: Sequence[Node]) -> Node:
    """For each selected element, whether it is in range."""
    inside = reduce(and_, (and_(ge(at, 0), lt(at, size)) for at, size in zip(positions, sizes_of(x))))
    return reshape(inside, inside.shape + (1,) * (len(x.shape) - len(positions)))


def _clipped(x: Node, positions: Sequence[Node]) -> list[Node]:
    return [maximum(minimum(at, size - 1), 0) for at, size in zip(positions, x.shape)]


def get_leniently(x: Node, index: Any, mode: str, fill: ArrayLike) -> Node:
    if mode not in ("clip", "fill"):
        raise ValueError(f'Reading takes mode="clip" or "fill", but got {mode!r}.{here()}')
    positions, gathered, shape = _selection(x, parse_index(index, sizes_of(x), checked=False))
    if not positions:
        return reshape(broadcast(x, gathered), shape)
    if mode == "clip":
        return reshape(gather(x, _clipped(x, positions)), shape)
    if fill is None:
        fill = math.nan if is_inexact(x.dtype) else bounds(x.dtype)[KIND[x.dtype] != "i"]
    filler = broadcast(as_written(fill, x.dtype), gathered)
    return reshape(filler if 0 in x.shape else select(_inside(x, positions), gather(x, positions, True), filler), shape)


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
    spans = [s if isinstance(s, Span) else Span(as_size("An index", s), 1) for s in selectors if s is not None]
    sliced = slice_(x, [span.start for span in spans], [span.step for span in spans], [span.length for span in spans])
    return reshape(sliced, tuple([_length(s) for s in selectors if not isinstance(s, Size)]))


def set_item(x: Node, index: Any, value: ArrayLike, op: Scatter = scatter, mode: str | None = None) -> Node:
    if mode not in (None, "clip", "drop"):
        raise ValueError(f'Writing takes mode="clip" or "drop", but got {mode!r}.{here()}')
    updates = as_written(value, x.dtype)
    is_mask = isinstance(index, Operand) and index.dtype is bool_ and sizes_of(index) == x.shape[: index.ndim]
    if is_mask and not updates.shape:  # which needs no shape that depends on values
        chosen = reshape(as_node(index), sizes_of(index) + (1,) * (len(x.shape) - index.ndim))
        return select(chosen, op.combine(x, updates) if op.combine else updates, x)
    parsed = parse_index(index, sizes_of(x), checked=mode is None)
    positions, gathered, shape = _selection(x, parsed)
    given = updates.shape
    while len(updates.shape) > len(shape) and updates.shape[0] == 1:
        updates = reshape(updates, updates.shape[1:])
    if broadcast_shapes(updates.shape, shape) != shape:
        raise ShapeError(f"Cannot write a value of shape {given} into a selection of shape {shape}.{here()}")
    if 0 in shape or (mode == "drop" and 0 in x.shape):
        return x
    updates = reshape(broadcast(updates, shape), gathered)
    if not positions:
        updates = reshape(updates, x.shape)
        return op.combine(x, updates) if op.combine else updates
    drops = mode == "drop" and op in (scatter, scatter_add)
    if mode == "drop" and op.combine and not drops:
        updates = select(_inside(x, positions), updates, starting_value(op.combine, x.dtype))
    if mode and not drops:
        positions = _clipped(x, positions)
    return op(x, updates, positions, (drops or not mode) and not parsed.arrays_shape, drops)


def _flat_positions(x: Node, indices: Sequence[Any], mode: str | None) -> Node:
    """Where each element of `x[i][j]...` lies in the flattened array. One to drop or fill lies past its end."""
    size = product(x.shape)
    positions = reshape(iota(size), x.shape)
    for index in indices:
        if mode is None:
            positions = get_item(positions, index)
        else:
            positions = get_leniently(positions, index, "clip" if mode == "clip" else "fill", size)
    return positions


@dataclass(frozen=True)
class At:
    """`x.at[index]`: functional updates, which give a new array and leave `x` as it is.

    A position out of range is an error, unless `mode` says to "clip" it, or to "drop" or "fill" it.
    `x.at[i][j]` selects the elements that `x[i][j]` reads.
    """

    _array: Operand
    _indices: tuple[Any, ...] = ()

    __iter__ = None  # Python would otherwise index it for ever

    def __getitem__(self, index: Any) -> At:
        return At(self._array, self._indices if index is Ellipsis else (*self._indices, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(f"x.at cannot be assigned into. Write x = x.at[index].set(value), or x[index] = value.{here()}")

    def get(self, *, mode: str | None = None, fill_value: ArrayLike = None) -> Array:
        """`x[index]`. The fill is by default NaN, the least signed integer, the greatest unsigned one, or True."""
        x, index = self._target(mode)
        return wrap(get_item(x, index) if mode is None else get_leniently(x, index, mode, fill_value))

    def _target(self, mode: str | None) -> tuple[Node, Any]:
        """The array, which is flattened if there are several indices, and one index into it."""
        x = as_node(self._array)
        if len(self._indices) > 1:
            return reshape(x, (product(x.shape),)), wrap(_flat_positions(x, self._indices, mode))
        return x, self._indices[0] if self._indices else Ellipsis

    def _updated(self, op: Scatter, value: ArrayLike, mode: str | None) -> Array:
        updated = reshape(set_item(*self._target(mode), value, op, mode), sizes_of(self._array))
        return wrap_update(updated, is_of_ref=not isinstance(self._array, Array))

    def set(self, value: ArrayLike, *, mode: str | None = None) -> Array:
        """A copy with the selected elements replaced. Of duplicate indices, the last wins."""
        return self._updated(scatter, value, mode)

    def add(self, value: ArrayLike, *, mode: str | None = None) -> Array:
        """A copy with the value added to the selected elements. Duplicate indices each add."""
        return self._updated(scatter_add, value, mode)

    def subtract(self, value: ArrayLike, *, mode: str | None = None) -> Array:
        """A copy with the value taken from the selected elements, once for each duplicate."""
        require_kind("subtract", "iufc", self._array.dtype)
        return self._updated(scatter_add, wrap(neg(as_written(value, self._array.dtype))), mode)

    def multiply(self, value: ArrayLike, *, mode: str | None = None) -> Array:
        """A copy with the selected elements multiplied by the value, once for each duplicate."""
        return self._updated(scatter_mul, value, mode)

    def min(self, value: ArrayLike, *, mode: str | None = None) -> Array:
        """A copy with the selected elements no larger than the value."""
        return self._updated(scatter_min, value, mode)

    def max(self, value: ArrayLike, *, mode: str | None = None) -> Array:
        """A copy with the selected elements no smaller than the value."""
        return self._updated(scatter_max, value, mode)


def _refuse_mask(name: str, indices: Node) -> None:
    if indices.dtype is bool_:
        raise DTypeError(f"{name} needs integer indices, but got booleans. To apply a mask, use x[mask].{here()}")


def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Array:
    """The elements at these positions along an axis, or in the flattened array."""
    node = as_node(x) if axis is not None else wrap(as_node(x)).flatten()._node
    before = as_axis("take", axis or 0, node)
    _refuse_mask("take", as_node(indices, int64 if weak_kind(indices) == "i" else None))
    return wrap(get_item(node, (*[slice(None)] * before, indices)))


def _along_axis(name: str, x: ArrayLike, indices: ArrayLike, axis: int | None) -> tuple[Node, list[Node]]:
    """The array, which is flattened if there is no axis, and the checked positions along each of its axes."""
    node, chosen = as_node(x), as_node(indices)
    if axis is None:
        node, axis = wrap(node).flatten()._node, 0
    _refuse_mask(name, chosen)
    axis, rank = as_axis(name, axis, node), len(node.shape)
    others = [shape[:axis] + shape[axis + 1 :] for shape in (node.shape, chosen.shape)]
    if len(chosen.shape) != rank or broadcast_shapes(*others) is None:
        raise ShapeError(
            f"{name} needs indices whose other axes match, but got {node.shape} and {chosen.shape}.{here()}"
        )
    along = parse_index((*[slice(None)] * axis, wrap(chosen)), sizes_of(node)).selectors[axis]
    assert isinstance(along, Node)
    return node, indices_along(node.shape, along, axis)


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Array:
    """For each position on the other axes, the elements at `indices` along this one. With None, flatten `x` first."""
    return wrap(gather(*_along_axis("take_along_axis", x, indices, axis)))


def put_along_axis(
    x: ArrayLike, indices: ArrayLike, /, values: ArrayLike, axis: int | None = -1, *, inplace: bool = False
) -> Array:
    """A copy of `x` with `values` where `take_along_axis` would read. Of duplicate indices, the last wins.

    Unlike NumPy's, it leaves `x` as it is. With `inplace`, `x` must be a `Ref`, and is written too.
    """
    if inplace and not isinstance(x, Ref):
        raise TypeError(
            f"put_along_axis needs a Ref to write in place, but got {type(x).__name__}. "
            f"Write x = td.put_along_axis(x, indices, values, axis).{here()}"
        )
    whole = as_node(x)
    node, positions = _along_axis("put_along_axis", wrap(whole), indices, axis)
    shape, updates = common_shape("put_along_axis", positions), as_written(values, node.dtype)
    if broadcast_shapes(updates.shape, shape) != shape:
        raise ShapeError(f"put_along_axis needs values that broadcast to {shape}, but got {updates.shape}.{here()}")
    result = reshape(scatter(node, broadcast(updates, shape), positions), whole.shape)
    if not inplace:
        return wrap_update(result, isinstance(x, Ref), _LOST_PUT)
    x[...] = wrap(result)
    return wrap(result)
