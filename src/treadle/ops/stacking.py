"""NumPy's shorthands for joining and splitting along the first axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import smaller
from treadle.ops.arguments import ArrayLike, as_axis, as_int, sizes_of
from treadle.ops.shapes import concat, split
from treadle.primitives.views import reshape

__all__ = ["append", "array_split", "atleast_1d", "atleast_2d", "column_stack", "hstack", "vstack"]


def _of_rank(x: Node, rank: int) -> Array:
    return wrap(reshape(x, (1,) * (rank - len(x.shape)) + x.shape))


def _each_of_rank(arrays: Sequence[ArrayLike], rank: int) -> Any:
    results = tuple([_of_rank(as_node(x), rank) for x in arrays])
    return results[0] if len(results) == 1 else results


def atleast_1d(*arrays: ArrayLike) -> Any:
    """The array, or a tuple of several, with an axis if it had none."""
    return _each_of_rank(arrays, 1)


def atleast_2d(*arrays: ArrayLike) -> Any:
    """The array, or a tuple of several, with leading axes of size 1 if it had fewer than two."""
    return _each_of_rank(arrays, 2)


def hstack(arrays: Sequence[ArrayLike], /) -> Array:
    """Join along the second axis, or vectors along their only one."""
    parts = [_of_rank(part, 1) for part in promote("hstack", list(arrays))]
    return concat(parts, 1 if parts and parts[0].ndim > 1 else 0)


def vstack(arrays: Sequence[ArrayLike], /) -> Array:
    """Join along the first axis. A vector is a row."""
    return concat([_of_rank(part, 2) for part in promote("vstack", list(arrays))])


def column_stack(arrays: Sequence[ArrayLike], /) -> Array:
    """Join along the second axis. A vector is a column."""
    parts = promote("column_stack", list(arrays))
    return concat([wrap(part) if len(part.shape) > 1 else _of_rank(part, 2).T for part in parts], 1)


def append(x: ArrayLike, values: ArrayLike, /, axis: int | None = None) -> Array:
    """Join two arrays along an axis. With None, flatten first."""
    return concat([x, values], axis)


def array_split(x: ArrayLike, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """As `split`, but a count need not divide the axis: the first parts are then longer by one."""
    node = as_node(x)
    if np.ndim(indices_or_sections):
        return split(wrap(node), indices_or_sections, axis)
    count = as_int("array_split", indices_or_sections)
    if count < 1:
        raise ShapeError(f"array_split needs at least one part, but got {count}.{here()}")
    length, longer = divmod(sizes_of(node)[as_axis("array_split", axis, node)], count)
    return split(wrap(node), [part * length + smaller(part, longer) for part in range(1, count)], axis)
