"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

import treadle as td
from treadle.importers.torch.rules.registry import rule, rules
from treadle.importers.torch.rules.views import along


def _index(indices: Sequence[td.Array | None]) -> tuple[object, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


rules(
    {
        "index.Tensor": lambda x, indices: x[_index(indices)],
        "index_select": lambda x, dim, index: x[along(x, dim, index.ravel())],
    }
)


@rule("index_put _unsafe_index_put")
def _index_put(x: td.Array, indices: Sequence[td.Array | None], values: td.Array, accumulate: bool = False) -> td.Array:
    place = x.at[_index(indices)]
    return (place.add if accumulate else place.set)(values.astype(x.dtype))


@rule("gather")
def _gather(x: td.Array, dim: int, index: td.Array, sparse_grad: bool = False) -> td.Array:
    within = tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))
    return td.take_along_axis(x[within], index, dim)
