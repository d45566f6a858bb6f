"""A dump as a safetensors file: the tensors, and a version, a description and a checksum in the metadata.

Files outlive releases: docs/shipping.md specifies them, and a change to what they mean needs a new `VERSION`.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from treadle.ir.dtypes import little_endian
from treadle.ir.graph.node import NDArray
from treadle.storage.array_bytes import Allocate, FormatError
from treadle.storage.diagnosis import START_BYTES, diagnosis
from treadle.storage.numpy_formats import NPY_MAGIC, ZIP_MAGICS, check_npz
from treadle.storage.safetensors_format import is_safetensors, read_safetensors, write_safetensors

#: The newest version of the format. A file gets the oldest version that can hold it.
VERSION = 2
VERSION_KEY, GRAPH_KEY, CHECKSUM_KEY = "treadle.version", "treadle.graph", "treadle.checksum"

_NO_PROGRAM = "It holds arrays, but no program. Read it with td.load."


def write_dump(file: IO[bytes], text: str, tensors: Mapping[str, NDArray], version: int = VERSION) -> None:
    metadata = {VERSION_KEY: str(version), GRAPH_KEY: text, CHECKSUM_KEY: checksum(text, tensors)}
    write_safetensors(file, tensors, metadata)


def read_dump(file: IO[bytes], allocate: Allocate = np.empty) -> tuple[str, dict[str, NDArray]]:
    """The description and the tensors, if they are as they were written."""
    start = file.read(START_BYTES)
    if not is_safetensors(start):
        if start.startswith(ZIP_MAGICS):
            check_npz(file)
        raise FormatError(_NO_PROGRAM if start.startswith((NPY_MAGIC, *ZIP_MAGICS)) else diagnosis(start))
    tensors, metadata = read_safetensors(file, allocate)
    if metadata.keys().isdisjoint((VERSION_KEY, GRAPH_KEY, CHECKSUM_KEY)):
        raise FormatError(_NO_PROGRAM)
    version = metadata.get(VERSION_KEY, "")
    if version.isdecimal() and len(version) < 20 and int(version) > VERSION:
        raise FormatError(
            f"It has the newer format version {version}, and this release reads up to {VERSION}. Upgrade Treadle."
        )
    if version not in map(str, range(1, VERSION + 1)) or GRAPH_KEY not in metadata:
        raise FormatError("It is damaged: it lacks a format version or a graph.")
    if metadata.get(CHECKSUM_KEY) != checksum(metadata[GRAPH_KEY], tensors):
        raise FormatError("It is damaged: its checksum does not match its contents.")
    return metadata[GRAPH_KEY], tensors


def checksum(text: str, tensors: Mapping[str, NDArray]) -> str:
    """A CRC-32 against accidental damage. It need not be hard to forge, since the graph is verified as well."""
    total = zlib.crc32(text.encode(errors="surrogatepass"))
    for name, array in sorted(tensors.items()):
        total = zlib.crc32(as_json([name, array.dtype.name, array.shape]).encode(), total)
        total = zlib.crc32(
            np.ascontiguousarray(array, little_endian(array.dtype)).reshape(-1).view(np.uint8).data, total
        )
    return f"crc32:{total:08x}"


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
