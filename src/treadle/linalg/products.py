"""Products, powers and diagonals."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import hint
from treadle.linalg.arguments import identity_like, require_matrices, widened
from treadle.linalg.factors import blamed
from treadle.linalg.solving import inverse
from treadle.ops.arguments import ArrayLike, DTypeLike, as_int, sizes_of
from treadle.ops.precision import full_precision
from treadle.ops.reductions import as_terms


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix, in the last two axes. A positive `offset` is above the main one."""
    require_matrices("diagonal", a := ops.asarray(x))
    return ops.diagonal(a, offset=offset, axis1=-2, axis2=-1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike = None) -> Array:
    """The sum of a diagonal of each matrix, chosen as in `diagonal`."""
    require_matrices("trace", a := wrap(as_terms(x, dtype)))
    return ops.sum(diagonal(a, offset=offset), -1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The outer product of two vectors."""
    (a, b), dtype = widened("outer", x1, x2, least_kind="b")
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"outer needs two vectors, but got {a.shape} and {b.shape}. td.outer flattens.{here()}")
    return ops.outer(a, b).astype(dtype)


def matrix_power(x: ArrayLike, n: int, /, *, check: bool = True) -> Array:
    """A matrix times itself `n` times, or its inverse if `n` is negative. Only then do integers become floats."""
    n = as_int("matrix_power", n)
    (a,), dtype = widened("matrix_power", x, least_kind="f" if n < 0 else "b")
    require_matrices("matrix_power", a, square=True)
    if n == 0:
        return ops.broadcast_to(identity_like(a), a.shape).astype(dtype)
    power = base = inverse(blamed("matrix_power", check), a) if n < 0 else a
    with full_precision():
        for bit in f"{abs(n):b}"[1:]:
            power = power @ power @ base if bit == "1" else power @ power
    return power.astype(dtype)


def multi_dot(arrays: Sequence[ArrayLike], /) -> Array:
    """The product of a chain of matrices, in the cheapest order. The first and the last may be vectors."""
    if len(arrays) < 2:
        raise ShapeError(f"multi_dot needs at least two arrays, but got {len(arrays)}.{here()}")
    given, dtype = widened("multi_dot", *arrays, least_kind="b")
    first, *middle, last = given
    chain = [first[None] if first.ndim == 1 else first, *middle, last[:, None] if last.ndim == 1 else last]
    if any(x.ndim != 2 for x in chain) or any(sizes_of(a)[1] != sizes_of(b)[0] for a, b in pairwise(chain)):
        raise ShapeError(
            f"multi_dot needs matrices whose inner sizes match, but got {[x.shape for x in given]}.{here()}"
        )
    sizes = [hint(x.shape[0]) for x in chain] + [hint(chain[-1].shape[1])]
    with full_precision():
        product = _product(chain, _best_cuts(sizes), 0, len(chain))
    return product.reshape(first.shape[:-1] + last.shape[1:]).astype(dtype)


def _best_cuts(sizes: Sequence[int]) -> dict[tuple[int, int], int]:
    """Where to divide each run of the chain, given the sizes between its matrices."""
    costs = {(start, start + 1): 0 for start in range(len(sizes) - 1)}
    cuts = {}
    for length in range(2, len(sizes)):
        for start, stop in enumerate(range(length, len(sizes))):
            costs[start, stop], cuts[start, stop] = min(
                (costs[start, cut] + costs[cut, stop] + sizes[start] * sizes[cut] * sizes[stop], cut)
                for cut in range(start + 1, stop)
            )
    return cuts


def _product(chain: Sequence[Array], cuts: dict[tuple[int, int], int], start: int, stop: int) -> Array:
    if stop == start + 1:
        return chain[start]
    return _product(chain, cuts, start, cuts[start, stop]) @ _product(chain, cuts, cuts[start, stop], stop)
