"""Making the integer arrays that index grids and triangles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import tree
from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node
from treadle.ir.dtypes import bool_, int64
from treadle.ir.errors import ShapeError, TraceError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, DTypeLike, ShapeLike, as_int, as_shape
from treadle.ops.creation import arange, meshgrid, zeros
from treadle.ops.searching import as_integers, flatnonzero
from treadle.ops.shapes import stack

__all__ = ["indices", "ix_", "tril_indices", "triu_indices"]


def indices(dimensions: ShapeLike, /, dtype: DTypeLike = None, sparse: bool = False) -> Array | tuple[Array, ...]:
    """For each axis of a shape, every element's index along it, as int64 by default.

    They are stacked, or with `sparse` they are a tuple of arrays that broadcast to the shape.
    """
    sizes, dtype = as_shape("indices", dimensions), int64 if dtype is None else dtype
    grids = meshgrid(*(arange(size, dtype=dtype) for size in sizes), indexing="ij", sparse=sparse)
    return tuple(grids) if sparse else stack(grids) if grids else zeros(0, dtype)


def ix_(*vectors: ArrayLike) -> tuple[Array, ...]:
    """An index that takes every combination of these positions, or masks: `x[ix_(rows, columns)]` is a submatrix."""
    return tuple(meshgrid(*(wrap(_positions(vector)) for vector in vectors), indexing="ij", sparse=True))


def _positions(vector: ArrayLike) -> Node:
    is_known = not any(isinstance(leaf, Operand) for leaf in tree.leaves(vector))  # even in a trace
    is_mask = np.asarray(vector).dtype == bool_ if is_known else as_node(vector).dtype is bool_
    node = as_node(vector) if is_mask else as_integers("ix_", vector)
    if len(node.shape) != 1:
        raise ShapeError(f"ix_ needs one vector for each axis, but got the shape {node.shape}.{here()}")
    if not is_mask:
        return node
    try:
        return as_node(np.flatnonzero(vector) if is_known else flatnonzero(wrap(node)), int64)
    except TraceError:
        raise TraceError(
            "ix_ needs the values of a mask, which a traced function does not have. "
            f"Pass td.flatnonzero(mask, size=count) instead.{here()}"
        ) from None


def _triangle(function: Callable[..., Any], n: int, k: int, m: int | None) -> tuple[Array, Array]:
    name = function.__name__
    rows, columns = map(int, as_shape(name, (n, n if m is None else m)))
    first, second = function(rows, min(max(as_int(name, k), -rows), columns), columns)
    return wrap(as_node(first, int64)), wrap(as_node(second, int64))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """The rows and the columns of the elements on and below the `k`th diagonal of an `(n, m)` matrix, row by row."""
    return _triangle(np.tril_indices, n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """The rows and the columns of the elements on and above the `k`th diagonal of an `(n, m)` matrix, row by row."""
    return _triangle(np.triu_indices, n, k, m)
