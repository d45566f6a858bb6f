"""What a row of the table holds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import treadle as td


class Op(NamedTuple):
    function: Callable
    oracle: Callable
    shapes: tuple = ((3, 19),)
    positive: bool = False  # whether it needs positive operands
    smooth: bool = True  # whether it gives floats, with derivatives to check


def both(expression, *shapes, **options):
    """An expression of `xp` and the operands, which reads the same for Treadle and NumPy."""
    return Op(lambda *xs: expression(td, *xs), lambda *xs: expression(np, *xs), shapes or ((3, 19),), **options)


def named(name, *shapes, **options):
    return both(lambda xp, *xs: getattr(xp, name)(*xs), *shapes, **options)
