"""Functions that are given by their cases, or by their coefficients."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir.dtypes import accumulator, bool_
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike
from treadle.primitives import elementwise
from treadle.primitives.elementwise import cast
from treadle.primitives.views import broadcast_shapes, zeros_like

__all__ = ["polyval", "select"]


def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """For each element, the choice of the first condition that holds, or else `default`. All of them broadcast."""
    conditions, (*choices, result) = list(map(as_node, condlist)), promote("select", [*choicelist, default])
    if not conditions or len(conditions) != len(choices):
        raise ValueError(
            "select needs at least one condition, and a choice for each, "
            f"but got {len(conditions)} and {len(choices)}.{here()}"
        )
    if wrong := [condition for condition in conditions if condition.dtype is not bool_]:
        raise DTypeError(f"select needs boolean conditions, but got {wrong[0].dtype}. Compare with 0.{here()}")
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        result = elementwise.select(condition, choice, result)
    return wrap(result)


def polyval(p: ArrayLike, x: ArrayLike, /) -> Array:
    """A polynomial at `x`, by Horner's rule. The coefficients lie along the first axis of `p`, highest power first."""
    coefficients, points = promote("polyval", (p, x))
    if not coefficients.shape or broadcast_shapes(coefficients.shape[1:], points.shape) is None:
        raise ShapeError(
            "polyval needs an axis of coefficients, each of which broadcasts with x, "
            f"but got the shapes {coefficients.shape} and {points.shape}.{here()}"
        )
    wide = cast.to(points, accumulator(points.dtype))
    total = wrap(zeros_like(wide))
    for coefficient in wrap(coefficients):
        total = total * wrap(wide) + coefficient
    return total.astype(points.dtype)
