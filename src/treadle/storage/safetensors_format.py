"""The safetensors format: the length of a JSON header, the header, and each tensor's bytes.

The library of that name is not used. It cannot read into our memory, hold complex128, or write the same
bytes twice.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType, little_endian
from treadle.ir.graph.node import NDArray
from treadle.storage.array_bytes import (
    Allocate,
    FormatError,
    native,
    read_elements,
    require_size,
    write_elements,
)

METADATA = "__metadata__"
#: The metadata that lists the complex128 tensors, which are stored as F64 with a last axis of two.
_PAIRS = "treadle.complex128"
#: The safetensors library reads no longer header.
_MAX_HEADER_BYTES = 100_000_000

_DTYPES = {
    "BOOL": dtypes.bool_,
    **{f"I{8 * size}": dtype for size, dtype in dtypes.SIGNED.items()},
    **{f"U{8 * size}": dtype for size, dtype in dtypes.UNSIGNED.items()},
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
    "C64": dtypes.complex64,
}
_CODES: dict[DType | None, str] = {dtype: code for code, dtype in _DTYPES.items()}


class _Entry(NamedTuple):
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: DType


def is_safetensors(start: bytes) -> bool:
    """Whether a file that begins with these bytes has a plausible length, and then a JSON object."""
    return start[4:8] == bytes(4) and start[8:].lstrip().startswith(b"{")


def write_safetensors(file: IO[bytes], arrays: Mapping[str, NDArray], metadata: Mapping[str, str]) -> None:
    """Write arrays of any of Treadle's dtypes. The same arrays in the same order give the same bytes."""
    if METADATA in arrays or _PAIRS in metadata:
        raise ValueError(f"The tensor name {METADATA!r} and the metadata key {_PAIRS!r} are reserved.")
    if pairs := [name for name, array in arrays.items() if native(array.dtype) is dtypes.complex128]:
        metadata = {**metadata, _PAIRS: json.dumps(pairs)}
    header: dict[str, Any] = {METADATA: dict(sorted(metadata.items()))} if metadata else {}
    header |= dict.fromkeys(arrays)
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so that each is aligned
    offset = 0
    for name, array in widest_first:
        dtype = native(array.dtype)
        code, shape = ("F64", (*array.shape, 2)) if dtype is dtypes.complex128 else (_CODES[dtype], array.shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, offset + array.nbytes)}
        offset += array.nbytes

    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"A safetensors header holds at most {_MAX_HEADER_BYTES:,} bytes, but this one needs {len(text):,}. "
            "Store long lists and strings as arrays."
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for _, array in widest_first:
        write_elements(file, array)


def read_safetensors(file: IO[bytes], allocate: Allocate = np.empty) -> tuple[dict[str, NDArray], dict[str, str]]:
    """The arrays, in the header's order, and the metadata."""
    size = file.seek(0, os.SEEK_END)
    header = _read_header(file, size)
    metadata = _popped_metadata(header)
    entries = {name: _entry(name, fields) for name, fields in header.items()}
    entries |= _complex_entries(entries, metadata.pop(_PAIRS, "[]"))

    in_file_order = sorted(entries, key=lambda name: entries[name][:2])
    offset = 0
    for name in in_file_order:
        if entries[name].start != offset:
            raise FormatError(f"It is damaged: {name!r} starts at byte {entries[name].start:,}, not {offset:,}.")
        offset = entries[name].stop
    require_size(size - file.tell(), offset)

    arrays = {name: allocate(entry.shape, entry.dtype) for name, entry in entries.items()}
    for name in in_file_order:
        read_elements(file, arrays[name], little_endian(entries[name].dtype))
    return arrays, metadata


def read_safetensors_metadata(file: IO[bytes]) -> dict[str, str]:
    return _popped_metadata(_read_header(file, file.seek(0, os.SEEK_END)))


def _popped_metadata(header: dict[str, Any]) -> dict[str, str]:
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FormatError("It is damaged: its metadata is not a table of strings.")
    return metadata


def _read_header(file: IO[bytes], size: int) -> dict[str, Any]:
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise FormatError(f"It is damaged: its header claims to be {length:,} bytes long.")
    if 8 + length > size:
        raise FormatError(f"It is truncated: its header needs {8 + length:,} bytes, but it has {size:,}.")
    try:
        header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"It is damaged: its header is not valid JSON ({error}).") from None
    if not isinstance(header, dict):
        raise FormatError("It is damaged: its header is not a JSON object.")
    return header


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError("a name is repeated")
    return table


def _entry(name: str, fields: Any) -> _Entry:
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(start), int(stop)]}:
            if code not in _DTYPES:
                raise FormatError(f"It holds {name!r} as {code}, a dtype that Treadle does not have.")
            is_shape = all(type(size) is int and size >= 0 for size in shape)
            if is_shape and math.prod(shape) * _DTYPES[code].itemsize == stop - start:
                return _Entry(start, stop, tuple(shape), _DTYPES[code])
    raise FormatError(f"It is damaged: the dtype, shape and offsets of {name!r} are missing or disagree.")


def _complex_entries(entries: dict[str, _Entry], listing: str) -> dict[str, _Entry]:
    damaged = FormatError(f"It is damaged: its {_PAIRS!r} metadata does not list F64 tensors of pairs.")
    try:
        pairs = {name: entries[name] for name in json.loads(listing)}
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if any(entry.dtype is not dtypes.float64 or entry.shape[-1:] != (2,) for entry in pairs.values()):
        raise damaged
    return {name: entry._replace(shape=entry.shape[:-1], dtype=dtypes.complex128) for name, entry in pairs.items()}
