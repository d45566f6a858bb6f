"""NumPy's formats: .npy, which is a header and the elements, and .npz, which is a zip of those."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy

from treadle.ir import dtypes
from treadle.ir.dtypes import little_endian
from treadle.ir.graph.node import NDArray
from treadle.storage.array_bytes import (
    Allocate,
    FormatError,
    native,
    read_elements,
    require_size,
    write_elements,
)
from treadle.storage.diagnosis import zip_diagnosis

if TYPE_CHECKING:
    from zipfile import ZipFile

NPY_MAGIC = b"\x93NUMPY"
_ZIP_END = b"PK\x05\x06"
ZIP_MAGICS = (b"PK\x03\x04", _ZIP_END)

#: The format has no name for bfloat16. `np.save` calls it two raw bytes, and so do we.
_RAW_PAIR = np.dtype("V2")


def write_npy(file: IO[bytes], array: NDArray) -> None:
    description = "<V2" if array.dtype == dtypes.bfloat16 else little_endian(array.dtype).str
    npy.write_array_header_1_0(file, {"descr": description, "fortran_order": False, "shape": array.shape})
    write_elements(file, array)


def read_npy(file: IO[bytes], size: int, allocate: Allocate = np.empty) -> NDArray:
    """The array in a file of `size` bytes, read from its start."""
    try:
        major, minor = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        header = read_header(file) if major <= 3 else None
    except OSError:
        raise
    except Exception as error:  # NumPy lets the errors of Python's parser through
        raise FormatError(f"It is truncated or damaged: an array's header cannot be read ({error}).") from None
    if header is None:
        raise FormatError(f"It has version {major}.{minor} of the .npy format, and Treadle reads up to 3.0.")

    shape, is_fortran, stored = header
    if stored.hasobject:
        raise FormatError("It holds an object array, which is a pickle. Treadle never unpickles.")
    stored = dtypes.bfloat16 if stored == _RAW_PAIR else stored
    dtype = native(stored)
    if dtype is None:
        raise FormatError(f"It holds an array of {stored}, a dtype that Treadle does not have.")
    if min(shape, default=0) < 0:
        raise FormatError(f"It is damaged: an array has the shape {shape}.")
    require_size(size - file.tell(), math.prod(shape) * dtype.itemsize)
    array = allocate(shape, dtype)
    read_elements(file, array.T if is_fortran else array, stored)
    return array


def write_npz(file: IO[bytes], arrays: Mapping[str, NDArray]) -> None:
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # A ZipInfo has a fixed date, so the bytes depend on the arrays alone.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                write_npy(member, array)


def read_npz(file: IO[bytes], allocate: Allocate = np.empty) -> dict[str, NDArray]:
    import zipfile

    arrays = {}
    with _opened(file) as archive:
        for info in archive.infolist():
            if info.header_offset < 0:
                raise zipfile.BadZipFile("a member starts before the file does")
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise FormatError(f"It is compressed by zip method {info.compress_type}, which .npz does not use.")
            with archive.open(info) as member:
                try:
                    arrays[info.filename.removesuffix(".npy")] = read_npy(member, info.file_size, allocate)
                except FormatError as error:
                    raise FormatError(f"{error} The member is {info.filename!r}.") from None
    return arrays


def check_npz(file: IO[bytes]) -> None:
    """Raise if a zip archive is of another kind, without reading its members."""
    with _opened(file):
        pass


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[ZipFile]:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(file) as archive:
            _check_members(archive.namelist(), _declared_count(file))
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise FormatError(f"It is a truncated or damaged zip archive ({error}).") from None


def _declared_count(file: IO[bytes]) -> int | None:
    """How many members the end of a zip declares. `zipfile` does not notice if it finds fewer."""
    file.seek(-22, os.SEEK_END)
    record = file.read()
    count = int.from_bytes(record[10:12], "little")
    return count if record.startswith(_ZIP_END) and count < 0xFFFF else None


def _check_members(names: list[str], declared: int | None) -> None:
    if cause := zip_diagnosis(names):
        raise FormatError(cause)
    if len(set(names)) != (len(names) if declared is None else declared):
        raise FormatError("It is a damaged zip archive: members are missing or repeated.")
