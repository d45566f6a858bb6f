"""Embedding bags: sums, means and maxima of a table's rows, which are reduced as they are read."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.core.array import Array, wrap
from treadle.ir.dtypes import accumulator, int64
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size
from treadle.nn.layers import as_indices, looked_up, new_table, note_lookup, padding_row, table_and_indices
from treadle.nn.module import Module
from treadle.ops.arguments import ArrayLike, DTypeLike, as_choice, require_kind, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.index_parser import as_int64
from treadle.primitives.arithmetic import div, maximum, minimum, mul, neg, sub
from treadle.primitives.checks import in_range
from treadle.primitives.cumulative import cumulative_sum, delayed
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.indexing import gather, scatter_add
from treadle.primitives.logic import and_, eq, ge, gt, lt, ne, or_
from treadle.primitives.reductions import reduce_max, reduce_min, reduce_sum, starting_value
from treadle.primitives.surrogate import surrogate
from treadle.primitives.updates import scatter_max, scatter_min
from treadle.primitives.views import full, iota, reshape, stop_gradient

__all__ = ["EmbeddingBag", "embedding_bag"]

_MODES = ("sum", "mean", "max")


@dataclass(frozen=True)
class _Bags:
    """How indices are grouped: by `owners`, which has the bag of each, or else by the rows of a matrix."""

    count: Size
    owners: Node | None = None

    def reduce(self, combine: Elementwise, x: Node) -> Node:
        """Combine the rows of each bag."""
        shape = (self.count, x.shape[-1])
        if self.owners is None:
            return reshape({add: reduce_sum, maximum: reduce_max, minimum: reduce_min}[combine](x, [1]), shape)
        start = full(shape, starting_value(combine, x.dtype), x.dtype)
        return {add: scatter_add, maximum: scatter_max, minimum: scatter_min}[combine](start, x, [self.owners])

    def spread(self, x: Node) -> Node:
        """For each index, the row that its bag has."""
        return reshape(x, (self.count, 1, x.shape[-1])) if self.owners is None else gather(x, [self.owners])


def embedding_bag(
    indices: ArrayLike,
    weight: ArrayLike,
    offsets: ArrayLike = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: ArrayLike = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """The "sum", "mean" or "max" of each bag of a table's rows. An empty bag gives zeros.

    A bag is a row of a matrix of indices, or the part of a vector of them from one of `offsets` to the next. With
    `include_last_offset`, the last offset only ends the last bag. An index that is `padding_idx` is left out.
    """
    name, mode = "embedding_bag", as_choice("embedding_bag", "mode", mode, _MODES)
    table, ids = table_and_indices(name, indices, weight)
    require_kind(name, "f", table.dtype)
    if len(ids.shape) != (2 if offsets is None else 1):
        raise ShapeError(
            f"{name} needs a matrix of indices, or a vector of them and offsets, but got the shape {ids.shape} "
            f"{'and no' if offsets is None else 'and'} offsets.{here()}"
        )
    bags, counted = _Bags(ids.shape[0]), None
    if offsets is not None:
        bags, counted = _between(as_int64(as_indices(name, offsets)), ids.shape[0], include_last_offset)
    if padding_idx is not None:
        is_real = ne(ids, padding_row(name, padding_idx, sizes_of(wrap(table))[0]))
        counted = and_(counted, is_real) if counted else is_real
    factors = None if per_sample_weights is None else _factors(per_sample_weights, ids, table, mode)
    if 0 in ids.shape or bags.count == 0:
        return wrap(full((bags.count, table.shape[1]), 0, table.dtype))

    rows = cast.to(looked_up(table, ids, counted, sparse), accumulator(table.dtype))
    column = (*ids.shape, 1)
    if factors:
        rows = mul(rows, reshape(select(counted, factors, 0) if counted else factors, column))
    mask = reshape(counted, column) if counted else None
    sizes = bags.reduce(add, cast.to(mask, int64) if mask else full(column, 1, int64))
    if mode == "max":
        pooled = select(gt(sizes, 0), _largest(bags, rows, mask), 0)
    else:
        pooled = bags.reduce(add, rows)
        pooled = div(pooled, cast.to(maximum(sizes, 1), rows.dtype)) if mode == "mean" else pooled
    return note_lookup(weight, wrap(cast.to(pooled, table.dtype)))


def _between(offsets: Node, length: Size, has_end: bool) -> tuple[_Bags, Node | None]:
    """The bags that offsets cut `length` indices into and, if some indices may be in none, which are in one."""
    if len(offsets.shape) != 1 or (has_end and 0 in offsets.shape):
        raise ShapeError(
            f"embedding_bag needs a vector of offsets{', with at least the last' * has_end}, "
            f"but got the shape {offsets.shape}.{here()}"
        )
    count = offsets.shape[0] - int(has_end)
    if length == 0 or count == 0:
        return _Bags(count), None
    starts = in_range(offsets, 0, length, "index", "embedding_bag got the offset {}, which is outside its indices.")
    is_ordered = select(eq(iota(offsets.shape[0]), 0), eq(starts, 0), ge(starts, delayed(starts, 0)))
    message = "embedding_bag needs offsets that start at 0 and never fall, but offsets[{}] breaks that."
    fault = in_range(select(is_ordered, -1, iota(offsets.shape[0])), -1, -1, "value", message)
    ones = neg(fault)  # by way of the check, which must not be dropped as unused
    begun = scatter_add(full((length,), 0, int64), ones, [starts], padded=True)
    owners = sub(cumulative_sum(begun, 0), 1)
    return (_Bags(count, minimum(owners, count - 1)), lt(owners, count)) if has_end else (_Bags(count, owners), None)


def _factors(per_sample_weights: ArrayLike, ids: Node, table: Node, mode: str) -> Node:
    factors = asarray(per_sample_weights)
    if mode != "sum":
        raise ValueError(f'embedding_bag takes per_sample_weights only with mode="sum", but got {mode!r}.{here()}')
    if sizes_of(factors) != ids.shape:
        raise ShapeError(
            f"embedding_bag needs per_sample_weights of the shape {ids.shape}, but got {factors.shape}.{here()}"
        )
    require_kind("embedding_bag", "biuf", factors.dtype)
    return cast.to(factors._node, accumulator(table.dtype))


def _largest(bags: _Bags, rows: Node, mask: Node | None) -> Node:
    """Each bag's maximum. NaN wins, and the first of the elements that tie takes the whole derivative."""
    values = stop_gradient(select(mask, rows, -float("inf")) if mask else rows)
    peaks = bags.reduce(maximum, values)
    is_peak = or_(eq(values, bags.spread(peaks)), ne(values, values))
    length = rows.shape[-2]
    positions = iota(length, 1)
    first = bags.reduce(minimum, select(and_(is_peak, mask) if mask else is_peak, positions, length))
    return surrogate(peaks, bags.reduce(add, select(eq(positions, bags.spread(first)), rows, 0)))


class EmbeddingBag(Module):
    """`embedding_bag`. The row `padding_idx` starts as zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.mode = as_choice("EmbeddingBag", "mode", mode, _MODES)
        self.sparse, self.include_last_offset = sparse, include_last_offset
        self.weight, self.padding_idx = new_table("EmbeddingBag", num_embeddings, embedding_dim, padding_idx, dtype)
        self.num_embeddings, self.embedding_dim = self.weight.shape

    def forward(self, indices: ArrayLike, offsets: ArrayLike = None, per_sample_weights: ArrayLike = None) -> Array:
        return embedding_bag(
            indices,
            self.weight,
            offsets,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
