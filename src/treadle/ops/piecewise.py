"""Functions that are given by their cases, or by their coefficients."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir.dtypes import accumulator, bool_, is_inexact
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic, simplest
from treadle.ops.arguments import ArrayLike
from treadle.primitives import elementwise
from treadle.primitives.cumulative import recurrence
from treadle.primitives.elementwise import cast
from treadle.primitives.views import broadcast, broadcast_shapes, common_shape, move_axis, pad, reshape, zeros_like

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
    dtype = points.dtype
    coefficients, points = (cast.to(node, accumulator(dtype)) for node in (coefficients, points))
    is_open = isinstance(simplest(coefficients.shape[0]), Symbolic) and is_inexact(dtype)
    return (_by_recurrence if is_open else _unrolled)(coefficients, points).astype(dtype)


def _unrolled(coefficients: Node, points: Node) -> Array:
    total = wrap(zeros_like(points))
    for coefficient in wrap(coefficients):
        total = total * wrap(points) + coefficient
    return total


def _by_recurrence(coefficients: Node, points: Node) -> Array:
    """Horner's rule for a dynamic number of coefficients. It stores every step."""
    terms = move_axis(coefficients, 0, len(coefficients.shape) - 1)
    *others, count = terms.shape
    terms = pad(terms, [0] * len(others) + [1], (*others, count + 1))  # a leading 0, in case there are none
    points = reshape(points, (*points.shape, 1))
    shape = common_shape("polyval", [terms, points])
    return wrap(recurrence(broadcast(points, shape), broadcast(terms, shape), len(shape) - 1))[..., -1]
