"""Ops that see how PyTorch lays a tensor out in memory."""

from __future__ import annotations

import math

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import Sizes, converted, is_zero
from treadle.importers.torch.rules.registry import rule, rules
from treadle.importers.torch.rules.views import strided
from treadle.ir.shapes.sizes import larger


def _span(x: td.Array, size: Sizes, stride: Sizes, storage_offset: int | None, offset: int) -> slice:
    """The part of the operand's memory that a strided view covers."""
    start = 0 if storage_offset is None else storage_offset - offset
    end = start + 1 + sum((n - 1) * step for n, step in zip(size, stride))
    if start < 0 or end > x.size:
        raise Unsupported("a view that reaches outside its operand")
    return slice(start, end)


@rule("as_strided as_strided_copy")
def _as_strided(
    x: td.Array, size: Sizes, stride: Sizes, storage_offset: int | None = None, *, order: Sizes, offset: int
) -> td.Array:
    if any(map(is_zero, size)):
        return td.zeros(size, x.dtype)
    return strided(td.permute_dims(x, order).ravel()[_span(x, size, stride, storage_offset, offset)], size, stride)


@rule("as_strided_scatter")
def _as_strided_scatter(
    x: td.Array,
    source: td.Array,
    size: Sizes,
    stride: Sizes,
    storage_offset: int | None = None,
    *,
    order: Sizes,
    offset: int,
) -> td.Array:
    memory = td.permute_dims(x, order)
    positions = _as_strided(td.arange(x.size, dtype=td.int64), size, stride, storage_offset, order=[0], offset=offset)
    changed = memory.ravel().at[positions].set(converted(source, x.dtype)).reshape(memory.shape)
    return td.permute_dims(changed, [order.index(axis) for axis in range(x.ndim)])


@rule("sym_stride")
def _stride(x: td.Array, dim: int, *, order: Sizes) -> int:
    if x.shape[dim] == 1:
        raise Unsupported("an axis of one element, which may have any stride")
    return math.prod(x.shape[axis] for axis in order[order.index(dim % x.ndim) + 1 :])


@rule("resize")
def _resize(x: td.Array, size: Sizes, *, order: Sizes) -> td.Array:
    """What is added has no set value."""
    count = math.prod(size)
    return td.pad(td.permute_dims(x, order).ravel(), (0, larger(count - x.size, 0)))[:count].reshape(size)


rules(
    {
        "sym_storage_offset": lambda x, *, offset: offset,
        "sym_is_contiguous": lambda x, *, order: list(order) == sorted(order),
    }
)
