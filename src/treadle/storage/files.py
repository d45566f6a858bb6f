"""`save` and `load`: choosing a format, and moving between arrays and their bytes."""

from __future__ import annotations

import math
import os
from typing import IO, Any

import numpy as np

from treadle import tree
from treadle.core import backlog, requests
from treadle.core.array import Array, wrap
from treadle.ir.dtypes import DType, canonical
from treadle.ir.graph.leaves import given
from treadle.ir.graph.node import NDArray
from treadle.ir.scope import here
from treadle.runtime.buffer import Buffer, as_numpy
from treadle.runtime.memory import Block, allocator
from treadle.storage.array_bytes import FormatError
from treadle.storage.atomic import PathLike, atomic_write
from treadle.storage.diagnosis import START_BYTES, diagnosis
from treadle.storage.numpy_formats import NPY_MAGIC, ZIP_MAGICS, read_npy, read_npz, write_npy, write_npz
from treadle.storage.safetensors_format import is_safetensors, read_safetensors, write_safetensors
from treadle.storage.structure import STRUCTURE, as_storable, put_together, take_apart


def save(path: PathLike, value: Any) -> None:
    """Write an array, or a tree of them, in the format that the path ends in: .safetensors, .npz or .npy.

    An .npy file holds one array. If anything fails, the old file stays as it was.
    """
    path = as_path("save", path)
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in (".safetensors", ".npz", ".npy"):
        raise ValueError(f"save needs a path that ends in .safetensors, .npz or .npy, but got {path!r}.{here()}")
    leaves, structure = take_apart(_single_array(path, value) if suffix == ".npy" else value)
    requests.eval(leaves)
    arrays = {name: np.asarray(leaf) for name, leaf in leaves.items()}
    with atomic_write(path) as file:
        if suffix == ".safetensors":
            write_safetensors(file, arrays, {STRUCTURE: structure} if structure else {})
        elif suffix == ".npz":
            write_npz(file, arrays | ({STRUCTURE: np.frombuffer(structure.encode(), np.uint8)} if structure else {}))
        else:
            write_npy(file, *arrays.values())


def load(path: PathLike) -> Any:
    """What `save` wrote. Another library's .safetensors or .npz file gives a flat dict of arrays."""
    path = as_path("load", path)
    with open(path, "rb") as file:
        try:
            return _read(file)
        except ValueError as error:  # a FormatError, or NumPy's refusal of an absurd shape
            raise ValueError(f"Cannot load {path!r}. {error}{here()}") from None


def as_path(name: str, path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} needs a path as its first argument, but got {type(path).__name__}.{here()}")
    return os.fsdecode(path)


def _single_array(path: str, value: Any) -> Any:
    if isinstance(value, dict | list | tuple | int | float | complex):
        if isinstance(value, dict) or not all(isinstance(leaf, int | float | complex) for leaf in tree.leaves(value)):
            raise ValueError(
                f"An .npy file holds one array, but save got a {type(value).__name__} for {path!r}. "
                f"Use .safetensors or .npz.{here()}"
            )
        value = np.asarray(value)  # in 64 bits, so that no digit is lost
    return as_storable(value)


def _read(file: IO[bytes]) -> Any:
    start = file.read(START_BYTES)
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    memory = Memory()
    if is_safetensors(start):
        arrays, metadata = read_safetensors(file, memory.allocate)
        return put_together(arrays, metadata.get(STRUCTURE), memory.adopt)
    if start.startswith(ZIP_MAGICS):
        arrays = read_npz(file, memory.allocate)
        structure = arrays.pop(STRUCTURE).tobytes() if STRUCTURE in arrays else None
        return put_together(arrays, structure, memory.adopt)
    if start.startswith(NPY_MAGIC):
        return memory.adopt(read_npy(file, size, memory.allocate))
    raise FormatError(diagnosis(start))


class Memory:
    """Lets a reader fill the allocator's blocks, which then become arrays with no copy."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> NDArray:
        block = allocator.allocate(math.prod(shape) * dtype.itemsize)
        array = as_numpy(block, shape, dtype)
        self._blocks[id(array)] = block
        return array

    def adopt(self, array: NDArray) -> Array:
        node = given(array.shape, canonical(array.dtype))
        node.data = Buffer(self._blocks[id(array)])
        backlog.note_memory()
        return wrap(node)
