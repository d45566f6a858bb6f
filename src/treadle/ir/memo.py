"""A bounded cache whose hits cost no more than a dict's."""

from __future__ import annotations

from typing import TypeVar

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
