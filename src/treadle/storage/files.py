"""`save` and `load`: choosing a format, and moving between arrays and their bytes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np

from treadle import tree
from treadle.core import backlog, requests
from treadle.core.array import Array, wrap
from treadle.ir.dtypes import DType, canonical
from treadle.ir.graph.leaves import given
from treadle.ir.graph.node import NDArray
from treadle.ir.scope import here
from treadle.ops.quantization import QuantizedArray, quantized_from
from treadle.runtime.buffer import Buffer, as_numpy
from treadle.runtime.memory import Block, allocator
from treadle.storage.array_bytes import FormatError
from treadle.storage.atomic import PathLike, atomic_write
from treadle.storage.diagnosis import START_BYTES, diagnosis
from treadle.storage.numpy_formats import NPY_MAGIC, ZIP_MAGICS, read_npy, read_npz, write_npy, write_npz
from treadle.storage.safetensors_format import (
    is_safetensors,
    read_safetensors,
    read_safetensors_metadata,
    write_safetensors,
)
from treadle.storage.shards import Shards, checkpoint_in, is_index, read_index
from treadle.storage.structure import STRUCTURE, as_storable, put_together, take_apart

_GGUF_MAGIC = b"GGUF"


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
    """What `save` wrote. Another library's .safetensors, .npz or .gguf file gives a flat dict of arrays.

    So does a checkpoint in several .safetensors files, given its folder or its index.
    """
    return _opened(as_path("load", path), _read, _merged)


def load_metadata(path: PathLike) -> dict[str, Any]:
    """What a file that `load` takes says of itself, such as a GGUF model's sizes and vocabulary. No array is read."""
    return _opened(as_path("load_metadata", path), _read_metadata, lambda shards: shards.metadata)


def _opened(path: str, read: Callable[[IO[bytes], bytes], Any], merge: Callable[[Shards], Any]) -> Any:
    """What `read` makes of a file and its first bytes, or `merge` of a checkpoint's shards."""
    try:
        found = checkpoint_in(Path(path)) if os.path.isdir(path) else path
        if isinstance(found, Shards):
            return merge(found)
        with open(found, "rb") as file:
            start = file.read(START_BYTES)
            is_sharded = not is_safetensors(start) and is_index(str(found), start)
            return merge(read_index(Path(found))) if is_sharded else read(file, start)
    except ValueError as error:  # a FormatError, or NumPy's refusal of an absurd shape
        raise ValueError(f"Cannot load {path!r}. {error}{here()}") from None


def as_path(name: str, path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} needs a path as its first argument, but got {type(path).__name__}.{here()}")
    return os.fsdecode(path)


def _single_array(path: str, value: Any) -> Any:
    if isinstance(value, dict | list | tuple | int | float | complex | QuantizedArray):
        if isinstance(value, dict) or not all(isinstance(leaf, int | float | complex) for leaf in tree.leaves(value)):
            raise ValueError(
                f"An .npy file holds one array, but save got a {type(value).__name__} for {path!r}. "
                f"Use .safetensors or .npz.{here()}"
            )
        value = np.asarray(value)  # in 64 bits, so that no digit is lost
    return as_storable(value)


def _read(file: IO[bytes], start: bytes) -> Any:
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
    if start.startswith(_GGUF_MAGIC):
        arrays = _gguf_format().read_gguf(file, memory.allocate)
        return {
            name: quantized_from(x[0], [*map(memory.adopt, x[1:])]) if isinstance(x, tuple) else memory.adopt(x)
            for name, x in arrays.items()
        }
    raise FormatError(diagnosis(start))


def _read_metadata(file: IO[bytes], start: bytes) -> dict[str, Any]:
    if is_safetensors(start):
        return {key: text for key, text in read_safetensors_metadata(file).items() if not key.startswith("treadle.")}
    if start.startswith(_GGUF_MAGIC):
        return _gguf_format().read_gguf_metadata(file)
    if start.startswith((*ZIP_MAGICS, NPY_MAGIC)):
        return {}
    raise FormatError(diagnosis(start))


def _merged(shards: Shards) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for path, listed in shards.files.items():
        with open(path, "rb") as file:
            try:
                arrays = _read(file, file.read(START_BYTES))
            except ValueError as error:
                raise FormatError(f"Its shard {path.name!r} cannot be read. {error}") from None
        if not isinstance(arrays, dict):
            raise FormatError(f"Its shard {path.name!r} does not hold named arrays.")
        if missing := [name for name in listed if name not in arrays]:
            raise FormatError(f"Its index puts {missing[0]!r} in {path.name!r}, which lacks it.")
        if repeated := [name for name in arrays if name in merged]:
            raise FormatError(f"Both {path.name!r} and an earlier shard hold {repeated[0]!r}.")
        merged |= arrays
    return merged


def _gguf_format() -> ModuleType:
    if find_spec("gguf") is None:
        raise ModuleNotFoundError(f'A GGUF file needs the gguf package. Install "treadle[gguf]".{here()}', name="gguf")
    from treadle.storage import gguf_format

    return gguf_format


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
