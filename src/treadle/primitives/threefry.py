"""The Threefry-2x32 block cipher with 20 rounds, from which all random numbers come.

See Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, uint32, uint64
from treadle.ir.errors import DTypeError
from treadle.primitives.elementwise import Elementwise

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _encrypt(key: Any, counter: Any, cast: Callable[[Any, DType], Any]) -> Any:
    """Each uint64 holds two words, the first in its high half. Runs on NumPy arrays or on scalars."""
    keys = [cast(key >> 32, uint32), cast(key, uint32)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    first, second = cast(counter >> 32, uint32) + keys[0], cast(counter, uint32) + keys[1]
    for group in range(5):
        for rotation in _ROTATIONS[group % 2]:
            first = first + second
            second = ((second << rotation) | (second >> (32 - rotation))) ^ first
        first = first + keys[(group + 1) % 3]
        second = second + keys[(group + 2) % 3] + (group + 1)
    return (cast(first, uint64) << 32) | cast(second, uint64)


class Threefry(Elementwise):
    def result_dtype(self, operands: Sequence[DType]) -> DType:
        if any(dtype is not uint64 for dtype in operands):
            raise DTypeError(f"threefry needs uint64 operands, but got {' and '.join(map(str, operands))}.")
        return uint64


threefry = Threefry(
    "threefry",
    lambda key, counter: _encrypt(key, counter, lambda x, dtype: np.asarray(x).astype(dtype)),
    lambda key, counter: _encrypt(key, counter, lambda x, dtype: x.cast(dtype)),
    None,
    None,
    kinds="u",
    cost=80,
)
