"""Caches whose hits cost no more than a dict's, and which take no lock."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """Read it as a dict, and write it with `store`. When it is full, the oldest entry goes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def store(self, key: K, value: V) -> V:
        if len(self) >= self.capacity:
            for oldest in list(self)[: 1 + self.capacity // 16]:
                self.pop(oldest, None)
        self[key] = value
        return value


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """`functools.cached_property`, without the lock that Python 3.11 shares among all instances.

        Threads that compile at once could deadlock on two such locks, and a forked child could inherit one held.
        """

        def __init__(self, function):
            self.function, self.__doc__ = function, function.__doc__

        def __set_name__(self, owner, name):
            self.name = name

        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.name, self.function(instance))
