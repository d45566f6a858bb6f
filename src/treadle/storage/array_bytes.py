"""An array's elements as bytes, moved a chunk at a time so that no second copy is ever held."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import IO, TypeAlias

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType, little_endian
from treadle.ir.graph.node import NDArray

#: Gives the contiguous array that a reader fills and returns, as `np.empty` does.
Allocate: TypeAlias = Callable[[tuple[int, ...], DType], NDArray]

_STORABLE = {dtype: dtype for dtype in dtypes.KIND}
_CHUNK_BYTES = 4 << 20


class FormatError(ValueError):
    """A file cannot be read. The message is the cause, as a sentence about "it"."""


def native(dtype: DType) -> DType | None:
    """Treadle's dtype for one in either byte order, if there is one."""
    return _STORABLE.get(dtype if dtype.isnative else dtype.newbyteorder("="))


def require_size(found: int, expected: int) -> None:
    """Compare the bytes of data with what a header promises, before anything is allocated for them."""
    if found != expected:
        fault = "truncated" if found < expected else "damaged, or has something appended"
        raise FormatError(f"It is {fault}: a header describes {expected:,} bytes of data, but {found:,} follow.")


def write_elements(file: IO[bytes], array: NDArray) -> None:
    """Write in C order and little-endian, whatever the array's own layout."""
    for chunk in _chunks(array):
        file.write(_bytes_of(np.ascontiguousarray(chunk, little_endian(array.dtype))))


def read_elements(file: IO[bytes], array: NDArray, stored: DType) -> None:
    """Fill an array or a view in C order. `stored` is its dtype in the file's byte order."""
    for chunk in _chunks(array):
        landing = chunk if chunk.flags.c_contiguous and chunk.dtype == stored else np.empty(chunk.shape, stored)
        if file.readinto(_bytes_of(landing)) != landing.nbytes:  # type: ignore[attr-defined]
            raise FormatError("It is truncated: the data ends early.")
        if stored == dtypes.bool_:  # generated code takes a bool to be 0 or 1
            np.not_equal(landing.view(np.uint8), 0, out=chunk)
        elif landing is not chunk:
            chunk[...] = landing


def _chunks(array: NDArray) -> Iterator[NDArray]:
    """Small views that cover the array in C order."""
    if array.nbytes <= _CHUNK_BYTES:
        if array.size:
            yield array
    elif rows := _CHUNK_BYTES // array[0].nbytes:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from _chunks(row)


def _bytes_of(array: NDArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
