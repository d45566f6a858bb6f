"""Running totals. With `axis=None`, NumPy's names flatten the array first.

With `reverse`, the totals run from the end of the axis to its start, and each stays in the place of its element.
"""

from __future__ import annotations

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.errors import AxisError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import product
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, DTypeLike, as_axis
from treadle.ops.recipes import by_recipe
from treadle.ops.reductions import as_terms, total_dtype
from treadle.primitives import cumulative
from treadle.primitives.cumulative import Cumulative
from treadle.primitives.elementwise import cast
from treadle.primitives.indexing import concatenate
from treadle.primitives.reductions import starting_value
from treadle.primitives.views import flipped, full, replaced, reshape

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum"]


def _along(name: str, x: ArrayLike, axis: int | None) -> tuple[Node, int]:
    node = as_node(x)
    if axis is None or not node.shape:
        node = reshape(node, (product(node.shape),))
    return node, as_axis(name, axis or 0, node)


def _running(op: Cumulative, x: Node, axis: int, reverse: bool) -> Node:
    return flipped(op(flipped(x, axis), axis), axis) if reverse else op(x, axis)


def _totals(
    op: Cumulative, x: ArrayLike, axis: int | None, dtype: DTypeLike, reverse: bool, include_initial: bool = False
) -> Array:
    node, axis = _along(op.name, wrap(as_terms(x, dtype)), axis)
    terms = node.shape[axis] if op is cumulative.cumulative_sum else 1
    totals = _running(op, cast.to(node, total_dtype(node.dtype, dtype, terms)), axis, reverse)
    if include_initial:
        initial = full(replaced(totals.shape, axis, 1), starting_value(op.combine, totals.dtype), totals.dtype)
        totals = concatenate([totals, initial] if reverse else [initial, totals], axis)
    return wrap(totals)


def _required_axis(name: str, x: ArrayLike, axis: int | None, dtype: DTypeLike) -> int | None:
    if axis is None and len(shape := as_terms(x, dtype).shape) > 1:
        raise AxisError(f"{name} needs an axis, since the array has the shape {shape}.{here()}")
    return axis


@by_recipe
@explained
def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike = None, *, reverse: bool = False) -> Array:
    """The sum of each element and those before it, or with `reverse` after it. Floats are added in double precision."""
    return _totals(cumulative.cumulative_sum, x, axis, dtype, reverse)


@explained
def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike = None, *, reverse: bool = False) -> Array:
    """The product of each element and those before it, or with `reverse` after it."""
    return _totals(cumulative.cumulative_product, x, axis, dtype, reverse)


def cummax(x: ArrayLike, /, axis: int | None = None, *, reverse: bool = False) -> Array:
    """The largest so far, and NaN from the first NaN on. With `reverse`, it starts from the end."""
    return wrap(_running(cumulative.cumulative_max, *_along("cummax", x, axis), reverse))


def cummin(x: ArrayLike, /, axis: int | None = None, *, reverse: bool = False) -> Array:
    """The smallest so far, and NaN from the first NaN on. With `reverse`, it starts from the end."""
    return wrap(_running(cumulative.cumulative_min, *_along("cummin", x, axis), reverse))


def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike = None,
    include_initial: bool = False,
    reverse: bool = False,
) -> Array:
    """As `cumsum`, optionally with a 0 where it starts. Only a vector needs no axis."""
    axis = _required_axis("cumulative_sum", x, axis, dtype)
    return _totals(cumulative.cumulative_sum, x, axis, dtype, reverse, include_initial)


def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike = None,
    include_initial: bool = False,
    reverse: bool = False,
) -> Array:
    """As `cumprod`, optionally with a 1 where it starts. Only a vector needs no axis."""
    axis = _required_axis("cumulative_prod", x, axis, dtype)
    return _totals(cumulative.cumulative_product, x, axis, dtype, reverse, include_initial)
