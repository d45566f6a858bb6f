"""`map` and `associative_scan`, which are made of `scan` and `vmap`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle import tree
from treadle.core.array import Array
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import hint, product
from treadle.ops.arguments import as_axis, as_size, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.elementwise import where
from treadle.ops.shapes import concat, flip, moveaxis
from treadle.transforms.control_flow import scan
from treadle.transforms.flattening import require_callable
from treadle.transforms.vectorize import vmap

#: How many chunks go side by side, and the fewest steps that are worth it.
_CHUNKS, _MIN_STEPS = 256, 16


def _length(name: str, rows: Any) -> int:
    shapes = [sizes_of(x) for x in tree.leaves(rows)]
    if not shapes or () in shapes or any(shape[0] != shapes[0][0] for shape in shapes):
        raise ShapeError(f"{name} needs arrays of one length, but got the shapes {shapes}.{here()}")
    return shapes[0][0]


def map(f: Callable[[Any], Any], xs: Any, batch_size: int | None = None) -> Any:
    """`f` of each row of `xs`, stacked, as a loop. With a `batch_size`, each step takes so many rows, by `vmap`.

    It needs less memory than `vmap` of all the rows.
    """
    require_callable("map", f)
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, xs)[1]
    if (size := as_size("map", batch_size)) < 1:
        raise ValueError(f"map needs a batch_size of at least 1, but got {size}.{here()}")
    length = _length("map", xs := tree.map(asarray, xs))
    if length < size:
        return vmap(f)(xs)
    whole = length // size * size
    batches = tree.map(lambda x: x[:whole].reshape(length // size, size, *sizes_of(x)[1:]), xs)
    found = tree.map(lambda y: y.reshape(whole, *sizes_of(y)[2:]), map(vmap(f), batches))
    if length % size == 0:
        return found
    return tree.map(lambda *parts: concat(parts), found, vmap(f)(tree.map(lambda x: x[whole:], xs)))


def associative_scan(f: Callable[[Any, Any], Any], elements: Any, reverse: bool = False, axis: int = 0) -> Any:
    """The running results of an associative `f` along an axis: `a`, `f(a, b)`, `f(f(a, b), c)` and so on.

    `elements` is a tree of arrays. `f` gets two such trees, which keep that axis, and must work elementwise along it.
    With `reverse` the results run from the end: `c`, `f(c, b)` and `f(f(c, b), a)`, each in its own place.
    """
    require_callable("associative_scan", f)
    leaves, structure = tree.flatten(tree.map(asarray, elements))
    axes = [as_axis("associative_scan", axis, x._node) for x in leaves]
    rows = [moveaxis(x, own, 0) for x, own in zip(leaves, axes)]
    if _length("associative_scan", rows) == 0:
        return tree.unflatten(structure, leaves)

    def combined(*pair: list[Array]) -> list[Array]:
        given = [[moveaxis(x, 0, own) for x, own in zip(side, axes)] for side in pair]
        results, found = tree.flatten(tree.map(asarray, f(*(tree.unflatten(structure, side) for side in given))))
        wanted, types = ([x._node.type for x in side] for side in (given[0], results))
        if found.paths() != structure.paths() or types != wanted:
            shown = (", ".join(str(x) for x in side) for side in (wanted, types))
            raise ShapeError("The function of associative_scan must give {}, but gave {}.".format(*shown) + here())
        return [moveaxis(x, own, 0) for x, own in zip(results, axes)]

    found = _running(combined, [flip(x, 0) for x in rows] if reverse else rows)
    return tree.unflatten(structure, [moveaxis(flip(x, 0) if reverse else x, 0, own) for x, own in zip(found, axes)])


def _running(f: Callable[..., list[Array]], rows: list[Array]) -> list[Array]:
    """Scalars are cut into chunks, which go side by side: once for their totals, and once from those.

    For wider rows the second pass costs more than the vectors gain.
    """
    length, width, chunks = sizes_of(rows[0])[0], max(hint(product(sizes_of(x)[1:])) for x in rows), _CHUNKS
    if width != 1 or not isinstance(length, int) or length < chunks * _MIN_STEPS:
        return [y[:, 0] for y in _stepped(f, [x[:, None] for x in rows])[1]]
    steps = length // chunks
    steps -= 1 - steps % 2  # rows that lie a power of two apart would share a set of the cache
    cut = [x[: chunks * steps].reshape(chunks, steps, *sizes_of(x)[1:]).swapaxes(0, 1) for x in rows]
    totals = _running(f, _stepped(f, cut)[0])
    _, found = _stepped(f, cut, [concat([x[:1], x[:-1]]) for x in totals])
    found = [y.swapaxes(0, 1).reshape(chunks * steps, *sizes_of(y)[2:]) for y in found]
    if length == chunks * steps:
        return found
    rest = _running(f, [concat([total[-1:], x[chunks * steps :]]) for total, x in zip(totals, rows)])
    return [concat([y, more[1:]]) for y, more in zip(found, rest)]


def _stepped(
    f: Callable[..., list[Array]], rows: list[Array], before: list[Array] | None = None
) -> tuple[list[Array], list[Array]]:
    """Scan over the first axis, with lanes along the second. All lanes but the first go on from `before`."""

    def step(state: tuple[Array, list[Array]], row: list[Array]) -> tuple[Any, list[Array]]:
        has_begun, carry = state
        carry = [where(has_begun.reshape(-1, *[1] * (x.ndim - 1)), y, x) for y, x in zip(f(carry, row), row)]
        return (has_begun | True, carry), carry

    has_begun = arange(sizes_of(rows[0])[1] if before else 1) > 0
    (_, last), found = scan(step, (has_begun, before or [x[0] for x in rows]), rows)
    return last, found
