"""Bounds on what a file may ask for, so that a bad one is refused before it can take much time or memory."""

from __future__ import annotations

import math

from treadle.ir.errors import GraphError
from treadle.ir.shapes.sizes import Shape, Size, Symbolic, require

MAX_NODES = 1_000_000
#: The deepest nesting of graphs within graphs, of trees, and of quotients within sizes.
MAX_DEPTH = 40
MAX_GUARDS = 256
MAX_NAMES = 256
#: The most factors in one size, counting those inside its quotients.
MAX_FACTORS = 1024
MAX_WEIGHT = 1 << 14

_MAX_AXES = 64
#: Leaves room to count bytes in an int64.
_MAX_ELEMENTS = 1 << 56


def at_most(most: int, count: int, what: str) -> None:
    if count > most:
        raise GraphError(f"There are more than {most:,} {what}.")


def weight(size: Size) -> int:
    """How many terms a proof about the size may examine. A product's weight is at most the product of its factors'."""
    return sum(1 << len(monomial) for monomial, _ in size.terms) if isinstance(size, Symbolic) else 1


def check_shape(shape: Shape) -> None:
    at_most(_MAX_AXES, len(shape), "axes in a shape")
    at_most(MAX_WEIGHT, math.prod(map(weight, shape)), "terms in the size of an array")
    at_most(_MAX_ELEMENTS, math.prod(abs(n) or 1 for n in shape if isinstance(n, int)), "elements in an array")
    if not all(require(0, size) for size in shape):
        raise GraphError(f"The shape {shape} has a negative size.")
