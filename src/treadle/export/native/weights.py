"""The file of weights: a stamp, and then each array's bytes at an aligned offset."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treadle.compiler.memory.arena import ALIGNMENT
from treadle.ir.graph.node import NDArray


class Weight(NamedTuple):
    name: str
    array: NDArray
    offset: int
    is_written: bool


class Weights:
    def __init__(self) -> None:
        self.entries: list[Weight] = []
        self.nbytes = ALIGNMENT

    def add(self, name: str, array: NDArray, is_written: bool) -> int:
        """Append an array, and return its offset."""
        self.entries.append(Weight(name, array, self.nbytes, is_written))
        self.nbytes += array.nbytes + -array.nbytes % ALIGNMENT
        return self.entries[-1].offset

    @property
    def is_written(self) -> bool:
        return any(entry.is_written for entry in self.entries)

    @property
    def stamp(self) -> bytes:
        """A hash of the layout, by which the code recognises its own file of weights, whatever their values."""
        layout = [(entry.name, entry.array.dtype.name, entry.array.shape) for entry in self.entries]
        return hashlib.sha256(repr(layout).encode()).digest()[:8]

    def parts(self) -> Iterator[bytes | memoryview]:
        yield self.stamp.ljust(ALIGNMENT, b"\0")
        for entry in self.entries:
            yield np.ravel(entry.array).view(np.uint8).data
            yield bytes(-entry.array.nbytes % ALIGNMENT)
