"""Reducing the rows that share an id."""

from __future__ import annotations

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.dtypes import bool_, int32, int64, is_integer
from treadle.ir.errors import ShapeError, TraceError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, as_shape, require_order
from treadle.ops.index_parser import as_int64
from treadle.ops.indexing import set_item
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import cast, select
from treadle.primitives.indexing import ScatterCombine, scatter_add
from treadle.primitives.logic import lt
from treadle.primitives.reductions import reduce_max, starting_value
from treadle.primitives.updates import scatter_max, scatter_min, scatter_mul
from treadle.primitives.views import full

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]


def _reduced(
    name: str, op: ScatterCombine, data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None, mode: str | None
) -> Array:
    rows, ids = as_node(data), as_node(segment_ids, int64 if as_node(segment_ids).shape == (0,) else None)
    if not is_integer(ids.dtype) or rows.shape[: len(ids.shape)] != ids.shape:
        raise ShapeError(f"{name} needs an integer for each row of {rows.shape}, but got {ids.type}.{here()}")
    if mode not in (None, "drop"):
        raise ValueError(f'{name} takes mode="drop", but got {mode!r}.{here()}')
    if op in (scatter_max, scatter_min):
        require_order(name, rows.dtype)
    elif rows.dtype is bool_:
        rows = cast.to(rows, int32)
    ids = as_int64(ids)
    if num_segments is None:
        try:
            num_segments = max(int(wrap(reduce_max(ids, range(len(ids.shape))))) + 1, 0)
        except TraceError:
            raise TraceError(f"{name} needs num_segments when its ids are traced.{here()}") from None
    (count,) = as_shape(name, num_segments)
    start = full((count, *rows.shape[len(ids.shape) :]), starting_value(op.combine, rows.dtype), rows.dtype)
    if mode is None:
        ids = in_range(ids, 0, count - 1, "index", f"The id {{}} is out of range for {count} segments.")
    else:
        ids = select(lt(ids, 0), count, ids)
    return wrap(set_item(start, wrap(ids), wrap(rows), op, mode))


def segment_sum(
    data: ArrayLike, segment_ids: ArrayLike, /, num_segments: int | None = None, *, mode: str | None = None
) -> Array:
    """The sum of the rows that have each id. An id out of range is an error, or with `mode="drop"` is skipped.

    By default there are segments up to the largest id, which a traced function cannot know.
    """
    return _reduced("segment_sum", scatter_add, data, segment_ids, num_segments, mode)


def segment_prod(
    data: ArrayLike, segment_ids: ArrayLike, /, num_segments: int | None = None, *, mode: str | None = None
) -> Array:
    """As `segment_sum`, for the product. That of no rows is 1."""
    return _reduced("segment_prod", scatter_mul, data, segment_ids, num_segments, mode)


def segment_max(
    data: ArrayLike, segment_ids: ArrayLike, /, num_segments: int | None = None, *, mode: str | None = None
) -> Array:
    """As `segment_sum`, for the largest. That of no rows is the least value of the dtype, such as `-inf`."""
    return _reduced("segment_max", scatter_max, data, segment_ids, num_segments, mode)


def segment_min(
    data: ArrayLike, segment_ids: ArrayLike, /, num_segments: int | None = None, *, mode: str | None = None
) -> Array:
    """As `segment_sum`, for the smallest. That of no rows is the greatest value of the dtype, such as `inf`."""
    return _reduced("segment_min", scatter_min, data, segment_ids, num_segments, mode)
