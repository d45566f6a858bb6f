"""Where a derivative may be other than zero. Most masks are never needed, so each is recorded only when it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from treadle.ir.dtypes import bool_
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, same
from treadle.primitives.logic import and_, not_, or_
from treadle.primitives.views import broadcast

#: Axes, counted from the last as negative numbers, so that broadcasting does not change them.
Axes: TypeAlias = frozenset[int]


class Mask:
    """Booleans that broadcast against a derivative, and vary along its `axes`. None stands for one that is all true."""

    __slots__ = ("_make", "_parts", "_value", "axes", "is_empty")

    def __init__(self, axes: Axes, make: Callable[..., Any], *parts: Mask, is_empty: bool = False) -> None:
        """`make` takes the values of the `parts`."""
        self.axes, self._make, self._parts, self.is_empty = axes, make, parts, is_empty
        self._value: Any = None

    @classmethod
    def of(cls, condition: Node) -> Mask:
        return cls(long_axes(condition.shape), lambda: condition)

    @property
    def value(self) -> Any:
        pending = [self]
        while pending:
            mask = pending[-1]
            if missing := [part for part in mask._parts if part._value is None]:
                pending += missing
            elif pending.pop()._value is None:
                mask._value = mask._make(*(part._value for part in mask._parts))
        return self._value


def uniform(value: bool) -> Mask:
    return Mask(frozenset(), lambda: constant(value, bool_), is_empty=not value)


def long_axes(shape: Shape) -> Axes:
    return frozenset([axis for axis, size in enumerate(shape, -len(shape)) if not same(size, 1)])


def narrowed(shape: Shape, axes: Axes) -> Shape:
    """The shape of a mask for a value of this one."""
    return tuple([size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape))])


def stretched(mask: Mask | None, shape: Shape) -> Mask:
    return Mask(long_axes(shape), lambda value: broadcast(value, shape), mask or uniform(True))


def either(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None or second is None:
        return None
    if first.is_empty or second.is_empty or first is second:
        return second if first.is_empty else first
    return Mask(first.axes | second.axes, or_, first, second)


def chosen(condition: Node, first: Mask | None, second: Mask | None) -> Mask | None:
    if first is second:
        return first

    def within(side: Mask, mask: Mask | None) -> Mask:
        return side if mask is None else mask if mask.is_empty else Mask(side.axes | mask.axes, and_, side, mask)

    holds = Mask.of(condition)
    return either(within(holds, first), within(Mask(holds.axes, not_, holds), second))


class Form(NamedTuple):
    """What a graph needs to know of an operand: whether it is a derivative, and its mask's axes if it has one."""

    is_derivative: bool
    axes: Axes | None

    @property
    def passed(self) -> Axes | None:
        """The axes of the mask that goes into or out of the graph with it, if any does."""
        return self.axes if self.is_derivative else None


def joined(forms: Iterable[Form]) -> Form:
    """A form that serves for any of these."""
    flags, axes = zip(*forms)
    masked = [own for own in axes if own is not None]
    return Form(any(flags), frozenset().union(*masked) if masked else None)
