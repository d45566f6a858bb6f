"""Interval arithmetic on integers and booleans, one primitive at a time. A bound may be a symbolic size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from typing import NamedTuple

from treadle.ir.dtypes import KIND, DType, bool_, bounds
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, Primitive, result
from treadle.ir.shapes.polynomials import Operation, apply
from treadle.ir.shapes.sizes import Size, Terms, at_most, product
from treadle.primitives.arithmetic import abs_, floor_divide, maximum, minimum, mul, neg, remainder, sub
from treadle.primitives.checks import Clamp
from treadle.primitives.cumulative import Cumulative
from treadle.primitives.effects import after
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import Scatter, concatenate, gather
from treadle.primitives.logic import and_, or_, shift_left, shift_right, xor
from treadle.primitives.reductions import Reduction
from treadle.primitives.sorting import order
from treadle.primitives.views import empty, iota, pad, size_value
from treadle.rewrites.selection import top_k

#: A named size is the length of an axis of an array in memory, so it is below this.
_MAX_SIZE = 2**48


class Interval(NamedTuple):
    """Every element of a value lies in `[low, high]`. If there is no element, `low` may exceed `high`."""

    low: Size
    high: Size

    def within(self, other: Interval) -> bool:
        return _ordered(other.low, self.low) and _ordered(self.high, other.high)

    @property
    def is_nonnegative(self) -> bool:
        return at_most(0, self.low)


ZERO = Interval(0, 0)


def is_integral(node: Node) -> bool:
    return KIND.get(node.dtype) in ("b", "i", "u")


@cache
def whole_range(dtype: DType) -> Interval:
    return Interval(*map(int, bounds(dtype)))


def unless_wrapped(interval: Interval | None, dtype: DType) -> Interval:
    """The interval of an exact result, if that fits the dtype. Otherwise it may have wrapped around to anything."""
    whole = whole_range(dtype)
    return interval if interval and interval.within(whole) else whole


def hull(first: Interval, second: Interval) -> Interval:
    """An interval that holds both."""
    return Interval(_lower_bound(first.low, second.low), _upper_bound(first.high, second.high))


def intersection(first: Interval, second: Interval) -> Interval:
    """An interval for what lies in both."""
    return Interval(-_either_upper(-first.low, -second.low), _either_upper(first.high, second.high))


def repeated_sum(term: Interval, count: Size) -> Interval:
    """The interval of a sum of at most `count` terms."""
    low, high = hull(term, ZERO)
    return Interval(low * count, high * count)


def _ceiling(size: Size) -> int:
    """An int that the size cannot exceed."""
    return size if isinstance(size, int) else _greatest(size.terms)


def _greatest(terms: Terms) -> int:
    total = 0
    for factors, scale in terms:
        if scale > 0 or not factors:  # no factor is negative
            total += scale * math.prod(map(_greatest_factor, factors))
    return total


@lru_cache(maxsize=1 << 10)
def _greatest_factor(factor: str) -> int:
    if not isinstance(factor, Operation):
        return _MAX_SIZE
    greatest: int = apply(factor.kind, _greatest(factor.left), _greatest(factor.right))
    return greatest


def _ordered(low: Size, high: Size) -> bool:
    return _ceiling(low - high) <= 0 or at_most(low, high)


def _upper_bound(first: Size, second: Size) -> Size:
    """A size that neither exceeds."""
    if _ordered(first, second):
        return second
    return first if _ordered(second, first) else max(_ceiling(first), _ceiling(second))


def _lower_bound(first: Size, second: Size) -> Size:
    return -_upper_bound(-first, -second)


def _either_upper(first: Size, second: Size) -> Size:
    """The tighter of two upper bounds. If neither is provably less, a symbolic one, which may match an axis."""
    if _ordered(first, second):
        return first
    return second if _ordered(second, first) or isinstance(first, int) else first


def _negated(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _sum(x: Interval, y: Interval) -> Interval:
    return Interval(x.low + y.low, x.high + y.high)


def _product(x: Interval, y: Interval) -> Interval:
    if x.is_nonnegative and y.is_nonnegative:
        return Interval(x.low * y.low, x.high * y.high)
    corners = [a * b for a in x for b in y]
    return Interval(reduce(_lower_bound, corners), reduce(_upper_bound, corners))


def _minimum(x: Interval, y: Interval) -> Interval:
    return Interval(_lower_bound(x.low, y.low), _either_upper(x.high, y.high))


def _maximum(x: Interval, y: Interval) -> Interval:
    return _negated(_minimum(_negated(x), _negated(y)))


def _absolute(x: Interval) -> Interval:
    return x if x.is_nonnegative else Interval(0, _upper_bound(-x.low, x.high))


def _quotient(x: Interval, y: Interval) -> Interval | None:
    if not y.is_nonnegative:
        return None
    can_divide = all(isinstance(end, int) or at_most(0, end) for end in x)  # a symbolic size must not be negative
    if can_divide and isinstance(y.low, int) and isinstance(y.high, int) and 1 <= y.low <= y.high:
        return hull(Interval(x.low // y.low, x.high // y.low), Interval(x.low // y.high, x.high // y.high))
    return hull(x, ZERO)  # dividing by zero gives zero


def _remainder(x: Interval, y: Interval) -> Interval | None:
    if not y.is_nonnegative:
        return None
    rest = Interval(0, _upper_bound(y.high - 1, 0))
    return Interval(0, x.high) if x.within(rest) else rest


def _masked(x: Interval, y: Interval) -> Interval | None:
    highs = [mask.high for mask in (x, y) if mask.is_nonnegative]
    return Interval(0, reduce(_either_upper, highs)) if highs else None


def _merged_bits(x: Interval, y: Interval) -> Interval | None:
    both = hull(x, y)
    return Interval(0, (1 << _ceiling(both.high).bit_length()) - 1) if both.is_nonnegative else None


def _shift(scale: Callable[[Interval, Interval], Interval | None]) -> Callable[..., Interval | None]:
    def rule(x: Interval, count: Interval) -> Interval | None:
        low, high = count
        is_plain = isinstance(low, int) and isinstance(high, int) and 0 <= low <= high < 64
        return scale(x, Interval(2**low, 2**high)) if is_plain else None

    return rule


#: Transfer functions: the result's interval from the operands', ignoring overflow. None means unknown.
_ELEMENTWISE: dict[Primitive, Callable[..., Interval | None]] = {
    add: _sum,
    sub: lambda x, y: _sum(x, _negated(y)),
    neg: _negated,
    mul: _product,
    abs_: _absolute,
    minimum: _minimum,
    maximum: _maximum,
    floor_divide: _quotient,
    remainder: _remainder,
    and_: _masked,
    or_: _merged_bits,
    xor: _merged_bits,
    shift_left: _shift(_product),
    shift_right: _shift(_quotient),
    select: lambda condition, x, y: hull(x, y),
    cast: lambda x: x,
    after: lambda x, token: x,
}


def interval_of(node: Node, operands: Sequence[Interval]) -> Interval:
    """The interval of an integral node, given those of its operands."""
    if node.dtype is bool_:
        return whole_range(bool_)
    if node.op in (iota, order):
        return Interval(0, node.shape[-1] - 1)
    if node.op is result and (source := node.inputs[0]).op is top_k:
        return Interval(0, source.inputs[0].shape[source.attrs[1]] - 1)
    return unless_wrapped(_exact_interval(node, operands), node.dtype)


def _exact_interval(node: Node, operands: Sequence[Interval]) -> Interval | None:
    op = node.op
    if op in _ELEMENTWISE:
        return _ELEMENTWISE[op](*operands)
    if op is constant:
        return Interval(node.attrs[0].value, node.attrs[0].value)
    if op is size_value:
        return Interval(node.attrs[0], node.attrs[0])
    if op is empty:  # whose elements are never used
        return ZERO
    if op is pad or (op is gather and node.attrs[0]):
        return hull(operands[0], ZERO)
    if op.is_view or op is gather:
        return operands[0]
    if op is concatenate:
        return reduce(hull, operands)
    if isinstance(op, Clamp):
        low, high = node.attrs[:2]
        return _minimum(_maximum(operands[0], Interval(low, low)), Interval(high, high))
    if isinstance(op, Scatter) and op.combine in (None, minimum, maximum):
        return hull(operands[0], operands[1])
    if isinstance(op, Reduction | Cumulative):
        axes = node.attrs[0] if isinstance(op, Reduction) else node.attrs
        count = product(node.inputs[0].shape[axis] for axis in axes)
        if op.combine is add:
            return repeated_sum(operands[0], count)
        if op.combine in (minimum, maximum) and at_most(1, count):
            return operands[0]
    return None
