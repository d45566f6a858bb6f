"""Reference counts, which tell what the user can still reach. Only this module reads them.

The interpreter's own references differ between versions of Python, so they are measured and not assumed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from sys import getrefcount
from types import MethodType
from typing import Any


def reference_counts(items: Iterable[object]) -> list[int]:
    """A count for each item of a list or a tuple, to be compared with `SOLE_REFERENCE`."""
    return [*map(getrefcount, items)]


#: The count of an item that nothing but its list holds.
(SOLE_REFERENCE,) = reference_counts([object()])


def other_holders(owner: object, attribute: str) -> int:
    """How many references there are to the value of an attribute, apart from the owner's."""
    return reference_counts([getattr(owner, attribute)])[0] - SOLE_REFERENCE - 1


class TemporaryAwareMethod:
    """A method with a variant for an object that only the running expression holds, as `x[i]` in `x[i][j] = v`.

    The count is read as the method is looked up. By the time of the call, it depends on how that was written.
    From Python 3.14 a local variable may not be counted, so the variant must look for one.
    """

    def __init__(self, usual: Callable[..., Any], for_temporary: Callable[..., Any], count: int | None = None) -> None:
        self._usual, self._for_temporary = usual, for_temporary
        self._count = _count_of_temporary() if count is None else count

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self._usual
        is_temporary = getrefcount(instance) <= self._count
        return MethodType(self._for_temporary if is_temporary else self._usual, instance)


def _count_of_temporary() -> int:
    """The least threshold at which the target of an assignment, which nothing else holds, counts as a temporary."""
    found: list[int] = []
    count = 0
    while not found:
        count += 1
        method = TemporaryAwareMethod(lambda *_: None, lambda self, index, value: found.append(value), count)
        type("Probe", (), {"__setitem__": method})()[None] = count
    return count
