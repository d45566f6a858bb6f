"""Results whose size depends on values.

Each reads one count, and leaves the rest to generated code, so derivatives pass through. Under `jit` and
`vmap` there is no count to read, and `size` stands for it: a longer result is cut short, and a shorter one is
filled out with `fill_value`.
"""

from __future__ import annotations

import math
from typing import Any, overload

import numpy as np

from treadle import tree
from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, as_written, number_kind
from treadle.core.evaluation import read
from treadle.ir import dtypes
from treadle.ir.dtypes import bool_, int64
from treadle.ir.errors import DTypeError, ShapeError, TraceError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic
from treadle.ops import elementwise, reductions
from treadle.ops.arguments import ArrayLike, Axes, Place, as_axis, as_shape, as_size, count_of, placed, sizes_of
from treadle.ops.cumulative import cumsum
from treadle.ops.index_parser import as_int64
from treadle.ops.recipes import by_recipe
from treadle.ops.repetition import repeated
from treadle.ops.shapes import ravel, stack
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import select
from treadle.primitives.indexing import gather, scatter, scatter_add
from treadle.primitives.logic import lt
from treadle.primitives.views import broadcast, full, iota, move_axis, slice_

__all__ = ["argwhere", "bincount", "count_nonzero", "flatnonzero", "nonzero", "repeat", "unravel_index", "where"]

_LARGEST = 2**63 - 1


def result_size(name: str, size: int | None, count: Array) -> int:
    """The `size` that the user gave, or else the value of `count`."""
    if size is None:
        try:
            size = read(count._node).item()
        except TraceError:
            raise TraceError(
                f"The size of the result of {name} depends on values, which a traced function does not have. "
                f"Pass size=, the most elements that there may be.{here()}"
            ) from None
    return as_shape(name, as_size(name, size))[0]


def filled(x: Node, count: Array, fill_value: ArrayLike) -> Node:
    """`x` with `fill_value` in every row from `count` on."""
    return select(lt(iota(x.shape[0], len(x.shape) - 1), count._node), x, as_written(fill_value, x.dtype))


def rows_at(x: Node, positions: Node) -> Node:
    """The rows at positions that are clamped into range. If there are no rows, zeros."""
    return gather(x, [positions]) if x.shape[0] != 0 else full(positions.shape + x.shape[1:], 0, x.dtype)


def true_positions(mask: Array, size: int, fill: int) -> Node:
    """The first `size` positions at which a vector is true, and then `fill`."""
    places = elementwise.where(mask, cumsum(mask, dtype=int64) - 1, size)
    # A scatter clamps, so all that is not wanted goes to one spare place at the end.
    return slice_.along(
        scatter(broadcast(as_node(fill, int64), (size + 1,)), iota(count_of(mask)), [places._node]), 0, 0, size
    )


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero, as int64."""
    return reductions.sum(wrap(as_node(x, bool_)), axis, dtype=int64, keepdims=keepdims)


def _unravelled(positions: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    quotients = [positions // math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 1)] + [positions]
    return tuple([quotient % size if axis else quotient for axis, (quotient, size) in enumerate(zip(quotients, shape))])


def _nonzero(name: str, x: ArrayLike, size: int | None, fill_value: Any) -> tuple[Array, ...]:
    node = as_node(x, bool_)
    if not node.shape:
        raise ShapeError(f"{name} needs at least one axis, but got none. Use atleast_1d first.{here()}")
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * len(node.shape)
    if len(fills) != len(node.shape):
        raise ShapeError(f"{name} needs one fill_value, or one for each axis of {node.shape}, but got {fills}.{here()}")
    mask = ravel(wrap(node))
    count = count_nonzero(mask)
    indices = _unravelled(wrap(true_positions(mask, result_size(name, size, count), 0)), sizes_of(node))
    return indices if size is None else tuple([wrap(filled(i._node, count, fill)) for i, fill in zip(indices, fills)])


def nonzero(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = 0) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero. With `size`, only the first so many."""
    return _nonzero("nonzero", x, size, fill_value)


def flatnonzero(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = 0) -> Array:
    """`nonzero` of the flattened array."""
    return _nonzero("flatnonzero", ravel(wrap(as_node(x, bool_))), size, fill_value)[0]


def argwhere(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = 0) -> Array:
    """`nonzero`, with a row for each element."""
    return stack(_nonzero("argwhere", x, size, fill_value), 1)


@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /, *, stream: Place = None) -> Array: ...
@overload
def where(
    condition: ArrayLike, /, *, size: int | None = None, fill_value: Any = 0, stream: Place = None
) -> tuple[Array, ...]: ...
@by_recipe
def where(
    condition: ArrayLike,
    x: ArrayLike = None,
    y: ArrayLike = None,
    /,
    *,
    size: int | None = None,
    fill_value: Any = 0,
    stream: Place = None,
) -> Array | tuple[Array, ...]:
    """`x` where the condition holds, and `y` elsewhere. With neither, `nonzero(condition)`."""
    if x is not None and y is not None and size is None:
        return elementwise.where(condition, x, y, stream=stream)
    if x is not None or y is not None:
        raise TypeError(f"where needs a condition and two values, or a condition alone, which may have size=.{here()}")
    with placed(None, stream):
        return _nonzero("where", condition, size, fill_value)


def as_integers(name: str, values: ArrayLike) -> Node:
    """The values as int64. Python ints need not fit in the default dtype, and an empty list counts as integers."""
    is_plain = not isinstance(values, Operand) and all(number_kind(x) == "i" for x in tree.leaves(values))
    node = as_node(values, int64 if is_plain else None)
    if dtypes.is_inexact(node.dtype):
        raise DTypeError(f"{name} needs integers, but got {node.dtype}. Convert with astype.{here()}")
    return as_int64(node)


def _counts(name: str, values: ArrayLike) -> Node:
    return in_range(as_integers(name, values), 0, _LARGEST, "value", f"{name} needs integers from 0 up, but got {{}}.")


def unravel_index(indices: ArrayLike, /, shape: Any) -> tuple[Array, ...]:
    """For each axis of a shape, the indices of these positions in the flattened array."""
    node, sizes = as_integers("unravel_index", indices), as_shape("unravel_index", shape)
    message = f"unravel_index got the position {{}}, which the shape {sizes} does not have."
    if 0 in sizes and 0 not in node.shape:
        raise IndexError(message.format("...") + here())
    return _unravelled(wrap(in_range(node, 0, math.prod(sizes) - 1, "index", message)), sizes)


def _totals(positions: Node, weights: Node, size: int) -> Node:
    """The sum of the weights at each position below `size`. The others go to a spare place."""
    return slice_.along(scatter_add(full((size + 1,), 0, weights.dtype), weights, [positions]), 0, 0, size)


def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0, *, size: int | None = None) -> Array:
    """How often each integer from 0 up occurs, or the sum of its weights. With `size`, only those below it."""
    node = _counts("bincount", x)
    added = full(node.shape, 1, int64) if weights is None else as_node(weights)
    if len(node.shape) != 1 or added.shape != node.shape:
        raise ShapeError(f"bincount needs a vector, and weights like it, but got {node.shape}, {added.shape}.{here()}")
    if size is None:
        size = result_size("bincount", None, reductions.max(wrap(node)) + 1) if node.shape != (0,) else 0
    size = max(as_shape("bincount", (size, minlength)))
    return wrap(_totals(node, as_node(wrap(added), reductions.total_dtype(added.dtype, None, *node.shape)), size))


def repeat(
    x: ArrayLike,
    repeats: ArrayLike,
    /,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = False,  # which is zero in every dtype
) -> Array:
    """Each element of an axis, or of the flattened array, `repeats` times: one count, or one for each.

    With `size`, the axis is cut short at that size, or filled out to it.
    """
    node = as_node(x) if axis is not None else ravel(x)._node
    axis = as_axis("repeat", 0 if axis is None else axis, node)
    if isinstance(repeats, int | np.integer | Symbolic) and size is None:
        return wrap(repeated(node, axis, as_shape("repeat", as_size("repeat", repeats))[0], each=True))
    counts, length = _counts("repeat", repeats), sizes_of(node)[axis]
    if counts.shape not in ((), (1,), (length,)):
        raise ShapeError(f"repeat needs one count or {length}, but got counts of the shape {counts.shape}.{here()}")
    each = wrap(broadcast(counts, (length,)))
    total = reductions.sum(each)
    if size is None and not any(isinstance(leaf, Operand) for leaf in tree.leaves(repeats)):
        known = np.broadcast_to(repeats, length)  # even in a trace
        if (known < 0).any():
            raise ShapeError(f"repeat needs integers from 0 up, but got {known.min()}.{here()}")
        size = int(known.sum())
    size = result_size("repeat", size, total)
    # The source of a place is the number of runs that have ended by then.
    sources = cumsum(wrap(_totals(cumsum(each)._node, full((length,), 1, int64), size)))
    rows = filled(rows_at(move_axis(node, axis, 0), sources._node), total, fill_value)
    return wrap(move_axis(rows, 0, axis))
