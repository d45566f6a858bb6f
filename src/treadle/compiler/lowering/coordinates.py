"""Following coordinates through a reshape without dividing, and through padding without losing their bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle.ir.loops.language import ZERO, Affine, Counter, flatten
from treadle.ir.shapes.sizes import Shape, Size, at_most, exact_quotient, hint, product


class NeedsSplit(Exception):
    """The coordinates would be affine if this loop were two, the inner of which had `inner` steps."""

    def __init__(self, counter: Counter, inner: Size) -> None:
        self.counter = counter
        self.inner = inner


def unflatten_reshape(at: Sequence[Affine], shape: Shape, original: Shape) -> list[Affine] | None:
    """The coordinates in `original` of the element `at` of `shape`, or None if they are not affine."""
    coordinates = [ZERO] * len(original)
    for axes, original_axes in _groups(shape, original):
        flat = flatten([at[axis] for axis in axes], tuple(shape[axis] for axis in axes))
        for axis in reversed(original_axes[1:]):
            parts = divide(flat, original[axis])
            if parts is None:
                return None
            flat, coordinates[axis] = parts
        coordinates[original_axes[0]] = flat
    return coordinates


def _groups(first: Shape, second: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, leaving out axes of 1."""
    shapes = (first, second)
    remaining = [[axis for axis in reversed(range(len(shape))) if shape[axis] != 1] for shape in shapes]
    runs: tuple[list[int], list[int]] = ([], [])
    sizes: list[Size] = [1, 1]
    while any(remaining):
        side = int(not remaining[0] or (bool(remaining[1]) and hint(sizes[1]) < hint(sizes[0])))
        runs[side].append(remaining[side].pop())
        sizes[side] = product(shapes[side][axis] for axis in runs[side])
        # What is left at the end holds the same elements, even if only a guard says so.
        if runs[1] and (sizes[0] == sizes[1] or not any(remaining)):
            yield runs
            runs, sizes = ([], []), [1, 1]


def divide(value: Affine, size: Size) -> tuple[Affine, Affine] | None:
    """`divmod(value, size)`."""
    whole: dict[Counter, Size] = {}
    rest: dict[Counter, Size] = {}
    for counter, scale in value.terms.items():
        quotient = exact_quotient(scale, size)
        if quotient is None:
            rest[counter] = scale
        else:
            whole[counter] = quotient
    offset = value.offset
    carried = offset // size if isinstance(offset, int) and isinstance(size, int) else exact_quotient(offset, size) or 0
    remainder = Affine(rest, offset - carried * size)
    if remainder.within(size):
        return Affine(whole, carried), remainder
    for counter, scale in rest.items():
        inner = exact_quotient(size, scale if at_most(0, scale) else -scale)
        if inner and not counter.loaded and exact_quotient(counter.extent, inner) not in (None, 1):
            raise NeedsSplit(counter, inner)
    return None


def guarded_block(at: Sequence[Affine], shape: Shape) -> Size | None:
    """The `Index.block` for coordinates of which some are in range only where a guard says so."""
    axis = next((axis for axis, size in enumerate(shape) if not at[axis].within(size)), 0)
    if not axis:
        return None
    block, outer, inner = product(shape[axis:]), flatten(at[:axis], shape[:axis]), flatten(at[axis:], shape[axis:])
    is_distinct = all(c not in outer.terms and exact_quotient(s, block) is None for c, s in inner.terms.items())
    return block if is_distinct and outer.offset == 0 else None
